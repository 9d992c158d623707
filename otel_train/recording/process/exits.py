"""Ends the runs that are still open when the process ends, for scripts that do not use `with`."""

from __future__ import annotations

import atexit
import builtins
import functools
import opcode
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType, ModuleType, TracebackType
from typing import TYPE_CHECKING, Any, NoReturn

from otel_train import settings
from otel_train.model.endings import COMPLETED, Ending, ending_of
from otel_train.model.warnings import suppress_ours
from otel_train.recording.process import registry
from otel_train.store.layout import RankKey

if TYPE_CHECKING:
    from otel_train.recording.life import Life

# The other functions of that family call these.
_EXECS = ("execv", "execve")


class _Process:
    def __init__(self) -> None:
        self.lives: list[Life] = []  # those that are open, or whose ending is provisional
        self.has_had_a_run = False
        self.watched_pid: int | None = None
        self.before_next_run: list[Callable[[], None]] = []
        self.before_end: list[Callable[[FrameType | None], None]] = []
        self.parents_keys: set[RankKey] = set()
        self.earlier_error: int | None = None
        self.main_frame: FrameType | None = None  # the script's outermost, once it has called an exit function


_process = _Process()


def add(life: Life) -> None:
    _process.lives.append(life)
    _process.has_had_a_run = True
    _process.earlier_error = id(getattr(sys, "last_value", None))
    if not registry.is_enabled(registry.EXITS):
        return
    if not registry.is_applied(registry.EXITS):
        _watch_exceptions()
        _watch_exit_functions()
        _process.watched_pid = None
    if _process.watched_pid != os.getpid():
        _process.watched_pid = os.getpid()
        if (util := sys.modules.get("multiprocessing.util")) and util.process.parent_process():
            _watch_multiprocessing_child(util)
        else:
            atexit.register(_at_exit)
            registry.on_undo(registry.EXITS, lambda: atexit.unregister(_at_exit))


def remove(life: Life) -> None:
    if life in _process.lives:
        _process.lives.remove(life)
        if not _process.lives:
            _process.main_frame = None
            registry.undo(*registry.RUN_PATCHES)


def is_last_under_launcher(life: Life) -> bool:
    return _process.lives == [life] and settings.is_instrumented()


def has_had_a_run() -> bool:
    """Whether this process has made a run, or the process that it is a fork of had."""
    return _process.has_had_a_run


def forget_ended_runs() -> None:
    """Let the launcher make this process, or a fork of it, a rank although it has had a run."""
    _process.has_had_a_run = bool(open_lives())


def open_lives() -> list[Life]:
    return [life for life in _process.lives if life.is_open]


def before_next_run(action: Callable[[], None]) -> None:
    _process.before_next_run.append(action)


def prepare_for_new_run() -> None:
    """Close what a new run replaces: the launcher's own run, and runs that the script has dropped without closing.

    A dropped run stays open until now, because a script may make one only to have its memory and its end recorded.
    """
    while _process.before_next_run:
        _process.before_next_run.pop()()
    for life in list(_process.lives):
        if life.is_dropped() or not life.is_open:
            life.close(COMPLETED)
            remove(life)


def before_end(action: Callable[[FrameType | None], None]) -> None:
    """Call `action` before the runs end with the process. It gets the frame that fails the script, if there is one."""
    _process.before_end.append(action)


def belongs_to_parent(key: RankKey) -> bool:
    """Whether this process is a fork of the one that is this rank."""
    return key in _process.parents_keys


def parents_run_id(name: str) -> str | None:
    return next((key.run_id for key in _process.parents_keys if key.run == name), None)


