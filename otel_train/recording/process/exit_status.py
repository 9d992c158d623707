"""What a launched or injected rank does: it makes itself known, and leaves its process's exit status behind."""

from __future__ import annotations

import atexit
import os
import struct
from typing import Any

from otel_train import settings
from otel_train.model.warnings import suppress_ours
from otel_train.recording.process import registry, signals
from otel_train.store.directory import EXIT_SUFFIX, StateDirectory
from otel_train.store.exit_file import before_status
from otel_train.store.open_file import NO_DESCRIPTOR, OpenFile
from otel_train.store.records import Attempt

# In glibc's public `struct _IO_FILE`, the descriptor comes after the flags and 13 pointers.
_DESCRIPTOR_OFFSET = struct.calcsize("i13P")


class _Status:
    def __init__(self) -> None:
        self.file: OpenFile | None = None
        # The descriptor inside the C stream that gets the status. An exit handler cannot be taken back, and libc
        # has no call that changes a stream's descriptor without closing the old number, so we set this field.
        self.stream_descriptor: Any = None


_status = _Status()


def announce(directory: StateDirectory, attempt: Attempt) -> None:
    if folder := settings.variable(settings.LAUNCH_VARIABLE):
        with suppress_ours(OSError):
            os.symlink(directory.file(attempt.key.stem), os.path.join(folder, f"{os.getpid()}.{attempt.key.stem}"))
    if settings.is_instrumented() and registry.is_enabled(registry.EXIT_STATUS) and hasattr(signals.libc(), "on_exit"):
        with suppress_ours(OSError):
            _leave_status(directory, attempt)


def renew_descriptor() -> None:
    """Give the stream a new descriptor if the script has closed the one that it has."""
    with signals.exclusive():
        if _status.stream_descriptor is not None:
            _status.stream_descriptor.value = _status.file.descriptor_for_c() if _status.file else NO_DESCRIPTOR


def _leave_status(directory: StateDirectory, attempt: Attempt) -> None:
    if not registry.is_applied(registry.EXIT_STATUS):
        # No heartbeat checks the descriptor once the runs have closed.
        atexit.register(renew_descriptor)
        registry.on_undo(registry.EXIT_STATUS, lambda: atexit.unregister(renew_descriptor))
        registry.on_undo(registry.EXIT_STATUS, _stop)
    with signals.exclusive():
        _stop()
        _status.file = file = OpenFile(directory, attempt.key.stem + EXIT_SUFFIX, os.O_TRUNC | os.O_APPEND)
        os.write(file.descriptor(), before_status(attempt))
        if _status.stream_descriptor is None:
            _status.stream_descriptor = _write_status_at_exit(file.descriptor())
        renew_descriptor()


def _write_status_at_exit(descriptor: int) -> Any:
    """Have glibc write the status to a new stream, and return that stream's field for its descriptor.

    Python never learns the status of `raise SystemExit(1)`, but glibc passes it to `on_exit` handlers.
    """
    import ctypes

    libc = signals.libc()
    libc.fdopen.restype = ctypes.c_void_p
    stream = libc.fdopen(descriptor, b"a")
    field = ctypes.c_int.from_address(stream + _DESCRIPTOR_OFFSET) if stream else None
    if field is None or field.value != descriptor:
        return None
    # putw(int, FILE *) has just the signature of such a handler, and needs no interpreter.
    libc.on_exit(libc.putw, ctypes.c_void_p(stream))
    return field


def _stop() -> None:
    with signals.exclusive():
        file, _status.file = _status.file, None
        renew_descriptor()
        if file:
            file.close()


os.register_at_fork(after_in_child=_stop)
