"""Starts our threads, and looks at the script's. Keep no frame or exception, since they hold its tensors."""

from __future__ import annotations

import gc
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from otel_train.model.places import Frame, stack_from
from otel_train.model.warnings import suppress_ours
from otel_train.store import stacks

# A fault goes to the thread that caused it, and the stack signal is aimed at a thread of ours.
_LEFT_AS_THEY_ARE = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSYS, stacks.SIGNAL)
_BLOCKED = [int(number) for number in signal.valid_signals() if number not in _LEFT_AS_THEY_ARE]
# `signal.pthread_sigmask` is Python code, in which a handler's exception could keep the mask from being restored.
_set_mask = sys.modules["_signal"].pthread_sigmask


def start(name: str, work: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=work, name=f"otel-train-{name}", daemon=True)
    with_signals_blocked(thread.start)
    return thread


def join(thread: threading.Thread | None, patience: float) -> None:
    # A finalizer or a log handler of the script's can close a run on one of our threads.
    if thread and thread.is_alive() and thread is not threading.current_thread():
        thread.join(patience)


def with_signals_blocked(start_thread: Callable[[], object]) -> None:
    """Start a thread that takes no signals. Otherwise it would get those that the script has blocked, and act on them.

    A process that such a thread starts inherits its mask, and must clear it.
    """
    mask = _set_mask(signal.SIG_BLOCK, ())
    try:
        _set_mask(signal.SIG_BLOCK, _BLOCKED)
        start_thread()
    finally:
        _set_mask(signal.SIG_SETMASK, mask)


def frame_of(thread: int) -> FrameType | None:
    frame: FrameType | None = _without_collection(sys._current_frames).get(thread)
    return frame


def stack_of(thread: int) -> tuple[Frame, ...]:
    return stack_from(frame_of(thread))


def exception_of(thread: int) -> BaseException | None:
    """Return the exception that the thread handles, in an `except` or `finally` block or an `__exit__`."""
    found = _without_collection(sys._current_exceptions).get(thread)
    error: BaseException | None = found[1] if isinstance(found, tuple) else found  # It is a tuple before Python 3.12.
    return error


def native_id(thread: int) -> int | None:
    return next((one.native_id for one in threading.enumerate() if one.ident == thread), None)


def cpu_seconds(thread: int) -> float:
    """Return the thread's CPU time, or 0 if that is unknown."""
    task = native_id(thread)
    with suppress_ours(OSError):
        # This is Linux's id for a thread's clock. `time.pthread_getcpuclockid` can crash if the thread has just ended.
        return time.clock_gettime(~task << 3 | 6) if task else 0.0
    return 0.0


def has_script_ended() -> bool:
    """Whether the interpreter has begun to wait for the remaining threads, or to run the exit handlers."""
    return getattr(threading, "_SHUTTING_DOWN", False)


def _without_collection(look: Callable[[], dict[int, Any]]) -> dict[int, Any]:
    """Before Python 3.12, a garbage collection can start inside these calls, and deadlock on a lock that they hold."""
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return look()
    gc.disable()
    try:
        return look()
    finally:
        gc.enable()
