"""The losses of one step's batches, as a framework hands them over."""

from __future__ import annotations

from typing import Any

from otel_train.recording.tensors.scalars import NotANumberError, read_scalar
from otel_train.recording.tensors.sums import Sum, times


class LossParts:
    """It keeps no tensor, and never waits for a device."""

    def __init__(self) -> None:
        self._clear()

    def add(self, loss: Any, *, is_share: bool) -> None:
        """Add a batch's loss. Shares have been divided already and add up. Whole losses are averaged."""
        self.count += 1
        self._whole += not is_share
        try:
            self._sum.add(read_scalar(loss))
        except NotANumberError:
            self._sum.add(None)

    def take(self, factor: float = 1.0) -> Any:
        """Return the step's loss times `factor`, or None if it is unknown, and start anew."""
        if not self.count or self._whole not in (0, self.count):
            self._sum.add(None)
        loss = times(self._sum.total(), factor / (self._whole or 1))
        self._clear()
        return loss

    def _clear(self) -> None:
        self.count = self._whole = 0
        self._sum = Sum()
