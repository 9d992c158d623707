"""Which stage the rank is in, whose time is passing, and how long a silence is normal.

A step's duration is the time spent in its own stage since the step before. That is what keeps evaluation and
checkpoints out of the training rates.
"""

from __future__ import annotations

import math

from otel_train import catalog
from otel_train.model.limits import MAX_STAGES, OVERFLOW_STAGE, has_room_for_stage
from otel_train.model.stall_limit import STEPS_TO_LEARN, FixedStallLimit, StallLimit
from otel_train.model.tuning import own_stall_limit
from otel_train.recording.series.drops import LIMIT, Drops
from otel_train.recording.series.rate_windows import RateWindows
from otel_train.store.layout import BUSY, UNSET
from otel_train.store.writer import RankWriter

# The first training steps of a stage may compile, which says nothing about later ones.
_COMPILING_STEPS = 2


class Stage:
    def __init__(self, writer: RankWriter, name: str, own_limit: float | None) -> None:
        self.name = name
        self.active_slot = writer.series(catalog.STAGE, {"stage": name})
        self.time_slot = writer.series(catalog.STAGE_TIME, {"stage": name})
        self.default_phase = catalog.EVAL if name == catalog.EVALUATING else catalog.TRAIN
        self.windows: RateWindows | None = None  # of the last step taken here
        self.unclaimed_seconds = 0.0  # spent here since the last step, as of when the stage was left
        own_limit = math.inf if name == catalog.IDLE else own_limit
        self.limit = FixedStallLimit(name, own_limit) if own_limit else StallLimit(name)
        self.left_at: float | None = None
        self.is_finished = False  # whether the last pass through it came to its end

    @property
    def training_steps(self) -> int:
        """The training steps taken here. Only the first few are counted."""
        return self.limit.training_steps


class Timeline:
    def __init__(self, writer: RankWriter, drops: Drops, now: float) -> None:
        self._writer = writer
        self._drops = drops
        self._own_limit = own_stall_limit()
        self._stall_slot = writer.series(catalog.STALL_LIMIT)
        self.progress_slot = writer.allocate(initial=now)
        writer.derive(catalog.LAST_PROGRESS_TIME, None, "timestamp", self.progress_slot)
        self.step_began = self.last_progress = self._counted_until = now
        self._data_requested = False
        self._stages: dict[str, Stage] = {}
        self._before_idling: Stage | None = None
        self.has_trained = False
        self.current = self.stage(catalog.STARTING)
        self._show_current()

    def stage(self, name: str) -> Stage:
        if name not in self._stages:
            if not has_room_for_stage(name, self._stages):
                why = f"a rank has at most {MAX_STAGES} stages, so further ones count as {OVERFLOW_STAGE!r}"
                self._drops.add("a stage's name", why, LIMIT)
                return self.stage(OVERFLOW_STAGE)
            self._stages[name] = Stage(self._writer, name, self._own_limit)
        return self._stages[name]

    def switch(self, stage: Stage, now: float) -> None:
        slots, left = self._writer.slots, self.current
        self.note_progress(now)
        self.count_time(now)
        left.unclaimed_seconds, left.left_at = now - self.step_began, now
        slots[BUSY] = 1.0
        slots[left.active_slot] = 0.0
        if left.windows:
            slots[left.windows.waiting_since] = UNSET
        self.current = stage
        self.step_began = now - stage.unclaimed_seconds
        if stage.windows:
            slots[stage.windows.waiting_since] = self.step_began
        self._show_current()
        slots[BUSY] = 0.0

    def begin_idling(self, now: float) -> None:
        if self.current.name != catalog.IDLE:
            self._before_idling = self.current
            self.switch(self.stage(catalog.IDLE), now)

    def end_idling(self, now: float) -> None:
        if self.current.name == catalog.IDLE:
            self.switch(self._before_idling or self.stage(catalog.TRAINING), now)

    def step(self, windows: RateWindows, training: bool, now: float) -> tuple[float, bool]:
        """End a step. Returns its duration, and whether that is free of start-up time."""
        seconds, timed = now - self.step_began, True
        self.step_began = now
        stage = self.current
        if stage.windows is not windows:
            timed = self._data_requested or stage.name != catalog.STARTING
            if stage.name == catalog.IDLE:
                # Nobody knows when this step began.
                self.end_idling(now)
                seconds, timed, self.step_began = 0.0, False, now
            stage = self._begin_steps(windows, now)
        slots, limit = self._writer.slots, stage.limit
        # This repeats `note_progress`, to save a call in every step.
        gap = now - self.last_progress
        slots[windows.waiting_since] = slots[self.progress_slot] = self.last_progress = now
        if limit.add_gap(gap):
            slots[self._stall_slot] = limit.seconds
        if limit.training_steps < STEPS_TO_LEARN and training:
            self._count_early_step(limit)
        return seconds, timed

    def _begin_steps(self, windows: RateWindows, now: float) -> Stage:
        """Prepare for a stage's first step, or its first of another phase. Returns the stage that it belongs to."""
        if self.current.name == catalog.STARTING:
            self.switch(self.stage(catalog.TRAINING), now)
        stage = self.current
        if stage.windows:
            self._writer.slots[stage.windows.waiting_since] = UNSET
        stage.windows = windows
        return stage

    def _count_early_step(self, limit: StallLimit) -> None:
        self.has_trained = True
        limit.add_training_step()
        if limit.training_steps <= _COMPILING_STEPS:
            limit.forget_gaps()
        self._show_current()

    def note_data_request(self, now: float) -> None:
        """Start the first step's time, since start-up ends with the request for its batch."""
        if self.current.name == catalog.STARTING:
            self._data_requested = True
            self.step_began = now

    def note_progress(self, now: float) -> None:
        gap = now - self.last_progress
        self._writer.slots[self.progress_slot] = self.last_progress = now
        if self.current.limit.add_gap(gap):
            self._writer.slots[self._stall_slot] = self.current.limit.seconds

    def silence(self, now: float) -> float:
        return 0.0 if self.current.name == catalog.IDLE else now - self.last_progress

    def seconds_into_step(self, windows: RateWindows, now: float) -> float:
        return now - self.step_began if self.current.windows is windows else 0.0

    def count_time(self, now: float) -> None:
        self._writer.slots[self.current.time_slot] += max(now - self._counted_until, 0.0)
        self._counted_until = max(now, self._counted_until)

    def add_start_up(self, seconds: float) -> None:
        """Count the time that the process had run before it was known to be a rank."""
        self._writer.slots[self._stages[catalog.STARTING].time_slot] += seconds

    def seconds_by_stage(self) -> dict[str, float]:
        return {name: self._writer.slots[stage.time_slot] for name, stage in self._stages.items()}

    def _show_current(self) -> None:
        self._writer.slots[self.current.active_slot] = 1.0
        self._writer.slots[self._stall_slot] = self.current.limit.seconds
