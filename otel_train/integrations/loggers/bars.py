"""The adapter for tqdm. It follows each bar that may span the whole training, and never makes a process a rank.

Scripts also put bars around millions of quick items, so these wrappers are lighter than those of `wrap`.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

from otel_train.integrations.ambient import ambient
from otel_train.integrations.loggers.bar_total import BarTotal
from otel_train.model.warnings import Warnings
from otel_train.recording.process import registry
from otel_train.recording.run import Run, session_of
from otel_train.recording.silence.loops import Calls, is_in_a_loop

# A bar that moves this often with no step is over something else.
_IDLE_MOVES = 100_000

_warnings = Warnings()


class _Bar:
    def __init__(self, bar: Any, frame: FrameType | None, *, may_lead: bool) -> None:
        """`may_lead` is for a bar that the script may move before the work that it counts."""
        self._may_lead = may_lead
        self._position = self._start = getattr(bar, "n", 0)
        self._calls = _calls_in_module(frame)
        self._run: Run | None = ambient.of_this_thread()
        self._steps_seen = session_of(self._run).life.step_calls if self._run else 0
        self._idle_moves = 0
        self._lead = 0.0
        self._total: BarTotal | None = None

    def move(self, bar: Any, amount: Any) -> bool:
        """Note that the bar has moved. Returns whether it is still worth following."""
        try:
            self._position += amount
            run = ambient.of_this_thread()
            if run is not None and (run is not self._run or session_of(run).life.step_calls != self._steps_seen):
                return self._mark(bar, run)
            if self._may_lead and not self._total:
                self._lead = self._position - self._start
            self._idle_moves += 1
            return self._idle_moves < _IDLE_MOVES
        except Exception as error:
            _warnings.unexpected(error)
            return False

    def withdraw(self) -> None:
        if self._run and self._total:
            session_of(self._run).after_steps(self._total.withdraw)

    def _mark(self, bar: Any, run: Run) -> bool:
        session, total = session_of(run), getattr(bar, "total", None)
        if run is not self._run:
            if self._total:
                return False  # It counts trials.
            self._run, self._steps_seen = run, 0
        steps_taken, self._steps_seen = session.life.step_calls - self._steps_seen, session.life.step_calls
        if not steps_taken:
            return True
        if not session.takes_additions or not isinstance(total, (int, float)):
            return False
        if not self._total:
            # A bar that a loop makes anew, as for each epoch, spans only a part of the training.
            if is_in_a_loop(self._calls):
                return False
            self._total = BarTotal(session.series.steps, self._start + (self._lead == 1))
        self._idle_moves = 0
        session.after_steps(self._total.mark, self._position, total, steps_taken, self._lead)
        return True


# The bars that the script moves with `update`, by their ids, since tqdm compares bars by their place on the screen.
_updated: dict[int, tuple[_Bar, weakref.ref[Any]]] = {}


def listen_to_tqdm(module: Any) -> None:
    kind = module.tqdm
    original_init, original_iter, original_update, original_reset = (
        kind.__init__,
        kind.__iter__,
        kind.update,
        kind.reset,
    )

    def __init__(bar: Any, *arguments: Any, **keywords: Any) -> None:
        original_init(bar, *arguments, **keywords)
        if getattr(bar, "total", None):
            forget = functools.partial(_updated.pop, id(bar))
            _updated[id(bar)] = _Bar(bar, sys._getframe(1), may_lead=True), weakref.ref(bar, forget)

    def __iter__(bar: Any) -> Any:
        _updated.pop(id(bar), None)
        items = original_iter(bar)
        if not getattr(bar, "total", None):
            return items
        return _followed(bar, items, _Bar(bar, sys._getframe(1), may_lead=False))

    def update(bar: Any, n: Any = 1) -> Any:
        result = original_update(bar, n)
        if (entry := _updated.get(id(bar))) and not (isinstance(n, (int, float)) and entry[0].move(bar, n)):
            _updated.pop(id(bar), None)
        return result

    def reset(bar: Any, total: Any = None) -> Any:
        if entry := _updated.pop(id(bar), None):
            entry[0].withdraw()
        return original_reset(bar, total)

    for wrapper in (__init__, __iter__, update, reset):
        name = wrapper.__name__
        registry.replace(registry.TQDM, kind, name, functools.wraps(getattr(kind, name))(wrapper))


def _followed(bar: Any, items: Iterator[Any], followed: _Bar) -> Iterator[Any]:
    """tqdm keeps its count in a local variable while it iterates, so we count too."""
    try:
        for item in items:
            yield item
            if not followed.move(bar, 1):
                yield from items
    finally:
        getattr(items, "close", bool)()


def _calls_in_module(frame: FrameType | None) -> Calls:
    """The loops above a module's or a cell's own code are those of whatever runs it."""
    calls = []
    while frame:
        calls.append((frame.f_code, frame.f_lasti))
        frame = None if frame.f_code.co_name == "<module>" else frame.f_back
    return calls
