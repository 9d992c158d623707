"""Ends the runs that are still open when the process ends, for scripts that do not use `with`."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import threading
from types import FrameType, TracebackType
from typing import NoReturn, Protocol

from otel_train.recording.endings import COMPLETED, Ending, ending_of
from otel_train.store.layout import RankKey


class OpenRun(Protocol):
    requested_key: RankKey

    def end(self, ending: Ending) -> None: ...

    def suspect(self, ending: Ending) -> None:
        """The calling thread met what will be the end, unless training goes on."""

    def leave_to_parent(self) -> None: ...


_open: list[OpenRun] = []
_parents_keys: set[RankKey] = set()
_hooked_in: int | None = None
_earlier_error: int | None = None


def add(run: OpenRun) -> None:
    global _hooked_in, _earlier_error
    _open.append(run)
    _earlier_error = id(getattr(sys, "last_value", None))
    if _hooked_in is None:
        _install_hooks()
    if _hooked_in != os.getpid():
        _hooked_in = os.getpid()
        # Children of multiprocessing leave through os._exit, which skips atexit.
        if (util := sys.modules.get("multiprocessing.util")) and util.process.parent_process():
            util.Finalize(None, _at_exit, (_process_frame(),), exitpriority=100)
        else:
            atexit.register(_at_exit)


def remove(run: OpenRun) -> None:
    if run in _open:
        _open.remove(run)


def belongs_to_parent(key: RankKey) -> bool:
    """Whether this process is a fork of the one that is this rank."""
    return key in _parents_keys


def parents_run_id(name: str) -> str | None:
    return next((key.run_id for key in _parents_keys if key.run == name), None)


def _install_hooks() -> None:
    earlier_hook, earlier_thread_hook, earlier_exit = sys.excepthook, threading.excepthook, sys.exit

    def on_exception(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        try:
            earlier_hook(kind, error, trace)
        finally:
            # Now and not at exit, which first waits for threads that may never end.
            if not _interactive():
                _end_all(ending_of(error))

    def on_thread_exception(arguments: threading.ExceptHookArgs) -> None:
        _suspect(arguments.exc_value)
        earlier_thread_hook(arguments)

    # Nothing else shows the exit status to the process itself.
    @functools.wraps(earlier_exit)
    def on_exit(status: str | int | None = None, /) -> NoReturn:
        request = SystemExit(status)
        request.__context__ = sys.exc_info()[1]
        _suspect(request)
        earlier_exit(status)

    sys.excepthook, threading.excepthook, sys.exit = on_exception, on_thread_exception, on_exit


def _suspect(error: BaseException | None) -> None:
    for run in list(_open):
        run.suspect(ending_of(error))


def _process_frame() -> FrameType | None:
    """The frame in which multiprocessing runs this child. Newer Pythons show its exit status nowhere else."""
    frame: FrameType | None = sys._getframe()
    while frame and not (frame.f_code.co_name == "_bootstrap" and "exitcode" in frame.f_code.co_varnames):
        frame = frame.f_back
    return frame


def _at_exit(process_frame: FrameType | None = None) -> None:
    error = sys.exc_info()[1]
    if not error and process_frame and (status := process_frame.f_locals.get("exitcode")):
        error = SystemExit(status)
    # The script may have replaced sys.excepthook, but the interpreter still notes the exception here.
    noted = getattr(sys, "last_value", None)
    if id(noted) != _earlier_error and not _interactive():
        error = error or noted
    _end_all(ending_of(error) if error else COMPLETED)


def _end_all(ending: Ending) -> None:
    for run in list(_open):
        run.end(ending)


def _interactive() -> bool:
    return hasattr(sys, "ps1")


def _after_fork_in_child() -> None:
    while _open:
        run = _open.pop()
        _parents_keys.add(run.requested_key)
        run.leave_to_parent()


os.register_at_fork(after_in_child=_after_fork_in_child)
