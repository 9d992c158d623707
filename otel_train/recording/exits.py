"""Ends the runs that are still open when the process ends, for scripts that do not use `with`."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType, ModuleType, TracebackType
from typing import Any, Protocol

from otel_train.recording.endings import COMPLETED, Ending, ending_of
from otel_train.recording.patches import install
from otel_train.store.layout import RankKey


class OpenRun(Protocol):
    requested_key: RankKey

    def end(self, ending: Ending, at_once: bool) -> None: ...

    def suspect(self, ending: Ending) -> None:
        """The calling thread met what will be the end, unless training goes on."""

    def leave_to_parent(self) -> None: ...


_open: list[OpenRun] = []
_before_next_run: list[Callable[[], None]] = []
_before_end: list[Callable[[FrameType | None], None]] = []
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
        if (util := sys.modules.get("multiprocessing.util")) and util.process.parent_process():
            _watch_multiprocessing_child(util)
        else:
            atexit.register(_at_exit)


def has_had_a_run() -> bool:
    """This process, or the one that it is a fork of."""
    return _hooked_in is not None


def before_next_run(action: Callable[[], None]) -> None:
    _before_next_run.append(action)


def make_way() -> None:
    while _before_next_run:
        _before_next_run.pop()()


def before_end(action: Callable[[FrameType | None], None]) -> None:
    """`action` gets the frame that fails the script, if there is one."""
    _before_end.append(action)


def end_at_once(error: BaseException) -> None:
    _end_all(ending_of(error), at_once=True)


def remove(run: OpenRun) -> None:
    if run in _open:
        _open.remove(run)


def belongs_to_parent(key: RankKey) -> bool:
    """Whether this process is a fork of the one that is this rank."""
    return key in _parents_keys


def parents_run_id(name: str) -> str | None:
    return next((key.run_id for key in _parents_keys if key.run == name), None)


def _install_hooks() -> None:
    earlier_hook, earlier_thread_hook = sys.excepthook, threading.excepthook

    def on_exception(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        try:
            earlier_hook(kind, error, trace)
        finally:
            # Now and not at exit, which first waits for threads that may never end.
            if not _interactive():
                while trace and trace.tb_next:
                    trace = trace.tb_next
                _look_back(trace.tb_frame if trace else None)
                _end_all(ending_of(error))

    def on_thread_exception(arguments: threading.ExceptHookArgs) -> None:
        _suspect(arguments.exc_value)
        earlier_thread_hook(arguments)

    sys.excepthook, threading.excepthook = on_exception, on_thread_exception
    for module, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
        if hasattr(module, name) and not _interactive():
            install(module, name, _noting_status(getattr(module, name)))


def _noting_status(exit_function: Callable[[object], None]) -> Callable[[object], None]:
    """Nothing else shows the exit status to the process itself."""

    def noting_exit(code: object = None) -> None:
        caller, request = sys._getframe(1), SystemExit(code)
        request.__context__ = sys.exc_info()[1]
        # That module passes on the status of a child whose exception we know already.
        if caller.f_globals.get("__name__") != "multiprocessing.spawn":
            if code:
                _look_back(caller)
            _suspect(request)
        exit_function(code)

    return noting_exit


def _watch_multiprocessing_child(util: ModuleType) -> None:
    """Such a child leaves through os._exit, which skips atexit, and its exception never reaches excepthook."""
    import traceback

    frame: FrameType | None = sys._getframe()
    while frame and not (frame.f_code.co_name == "_bootstrap" and "exitcode" in frame.f_code.co_varnames):
        frame = frame.f_back
    util.Finalize(None, _at_exit, (frame,), exitpriority=100)
    print_exc = traceback.print_exc

    # Newer Pythons run the finalizer only after they have printed and forgotten the exception.
    def noting_print_exc(*arguments: Any, **options: Any) -> None:
        if sys._getframe(1) is frame:
            _suspect(sys.exc_info()[1])
        print_exc(*arguments, **options)

    traceback.print_exc = noting_print_exc


def _suspect(error: BaseException | None) -> None:
    for run in list(_open):
        run.suspect(ending_of(error))


def _at_exit(process_frame: FrameType | None = None) -> None:
    error = sys.exc_info()[1]
    if not error and process_frame and (status := process_frame.f_locals.get("exitcode")):
        error = SystemExit(status)
    # The script may have replaced sys.excepthook, but the interpreter still notes the exception here.
    noted = getattr(sys, "last_value", None)
    if id(noted) != _earlier_error and not _interactive():
        error = error or noted
    _end_all(ending_of(error) if error else COMPLETED)


def _look_back(frame: FrameType | None) -> None:
    for action in _before_end if _open else ():
        with contextlib.suppress(Exception):  # the script's own end comes first
            action(frame)


def _end_all(ending: Ending, at_once: bool = False) -> None:
    _look_back(None)
    for run in list(_open):
        run.end(ending, at_once)


def _interactive() -> bool:
    return hasattr(sys, "ps1")


def _after_fork_in_child() -> None:
    while _open:
        run = _open.pop()
        _parents_keys.add(run.requested_key)
        run.leave_to_parent()


os.register_at_fork(after_in_child=_after_fork_in_child)
