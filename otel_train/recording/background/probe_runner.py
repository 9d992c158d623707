"""Runs the probes, as a rule away from the training thread, and isolates those that fail or hang."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager

from otel_train import catalog
from otel_train.catalog import Metric
from otel_train.model.text import as_label
from otel_train.model.warnings import Warnings, pass_on_if_scripts_own
from otel_train.probes.base import Probe, Reading
from otel_train.recording.process import threads
from otel_train.store.layout import BUSY, UNSET, Labels
from otel_train.store.writer import RankWriter

INTERVAL_SECONDS = 1.0
HUNG_SECONDS = 5.0


class Task:
    def __init__(self, probe: Probe, writer: RankWriter, in_background: bool) -> None:
        self.probe = probe
        self.in_background = in_background
        self.running = threading.Lock()
        self.success_slot = writer.series(catalog.PROBE_SUCCESS, probe.labels)
        self.read_at_slot = writer.allocate()
        self.slots: dict[tuple[str, Labels], int] = {}
        self.gauges: set[int] = set()
        self.expiring: set[int] = set()


class ProbeRunner:
    def __init__(
        self,
        writer: RankWriter,
        lock: AbstractContextManager[object],
        warnings: Warnings,
        monotonic: Callable[[], float],
    ) -> None:
        self._writer = writer
        self._lock = lock
        self._warnings = warnings
        self._monotonic = monotonic
        self._tasks: list[Task] = []
        self._stopped = False
        self._wake = threading.Event()
        self._last_round_done: threading.Event | None = None
        self._worker: threading.Thread | None = None
        self._working_on: tuple[Task, float] | None = None

    def add(self, probe: Probe, *, in_background: bool = True) -> Task:
        """A probe that is not run in the background is the caller's to run, and its readings do not grow old."""
        with self._lock:
            self._tasks.append(Task(probe, self._writer, in_background))
            return self._tasks[-1]

    def run(self, task: Task) -> None:
        """Read one probe, unless another thread is still in it."""
        if not task.running.acquire(blocking=False):
            return
        readings: list[Reading] = []
        try:
            readings.extend(task.probe.read())
        except Exception as error:
            pass_on_if_scripts_own(error)
            self._store(task, readings, succeeded=False)
            # NVML's probes tend to fail together, which deserves one warning.
            cause = f"{type(error).__name__}: {error}"
            self._warnings.once(f"The {_name(task)} probe fails, so its metrics are missing ({cause}).", cause)
        else:
            self._store(task, readings, succeeded=True)
        finally:
            task.running.release()

    def supervise(self) -> None:
        """Start a worker if there is none, or if it is stuck. A thread in a hung driver cannot be stopped."""
        if self._worker:
            working_on = self._working_on
            if not working_on or self._monotonic() - working_on[1] < HUNG_SECONDS:
                return
            self._store(working_on[0], [], succeeded=False)
            self._warnings.once(f"The {_name(working_on[0])} probe hangs, so its metrics are missing.", "hang")
        self._working_on = None
        self._worker = threading.Thread(target=self._work, name="otel-train-probes", daemon=True)
        threads.with_signals_blocked(self._worker.start)

    def run_last_round(self, patience: float) -> None:
        """Have the worker read its probes once more, and wait up to `patience` seconds for that."""
        if self._worker:
            self._last_round_done = threading.Event()
            self._wake.set()
            self._last_round_done.wait(patience)

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def join(self, patience: float) -> None:
        threads.join(self._worker, patience)

    def total(self, metric: Metric) -> float | None:
        """The sum of a gauge's latest readings over this rank's devices."""
        stored = (
            self._writer.slots[slot]
            for task in self._tasks
            for (name, _), slot in task.slots.items()
            if name == metric.name
        )
        known = [value for value in stored if value != UNSET]
        return sum(known) if known else None

    def _work(self) -> None:
        while True:
            self._wake.wait(INTERVAL_SECONDS)
            if self._stopped:
                return
            done = self._last_round_done
            for task in [task for task in self._tasks if task.in_background]:
                self._working_on = (task, self._monotonic())
                self.run(task)
                if self._stopped or self._worker is not threading.current_thread():
                    return
                self._working_on = None
            if done:
                done.set()
                return

    def _store(self, task: Task, readings: list[Reading], *, succeeded: bool) -> None:
        with self._lock:
            slots = self._writer.slots
            slots[BUSY] = 1.0
            absent = set(task.gauges if succeeded else task.expiring)
            for reading in readings:
                slot = task.slots.get((reading.metric.name, reading.labels)) or self._declare(task, reading)
                is_growth = reading.metric.kind == catalog.COUNTER
                slots[slot] = slots[slot] + reading.value if is_growth else float(reading.value)
                absent.discard(slot)
            for slot in absent:
                slots[slot] = UNSET
            slots[task.read_at_slot] = self._monotonic()
            slots[task.success_slot] = float(succeeded)
            slots[BUSY] = 0.0

    def _declare(self, task: Task, reading: Reading) -> int:
        labels = {name: as_label(text) for name, text in reading.labels}
        is_gauge = reading.metric.kind == catalog.GAUGE
        expires = is_gauge and not reading.lasting
        if expires and task.in_background:
            slot = self._writer.allocate(initial=UNSET)
            self._writer.derive(reading.metric, labels, "fresh", slot, task.read_at_slot)
        else:
            slot = self._writer.series(reading.metric, labels)
        if expires:
            task.expiring.add(slot)
        # A past event stays true although the probe tells of it only once.
        if is_gauge and not reading.metric.event:
            task.gauges.add(slot)
        task.slots[reading.metric.name, reading.labels] = slot
        return slot


def _name(task: Task) -> str:
    return task.probe.labels["probe"]
