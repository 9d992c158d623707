"""The losses of one step's batches, as a framework hands them over."""

from __future__ import annotations

from typing import Any

from otel_train.recording.tensors.scalars import NotANumberError, read_scalar
from otel_train.recording.tensors.transfers import Computed, Transfer

_MAX_ON_DEVICE = 64


class LossParts:
    """It keeps no tensor, and never waits for a device."""

    def __init__(self) -> None:
        self._clear()

    def add(self, loss: Any, *, is_share: bool) -> None:
        """Add a batch's loss. Shares have been divided already and add up. Whole losses are averaged."""
        self.count += 1
        self._whole += not is_share
        try:
            number = read_scalar(loss)
        except NotANumberError:
            self._is_known = False
            return
        if isinstance(number, Transfer):
            self._on_device.append(number)
            # A script may make backward passes without end, and never an update.
            while len(self._on_device) > _MAX_ON_DEVICE and self._on_device[0].ready():
                self._sum += self._on_device.pop(0).result()
        else:
            self._sum += number

    def take(self, factor: float = 1.0) -> float | Transfer | None:
        """Return the step's loss times `factor`, or None if it is unknown, and start anew."""
        total, on_device, divisor = self._sum, self._on_device, self._whole or 1
        is_known = self._is_known and self.count and self._whole in (0, self.count)
        self._clear()
        if not is_known:
            return None if not total - total else total  # A NaN must count, whatever else is unknown.
        if on_device:
            return Computed(lambda *parts: (total + sum(parts)) * factor / divisor, *on_device)
        return total * factor / divisor

    def _clear(self) -> None:
        self.count = self._whole = 0
        self._sum = 0.0
        self._on_device: list[Transfer] = []
        self._is_known = True