def _watch_exceptions() -> None:
    earlier_hook, earlier_thread_hook = sys.excepthook, threading.excepthook

    def on_exception(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        ending = None
        try:
            # The script's hook may end the process, as with os._exit or MPI's Abort.
            ending = None if _is_interactive() else _show_crash(error)
        finally:
            try:
                earlier_hook(kind, error, trace)
            finally:
                # The runs end now and not at exit, which first waits for threads that may never end.
                if ending:
                    _end_all(ending)

    def on_thread_exception(arguments: threading.ExceptHookArgs) -> None:
        _note_possible_ending(arguments.exc_value)
        earlier_thread_hook(arguments)

    registry.replace(registry.EXITS, sys, "excepthook", on_exception)
    registry.replace(registry.EXITS, threading, "excepthook", on_thread_exception)


def look_back_from(error: BaseException) -> None:
    """Count what the step that this error has cut short would have told, such as its NaN."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    _look_back(trace.tb_frame if trace else None)


def _show_crash(error: BaseException) -> Ending:
    look_back_from(error)
    ending = ending_of(error, is_uncaught=True)
    for life in list(_process.lives):
        life.show_crash(ending)
    return ending


def _watch_exit_functions() -> None:
    wrappers: list[tuple[ModuleType, str, Callable[[Any], Any]]] = [(os, name, _noting_exec) for name in _EXECS]
    if not _is_interactive():
        wrappers += [(sys, "exit", _noting_exit), (builtins, "exit", _noting_exit), (builtins, "quit", _noting_exit)]
    if settings.is_instrumented():
        wrappers.append((os, "_exit", _noting_abrupt_exit))
    for module, name, wrap in wrappers:
        if original := getattr(module, name, None):
            registry.replace(registry.EXITS, module, name, _LikeBuiltin(original, wrap(original)))


class _LikeBuiltin(staticmethod):  # type: ignore[type-arg]
    """A wrapper that does not become a method in a class, as in `exit = sys.exit`. Calling it adds no frame."""

    def __init__(self, original: Any, wrapper: Any) -> None:
        super().__init__(functools.wraps(original, updated=())(wrapper))
        if inspect := sys.modules.get("inspect"):  # It is slow to import. Its getfullargspec ignores __wrapped__.
            with suppress_ours(ValueError):
                self.__signature__ = inspect.signature(original)

    def __get__(self, instance: object, kind: type | None = None) -> _LikeBuiltin:
        return self

    def __reduce__(self) -> str:
        return self.__qualname__


def _noting_exit(exit_function: Callable[[object], None]) -> Callable[[object], None]:
    """Wrap `sys.exit` or its like, since nothing else shows the exit status to the process itself."""

    def noting_exit(code: object = None) -> None:
        frame = sys._getframe(1)
        # That module passes on the status of a child whose exception we know already.
        if frame.f_globals.get("__name__") != "multiprocessing.spawn":
            if code:
                _look_back(frame)
            _note_possible_ending(_exit_request(code, frame))
            if _process.lives and threading.current_thread() is threading.main_thread():
                while frame.f_back:
                    frame = frame.f_back
                _process.main_frame = frame
        exit_function(code)

    return noting_exit


def _noting_abrupt_exit(exit_now: Callable[[int], NoReturn]) -> Callable[[int], NoReturn]:
    """Wrap `os._exit`. Scripts that cannot get their threads to stop end with it, which would look like a kill."""

    def noting_exit(status: int) -> NoReturn:
        try:
            ending = ending_of(_exit_request(status, sys._getframe(1)))
            for life in list(_process.lives):
                life.end_at_once(ending, lambda: _look_back(None))
        finally:
            exit_now(status)

    return noting_exit


def _noting_exec(replace_process: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
    """Wrap `os.execv`, with which a script restarts itself. That too would look like a kill."""

    def noting_exec(*arguments: Any, **keywords: Any) -> NoReturn:
        try:
            for life in _process.lives:
                life.show_exec(is_under_way=True)
            replace_process(*arguments, **keywords)
        finally:
            # The call comes back only if it has failed.
            for life in _process.lives:
                life.show_exec(is_under_way=False)

    return noting_exec


def _exit_request(code: object, frame: FrameType | None) -> SystemExit:
    """Return the exception that an exit from this frame will be, once it has left the script."""
    request, trace = SystemExit(code), None
    while frame:
        trace, frame = TracebackType(trace, frame, frame.f_lasti, frame.f_lineno or 0), frame.f_back
    request.__context__ = sys.exc_info()[1] or _uncaught_error()
    return request.with_traceback(trace)


def _uncaught_error() -> BaseException | None:
    """The script may have replaced sys.excepthook, but the interpreter notes the exception before calling it."""
    noted = getattr(sys, "last_value", None)
    return None if id(noted) == _process.earlier_error or _is_interactive() else noted


def _watch_multiprocessing_child(util: ModuleType) -> None:
    """Such a child leaves through os._exit, which skips atexit, and its exception never reaches excepthook."""
    import traceback

    frame: FrameType | None = sys._getframe()
    while frame and not (frame.f_code.co_name == "_bootstrap" and "exitcode" in frame.f_code.co_varnames):
        frame = frame.f_back
    registry.on_undo(registry.EXITS, util.Finalize(None, _at_exit, (frame,), exitpriority=100).cancel)
    print_exc = traceback.print_exc

    # Newer Pythons run the finalizer only after they have printed and forgotten the exception.
    @functools.wraps(print_exc)
    def noting_print_exc(*arguments: Any, **options: Any) -> None:
        if sys._getframe(1) is frame:
            _note_possible_ending(sys.exc_info()[1])
        print_exc(*arguments, **options)

    registry.replace(registry.EXITS, traceback, "print_exc", noting_print_exc)


def _note_possible_ending(error: BaseException | None) -> None:
    for life in list(_process.lives):
        life.note_possible_ending(ending_of(error), is_exit=isinstance(error, SystemExit))


def _at_exit(child_frame: FrameType | None = None) -> None:
    """`child_frame` is the one in which multiprocessing runs this process, if it does."""
    error = sys.exc_info()[1]
    if not error and child_frame and (status := child_frame.f_locals.get("exitcode")):
        error = SystemExit(status)
    error = error or _uncaught_error()
    has_returned = not error if child_frame else _has_returned(_process.main_frame)
    _end_all(ending_of(error, is_uncaught=True), has_returned=has_returned)


def _has_returned(frame: FrameType | None) -> bool:
    """Whether a finished frame came to its end, and was not left through an exception such as SystemExit."""
    return frame is not None and opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


def _look_back(frame: FrameType | None) -> None:
    for action in _process.before_end if _process.lives else ():
        with suppress_ours(Exception):  # The script's own end comes first.
            action(frame)


def _end_all(ending: Ending, *, has_returned: bool = False) -> None:
    _look_back(None)
    for life in list(_process.lives):
        life.end_with_process(ending, has_returned=has_returned)


def _is_interactive() -> bool:
    return hasattr(sys, "ps1")


def _after_fork_in_child() -> None:
    while _process.lives:
        life = _process.lives.pop()
        if life.is_open:
            _process.parents_keys.add(life.requested_key)
        life.leave_to_parent()


os.register_at_fork(after_in_child=_after_fork_in_child)
