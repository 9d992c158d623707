"""Splits each training step into waiting for data, waiting for other ranks, and the rest."""

from __future__ import annotations

from collections import deque
from typing import Any

from otel_train import catalog
from otel_train.recording.timeline import Stage, Timeline
from otel_train.store.layout import BUSY
from otel_train.store.writer import RankWriter

DATA, COMPUTE, SYNC = "data", "compute", "sync"
# Bounds memory if steps never come, or the device never gets to its events.
MAX_TIMED_WAITS = 4096
_MAX_OPEN_STEPS = 64


class Waits:
    """Those of one step."""

    def __init__(self) -> None:
        self.seconds = 0.0
        # `Run.batches` and the DataLoader may time the same wait.
        self.for_batches = self.for_loader = self.for_ranks = 0.0
        self.on_device: list[tuple[Any, Any]] = []  # events before and after each wait for other ranks


class Sections:
    def __init__(self, writer: RankWriter, timeline: Timeline) -> None:
        self._writer = writer
        self._timeline = timeline
        self._by_stage: dict[Stage, Waits] = {}
        self._unread: deque[Waits] = deque()
        self._slots: dict[str, int] = {}
        # The lowest rank that has the same part of the model. None until DDP or FSDP2 has run.
        self.group: int | None = None
        self.spare_events: list[Any] = []

    def current(self) -> Waits:
        """Time in another stage is no part of a step, and neither are the waits there."""
        stage = self._timeline.current
        return self._by_stage.get(stage) or self._by_stage.setdefault(stage, Waits())

    def end_step(self, seconds: float | None, may_query: bool) -> None:
        """`seconds` is None for a step that is not to be measured. Call this on the training thread, under the lock."""
        waits = self._by_stage.pop(self._timeline.current, None) or Waits()
        if seconds is not None and len(waits.on_device) < MAX_TIMED_WAITS and len(self._unread) < _MAX_OPEN_STEPS:
            waits.seconds = seconds
            self._unread.append(waits)
        while self._unread:
            events = self._unread[0].on_device
            if events and not (may_query and all(end.query() for _, end in events)):
                return
            self._record(self._unread.popleft())

    def _record(self, waits: Waits) -> None:
        for start, end in waits.on_device:
            waits.for_ranks += start.elapsed_time(end) / 1000
            self.spare_events += (start, end)
        # A GPU can still wait for others while the host is already loading.
        sync = min(waits.for_ranks, waits.seconds)
        data = min(max(waits.for_batches, waits.for_loader), waits.seconds - sync)
        # A wait for data that nobody has timed is unknown, and counts as compute.
        for section in (COMPUTE, SYNC, DATA) if data else (COMPUTE, SYNC):
            if section not in self._slots:
                labels = {"section": section, "group": str(self.group)}
                self._slots[section] = self._writer.series(catalog.SECTION_TIME, labels)
        slots = self._writer.slots
        slots[BUSY] = 1.0
        if data:
            slots[self._slots[DATA]] += data
        slots[self._slots[SYNC]] += sync
        slots[self._slots[COMPUTE]] += max(waits.seconds - data - sync, 0.0)
        slots[BUSY] = 0.0
