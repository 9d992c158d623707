"""Where training stands, how fast it moves, and whether it has reached its end."""

from __future__ import annotations

import math
from dataclasses import dataclass

from otel_train.model import roles as role
from otel_train.store.formulas import INTERVAL_SECONDS


@dataclass
class Course:
    step: float | None = None
    batch: float | None = None
    epoch: float | None = None
    total_steps: float | None = None
    total_batches: float | None = None
    total_epochs: float | None = None
    first_epoch: float = 1.0
    stride: float = 1.0  # of the step, or else the batch, from one line to the next
    batches_wrap: bool = False  # seen to begin again with an epoch
    lines_in_epoch: int = 0
    lines_in_last_epoch: int = 0
    rate: float | None = None  # steps per second, as seen
    timed_step: float | None = None
    timed_at: float = 0.0
    reported_step: float | None = None

    @property
    def shown_step(self) -> float | None:
        return self.batch if self.step is None else self.step

    def compare(self, numbers: dict[str, float]) -> int | None:
        """Whether a record is ahead (1), in the same place (0) or behind (-1). None if it does not say."""
        answer = None
        for name, known in ((role.STEP, self.step), (role.EPOCH, self.epoch), (role.BATCH, self.batch)):
            if name in numbers and known is not None:
                if numbers[name] == known:
                    answer = 0
                # Steps may begin again with each epoch.
                elif name == role.STEP and numbers.get(role.EPOCH, -1) > (self.epoch or 0):
                    return 1
                else:
                    return 1 if numbers[name] > known else -1
        return answer

    def is_summary(self, numbers: dict[str, float]) -> bool:
        """Whether a record after the end only looks back. It gives no place, where the steps have done so."""
        has_place = self.shown_step is not None or self.epoch is not None
        return has_place and numbers.keys().isdisjoint((role.STEP, role.BATCH, role.EPOCH))

    def move(self, numbers: dict[str, float], time: float | None) -> None:
        before = self.shown_step
        epoch, batch = _count(numbers.get(role.EPOCH)), _count(numbers.get(role.BATCH))
        if epoch is not None and epoch != self.epoch:
            self.batches_wrap |= batch is not None and self.batch is not None and batch <= self.batch
            self.lines_in_last_epoch, self.lines_in_epoch = self.lines_in_epoch, 0
            self.epoch = epoch
            self.first_epoch = numbers.get(role.FIRST_EPOCH, 0.0 if epoch == 0 else self.first_epoch)
        self.lines_in_epoch += role.LOSS in numbers
        if batch is not None:
            self.batch = batch
        if (step := _count(numbers.get(role.STEP))) is not None:
            self.step = step
        self.total_steps = numbers.get(role.TOTAL_STEPS, self.total_steps)
        self.total_batches = numbers.get(role.TOTAL_BATCHES, self.total_batches)
        self.total_epochs = numbers.get(role.TOTAL_EPOCHS, self.total_epochs)
        after = self.shown_step
        if before is not None and after is not None and after != before:
            self.stride = after - before if after > before else self.stride
            self._time(after, time if after > before else None)

    def steps_since_report(self) -> float:
        """Return the steps since the last call, or 1 if the log does not say. A progress bar's stride may be less."""
        before, self.reported_step = self.reported_step, self.shown_step
        return max(self.shown_step - before, 1.0) if before is not None and self.shown_step is not None else 1.0

    def pause(self) -> None:
        """Stop timing steps, so that another stage's time stays out of the rate."""
        self.timed_step = None

    @property
    def in_last_epoch(self) -> bool:
        return (
            self.epoch is not None and bool(self.total_epochs) and self._epochs_done() + 1 >= (self.total_epochs or 0)
        )

    def is_at_end(self, every_step_shown: bool) -> bool:
        """Whether no further line is due. With a line every 100 steps, the last of 1,050 is that of step 1,000."""
        if self._is_past_total():
            return False
        slack = 1.0 if every_step_shown else self.stride
        if self.total_steps and self.step is not None:
            return self.total_steps - self.step < min(slack, max(self.total_steps / 10, 1.0))
        if not self.in_last_epoch:
            return False
        if self.total_batches and self.batch is not None:
            return 0 <= self.total_batches - self.batch < slack or (
                self.batch == self.total_batches - 1 and not self.first_epoch
            )
        return 0 < self.lines_in_last_epoch <= self.lines_in_epoch

    def progress(self) -> float | None:
        if self._is_past_total():
            return None
        if self.total_steps and self.step is not None:
            return _share(self.step, self.total_steps)
        if not self.total_epochs or self.epoch is None:
            return None
        counts_in_epoch = self.batches_wrap or self.total_epochs == 1
        within = _share(self.batch, self.total_batches) if counts_in_epoch and self.batch and self.total_batches else 0
        return _share(self._epochs_done() + within, self.total_epochs)

    def steps_left(self) -> float | None:
        if self.total_steps and self.step is not None:
            return None if self._is_past_total() else self.total_steps - self.step
        progress = self.progress()
        if self.batches_wrap and self.total_batches and self.total_epochs and progress is not None:
            return (1 - progress) * self.total_batches * self.total_epochs
        return None

    def _is_past_total(self) -> bool:
        """Whether training has gone beyond its printed total, which then says nothing of its end."""
        if self.total_steps and self.step is not None:
            return self.step > self.total_steps
        return self.epoch is not None and 0 < (self.total_epochs or 0) < self.epoch

    def _epochs_done(self) -> float:
        return (self.epoch or 0.0) - self.first_epoch

    def _time(self, step: float, time: float | None) -> None:
        if time is None:
            self.timed_step = None
        elif self.timed_step is None or time - self.timed_at >= INTERVAL_SECONDS:
            if self.timed_step is not None:
                self.rate = (step - self.timed_step) / (time - self.timed_at)
            self.timed_step, self.timed_at = step, time


def _count(number: float | None) -> float | None:
    return number if number is not None and 0 <= number < math.inf else None


def _share(part: float, whole: float) -> float:
    share = part / whole
    return min(share, 1.0) if share > 0 else 0.0
