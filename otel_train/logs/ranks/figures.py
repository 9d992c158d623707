"""The numbers of one attempt, as last printed."""

from __future__ import annotations

import math
from bisect import bisect_left
from dataclasses import dataclass, field

from otel_train import catalog
from otel_train.logs.record import Record
from otel_train.model import roles as role
from otel_train.model.limits import MAX_PHASES, MAX_VALUES
from otel_train.store.formulas import INTERVAL_SECONDS

# Evaluation never overwrites these.
_OF_ANY_PHASE = (role.LOSS, *role.RATES)


@dataclass
class Figures:
    numbers: dict[str, dict[str, float]] = field(default_factory=dict)  # by phase and role
    values: dict[str, dict[str, float]] = field(default_factory=dict)
    # By phase: when the interval ends, then the sum, count and maximum of its finite losses, and of the one before.
    recent: dict[str, list[float]] = field(default_factory=dict)
    loss_grades: dict[str, int] = field(default_factory=dict)
    durations: list[float] = field(default_factory=list)  # a count for each bucket, and the sum
    dropped: int = 0

    def phase_of(self, record: Record) -> str:
        if record.phase not in self.numbers:
            if len(self.numbers) >= MAX_PHASES and record.phase not in (catalog.TRAIN, catalog.EVAL):
                record.phase = catalog.EVAL
            self.numbers.setdefault(record.phase, {})
            self.values.setdefault(record.phase, {})
        return record.phase

    def demote_summary(self, record: Record) -> None:
        """Store a mean that follows the batches' own losses as a value. If only means come, they are the loss."""
        before, self.loss_grades[record.phase] = self.loss_grades.get(record.phase, math.inf), record.loss_grade
        if record.loss_grade > before:
            name = record.loss_name if record.loss_name.lower() != "loss" else f"{record.phase}_loss"
            record.values[name] = record.numbers.pop(role.LOSS)

    def store(self, record: Record) -> None:
        numbers, stored = record.numbers, self.numbers[record.phase]
        if record.phase == catalog.TRAIN:
            for peak in (role.GPU_PEAK, role.GPU_CACHE_PEAK):
                # Some trainers reset their peaks at each line.
                if peak in numbers and stored.get(peak, 0.0) > numbers[peak]:
                    numbers[peak] = stored[peak]
            stored.update(numbers)
            if 0 < numbers.get(role.STEP_TIME, 0.0) < math.inf:
                self._observe(numbers[role.STEP_TIME])
        else:
            stored.update((name, numbers[name]) for name in _OF_ANY_PHASE if name in numbers)
            training = self.numbers.setdefault(catalog.TRAIN, {})
            self.values.setdefault(catalog.TRAIN, {})
            for name in role.MEMORY:
                if name in numbers:
                    is_peak = name in (role.GPU_PEAK, role.GPU_CACHE_PEAK)
                    training[name] = max(numbers[name], training.get(name, 0.0) if is_peak else 0.0)
        self.store_values(record)

    def store_values(self, record: Record) -> None:
        values = self.values[record.phase]
        before = len(values)
        values.update(record.values)
        if len(values) > before:
            for _ in range(sum(map(len, self.values.values())) - MAX_VALUES):
                values.popitem()
                self.dropped += 1

    def add_recent(self, phase: str, loss: float, time: float) -> None:
        window = self.recent.get(phase)
        if window is None or time >= window[0]:
            earlier = window[1:4] if window and time < window[0] + INTERVAL_SECONDS else (0.0, 0.0, -math.inf)
            window = self.recent[phase] = [time + INTERVAL_SECONDS, 0.0, 0.0, -math.inf, *earlier]
        window[1] += loss
        window[2] += 1
        if loss > window[3]:
            window[3] = loss

    def _observe(self, seconds: float) -> None:
        bounds = catalog.STEP_DURATION.bounds
        self.durations = self.durations or [0.0] * (len(bounds) + 2)
        self.durations[bisect_left(bounds, seconds)] += 1
        self.durations[-1] += seconds

    def for_next_attempt(self) -> Figures:
        return Figures(durations=self.durations, dropped=self.dropped)
