"""The number of the step at which a training goes on after a resume."""

from __future__ import annotations

import sys
import weakref
from types import FrameType
from typing import Any

from otel_train.recording.process.wrapping import FAILED, Arguments

# A scheduler counts steps, and not epochs, if it has moved by one between each two of this many.
_STEPS_TO_TELL = 3

_schedulers: weakref.WeakSet[Any] = weakref.WeakSet()
_dummy_updates: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def note_scheduler(arguments: Arguments, result: Any) -> None:
    if result is not FAILED:
        _schedulers.add(arguments[0])


def note_loaded_state(arguments: Arguments, result: Any) -> None:
    _dummy_updates.pop(arguments[0], None)


def is_dummy_update(optimizer: Any) -> bool:
    """A distributed checkpoint makes an update with a rate of 0, so that the optimizer has a state to load into."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not str(frame.f_globals.get("__name__")).startswith("torch.distributed.checkpoint"):
        frame = frame.f_back
    if frame:
        _dummy_updates[optimizer] = 1
    return frame is not None


class StepNumbers:
    def __init__(self, last: float | None = None) -> None:
        """`last` is given for a training that goes on after another came in between."""
        self.is_settled = False
        self._last = last
        self._seen: list[dict[int, int]] = []

    def next(self, optimizer: Any) -> Any:
        """Return the present step's number, or None if it is the last one's plus 1. Call this until settled."""
        if self._last is not None or optimizer is None:
            self.is_settled = True
            return None if self._last is None else self._last + 1
        state = next(iter(optimizer.state.values()), None)
        # Adam and its kin keep their own count over a resume.
        if (count := state.get("step") if isinstance(state, dict) else None) is not None:
            self.is_settled = True
            return count - 1 if _dummy_updates.get(optimizer) else count
        own = (one for one in list(_schedulers) if getattr(one, "optimizer", None) is optimizer)
        self._seen.append({id(one): one.last_epoch for one in own if type(getattr(one, "last_epoch", None)) is int})
        if len(self._seen) < _STEPS_TO_TELL:
            return None
        self.is_settled = True
        counts = [
            last
            for key, last in self._seen[-1].items()
            if all(seen.get(key) == last - ago for ago, seen in enumerate(reversed(self._seen)))
        ]
        # A script that steps its scheduler before its optimizer is one ahead from the start, and has not resumed.
        return max(counts) + 1 if counts and max(counts) > _STEPS_TO_TELL else None
