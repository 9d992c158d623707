"""Keeps a rank in the stage `idle` while its notebook runs no cell, and notes the error of a cell that has failed."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from otel_train import catalog
from otel_train.model.endings import ending_of, only_steers
from otel_train.recording.process import exits, registry, threads
from otel_train.store.evidence import Raised

if TYPE_CHECKING:
    from otel_train.recording.life import Life

# Training may go on with no cell, as in an asyncio task. A rank with progress this recent is not put to rest.
_QUIET_SECONDS = 2.0


class _Kernel:
    def __init__(self) -> None:
        self.is_watched = False
        self.running = 0  # cells and widgets' callbacks, which may nest
        self.thread = threading.main_thread().ident  # which runs the cells


_kernel = _Kernel()


def watch() -> None:
    """Make the patch `notebook`, if this process is a Jupyter kernel."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    shell = get_shell() if get_shell else None
    if not hasattr(shell, "kernel") or _kernel.is_watched or not registry.is_enabled(registry.NOTEBOOK):
        return
    events: Any = shell and shell.events
    # No event tells us of the cells that are running already.
    _kernel.running, _kernel.is_watched = _cells_on_the_stack(), True
    registry.on_undo(registry.NOTEBOOK, lambda: setattr(_kernel, "is_watched", False))
    listeners: dict[str, Callable[..., None]] = {
        "pre_execute": _before_execution,
        "post_execute": _after_execution,
        "post_run_cell": _after_cell,
    }
    for event, listener in listeners.items():
        events.register(event, listener)
        registry.on_undo(registry.NOTEBOOK, functools.partial(_unregister, events, event, listener))


def rest_if_quiet(life: Life, silence: float) -> None:
    """Notice a rank whose training thread has ended between cells. The heartbeat calls this."""
    if _kernel.is_watched and silence > _QUIET_SECONDS:
        _rest(life)


def _unregister(events: Any, event: str, listener: Callable[..., None]) -> None:
    if listener in events.callbacks[event]:
        events.unregister(event, listener)


def _cells_on_the_stack() -> int:
    frame, count = threads.frame_of(_kernel.thread or 0), 0
    while frame:
        count += frame.f_code.co_name == "run_cell_async"
        frame = frame.f_back
    return count or int(threading.get_ident() == _kernel.thread)


def _before_execution() -> None:
    _kernel.running += 1
    _for_each_rank(_wake)


def _after_execution() -> None:
    # An empty cell has an end and no beginning.
    _kernel.running, _kernel.thread = max(_kernel.running - 1, 0), threading.get_ident()
    _for_each_rank(_rest)


def _after_cell(result: Any = None) -> None:
    error = getattr(result, "error_in_exec", None)
    _for_each_rank(lambda life: _note_error(life, error))


def _for_each_rank(action: Callable[[Life], None]) -> None:
    for life in exits.open_lives():
        try:
            action(life)
        except Exception as error:
            life.warnings.unexpected(error)


def _wake(life: Life) -> None:
    with life.series.lock:
        life.series.timeline.end_idling(life.clock.monotonic())


def _rest(life: Life) -> None:
    thread = life.training_thread
    # A thread that trains beside the cells can still hang.
    if thread == _kernel.thread or not threads.frame_of(thread):
        with life.series.lock:
            if life.is_open and not _kernel.running:
                life.series.timeline.begin_idling(life.clock.monotonic())


def _note_error(life: Life, error: BaseException | None) -> None:
    raised = None
    if error is not None and not only_steers(error) and (ending := ending_of(error)).state == catalog.FAILED:
        exits.look_back_from(error)
        raised = Raised(ending.type, ending.message, life.clock.wall(), ending.reason, ending.stack)
    life.evidence.note(cell_error=raised)
