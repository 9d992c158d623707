"""Tells work after the training loop from a hang inside it: can the thread still get back to its last step?"""

from __future__ import annotations

import bisect
import dis
import functools
import sys
import threading
from types import CodeType, FrameType
from typing import NamedTuple

from otel_train.model.places import is_own_file

# The code and the offset of each call in a stack, the outermost first.
Calls = list[tuple[CodeType, int]]

_NEVER_FALL_THROUGH = (
    *("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"),
    *("JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"),
)


class StepPlace(NamedTuple):
    """Where a step was recorded."""

    number: int
    thread: int
    calls: Calls
    handled_error: int  # the id of the exception that was being handled around the step

    @classmethod
    def here(cls, number: int) -> StepPlace:
        return cls(number, threading.get_ident(), calls_of(sys._getframe(3)), id(sys.exc_info()[1]))


def calls_of(frame: FrameType | None) -> Calls:
    calls = []
    while frame:
        calls.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return calls[::-1]


def has_left_loop(step: Calls, present: Calls, *, is_last_step: bool) -> bool:
    """Whether the step was taken in a loop to which the present calls cannot return. In any doubt this is False."""
    # Code is compared by identity, since functions that are alike compare equal.
    for (code, then), (other_code, now) in zip(step, present, strict=False):
        if code is not other_code:
            return False  # The same call goes on in other code, as after a graph break in torch.compile.
        if _flow(code).index(then) != _flow(code).index(now):
            if not _flow(code).can_return(now):
                return False  # It is in a branch of the loop that ends in `raise`, and so has not finished.
            break
    else:
        return False
    if any(code is other and _flow(code).leads(now, then) for code, then in step for other, now in present):
        return False
    # The steps since this one may have been taken in the loop that the script is in now.
    if not is_last_step and any(is_own_file(code.co_filename) and _flow(code).leads(at, at) for code, at in present):
        return False
    return is_in_a_loop(step)


def is_in_a_loop(calls: Calls) -> bool:
    return any(_flow(code).leads(offset, offset) for code, offset in calls)


class _Flow:
    """Which instruction of a function can follow which. Offsets cannot tell, as Python moves handlers to the end."""

    def __init__(self, code: CodeType) -> None:
        bytecode = dis.Bytecode(code)
        instructions = list(bytecode)
        self._offsets = [one.offset for one in instructions]
        self._returns = [one.offset for one in instructions if one.opname.startswith("RETURN_")]
        self._next: list[list[int]] = [[] for _ in instructions]
        for index, one in enumerate(instructions):
            if one.opname not in _NEVER_FALL_THROUGH and index + 1 < len(instructions):
                self._next[index].append(index + 1)
            if one.opcode in dis.hasjrel or one.opcode in dis.hasjabs:
                self._next[index].append(self.index(one.argval))
        for entry in getattr(bytecode, "exception_entries", ()):  # Python 3.10 has jumps in their place.
            for index in range(self.index(entry.start), self.index(entry.end - 1) + 1):
                self._next[index].append(self.index(entry.target))

    def index(self, offset: int) -> int:
        """Return the instruction at an offset, which may point into the caches behind it."""
        return bisect.bisect_right(self._offsets, offset) - 1

    def can_return(self, start: int) -> bool:
        return any(self.leads(start, offset) for offset in self._returns)

    def leads(self, start: int, goal: int) -> bool:
        """Whether the code can get from one offset to the other. From an offset to itself, that takes a loop."""
        reached: set[int] = set()
        waiting = list(self._next[self.index(start)])
        while waiting:
            if (index := waiting.pop()) not in reached:
                reached.add(index)
                waiting += self._next[index]
        return self.index(goal) in reached


_flow = functools.lru_cache(maxsize=128)(_Flow)
