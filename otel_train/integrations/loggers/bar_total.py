"""Works out a run's last step from a progress bar, once that bar is seen to keep pace with the steps."""

from __future__ import annotations

from otel_train.recording.series.steps import StepRecorder

_EQUAL_STRIDES = 2


class BarTotal:
    """A stride is how far the bar and the steps have moved between two marks."""

    def __init__(self, steps: StepRecorder, start: float) -> None:
        self._steps = steps
        self._position = start
        self._step: float | None = None
        self._stride: tuple[float, float] | None = None
        self._equal_strides = self._changes = 0
        self._was_first = self._is_believed = False

    def mark(self, position: float, total: float, steps_taken: int, lead: float) -> None:
        """Note where the bar stands after some steps. `lead` is how far it moves before its work is done."""
        step, is_first = self._steps.step, self._step is None
        stride = position - self._position, steps_taken if self._step is None else step - self._step
        if stride == self._stride:
            self._equal_strides += 1
        else:
            # The first stride may include a warm-up. After any other change, it takes longer to rule out chance.
            self._changes += self._stride is not None and not self._was_first
            self._stride, self._equal_strides = stride, 1
        self._position, self._step, self._was_first = position, step, is_first
        if self._equal_strides >= _EQUAL_STRIDES * (1 + self._changes) and min(stride) > 0 and position <= total:
            left = total - position + (lead if lead == stride[0] else 0)
            self._steps.guess_total(step + int(left * stride[1] / stride[0]), slack=stride[1])
            self._is_believed = True
        else:
            self.withdraw()

    def withdraw(self) -> None:
        if self._is_believed:
            self._is_believed = False
            self._steps.guess_total(None)
