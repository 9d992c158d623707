"""Works out how far training has come from the steps, epochs and totals that a job prints."""

from __future__ import annotations

import math
from collections.abc import Mapping

from otel_train.model import roles
from otel_train.store.printed import Progress


class PrintedProgress:
    """One rank's progress, as far as the printed lines show it.

    A "count" is a printed step or batch with its total, such as 40/400. It may span one epoch, or all of them.
    """

    def __init__(self) -> None:
        self._epoch: float | None = None
        self._total_epochs = 0.0
        self._first_epoch = 1.0
        self._count: tuple[float, float] | None = None
        self._count_epoch: float | None = None
        self._stride = 1.0
        self._counted_from = (0.0, 0.0)  # the count and the rank's step where it began to rise
        self._steps_per_count: float | None = None
        self._wraps: bool | None = None  # whether the count begins again, or None until that shows
        self._is_in_step = self._is_ahead = False
        self._summaries: set[str] = set()  # the phases whose loss this epoch has printed without a count
        self._has_summaries = True  # until an epoch prints such a loss twice
        self._marks: list[tuple[float, float]] = []  # the first and the latest ratio, each with the rank's step
        self._last_summary: dict[str, tuple[float, str]] = {}

    def add(self, numbers: Mapping[str, float], phase: str, step: float, *, may_end_epoch: bool) -> None:
        numbers = {role: number for role, number in numbers.items() if role == roles.LOSS or 0 <= number < math.inf}
        if (epoch := numbers.get(roles.EPOCH, self._epoch)) != self._epoch:
            self._epoch, self._summaries = epoch, set()
            self._first_epoch = 0.0 if epoch == 0 else self._first_epoch
        self._total_epochs = numbers.get(roles.TOTAL_EPOCHS, self._total_epochs)
        for role in (roles.STEP, roles.BATCH):
            if role in numbers and (total := numbers.get(roles.TOTAL_OF[role])):
                # A bar that says nothing of an epoch may be one of many.
                if role == roles.STEP or self._epoch is not None:
                    self._add_count(numbers[role], total, step)
                break
        if may_end_epoch and self._epoch is not None and roles.STEP not in numbers and roles.BATCH not in numbers:
            # Each rank may print the same line.
            summary, before = (self._epoch, repr(numbers.get(roles.LOSS))), self._last_summary.get(phase)
            self._has_summaries &= not before or before[0] != self._epoch or before == summary
            self._last_summary[phase] = summary
            self._summaries.add(phase)
        if (ratio := self._ratio()) is not None and (not self._marks or ratio != self._marks[-1][0]):
            self._marks[1:] = [(ratio, step)]

    def result(self, step: float) -> Progress | None:
        """Return the progress of a rank that is now at this step."""
        ratio = self._ratio()
        if ratio is None:
            return None
        if self._count and self._spans_training():
            # A count of batches that are accumulated gets ahead of the steps.
            self._is_in_step |= step - self._count[0] <= self._stride and self._count[0] > 1
            if self._is_in_step and not self._is_ahead:
                return Progress(ratio, self._count[1], is_in_step=True)
        last_step = None
        (first_ratio, first_step), (_, marked_step) = self._marks[0], self._marks[-1]
        if ratio > first_ratio and marked_step > first_step:
            last_step = marked_step + (1 - ratio) * (marked_step - first_step) / (ratio - first_ratio)
        elif self._count and self._steps_per_count:
            whole = self._count[1] * (1 if self._spans_training() else self._total_epochs)
            last_step = marked_step + (1 - ratio) * whole * self._steps_per_count
        is_last = self._epoch is not None and 0 < self._total_epochs <= self._epoch - self._first_epoch + 1
        return Progress(ratio, last_step, is_last_epoch=is_last and not self._count)

    def _add_count(self, done: float, total: float, step: float) -> None:
        if not self._count or done < self._count[0]:
            self._wraps, self._counted_from = True if self._count else None, (done, step)
        elif done > self._count[0]:
            self._steps_per_count = (step - self._counted_from[1]) / (done - self._counted_from[0])
            self._stride = done - self._count[0]
            if self._wraps is None and None is not self._count_epoch != self._epoch:
                self._wraps = False
        self._is_ahead |= done > step + 1
        self._count, self._count_epoch = (done, total), self._epoch

    def _spans_training(self) -> bool:
        return self._wraps is False or (self._wraps is None and (self._epoch is None or self._total_epochs == 1))

    def _ratio(self) -> float | None:
        if self._count and self._spans_training():
            return min(self._count[0] / self._count[1], 1.0)
        if self._epoch is None or not self._total_epochs:
            return None
        if self._epoch % 1:
            return min(self._epoch / self._total_epochs, 1.0)
        within = 0.0
        if self._summaries and self._has_summaries:
            within = 1.0
        elif self._count and self._wraps and self._count_epoch == self._epoch:
            within = min(self._count[0] / self._count[1], 1.0)
        elif self._epoch == self._first_epoch:
            return None
        return min(max(self._epoch - self._first_epoch + within, 0.0) / self._total_epochs, 1.0)
