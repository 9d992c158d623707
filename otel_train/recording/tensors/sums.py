"""Adds up the losses of a step, of which some may still be on their way from a device."""

from __future__ import annotations

import math
import operator
from typing import Any

from otel_train.recording.tensors.transfers import Computed, Transfer

_MAX_ON_DEVICE = 64


class Sum:
    def __init__(self) -> None:
        self._is_known = True
        self._arrived = 0.0
        self._on_device: list[Any] = []

    @property
    def is_finite(self) -> bool:
        """Whether the sum is known to be finite without asking a device."""
        return self._is_known and not self._on_device and math.isfinite(self._arrived)

    def add(self, part: Any) -> None:
        """Add a float or a transfer. None stands for a part that cannot be read, and makes the sum unknown."""
        if part is None:
            self._is_known = False
        elif type(part) is float:
            self._arrived += part
        else:
            parts = self._on_device
            parts.append(part)
            # Some scripts make backward passes without end, and never an update.
            while len(parts) > _MAX_ON_DEVICE and isinstance(parts[0], Transfer) and parts[0].ready():
                self._arrived += parts.pop(0).result()

    def parts(self) -> list[Any]:
        """Return what gives the same sum if it is added to another."""
        return [self._arrived, *self._on_device, *([] if self._is_known else [None])]

    def total(self) -> Any:
        """Return a float or a transfer, or None if the sum is unknown. A NaN counts whatever the other parts were."""
        if not self._is_known:
            return None if math.isfinite(self._arrived) else self._arrived
        if not self._on_device:
            return self._arrived
        if len(self._on_device) == 1 and not self._arrived:
            return self._on_device[0]
        return Computed(lambda *parts: sum(parts), self._arrived, *self._on_device)


def times(loss: Any, factor: Any) -> Any:
    """Multiply a loss that may be unknown, or still on its way."""
    if loss is None:
        return None
    return loss * factor if type(loss) is type(factor) is float else Computed(operator.mul, loss, factor)
