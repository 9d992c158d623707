"""The file in which a launched or injected process leaves its attempt's number, and then its exit status."""

from __future__ import annotations

import struct

from otel_train.model.warnings import suppress_ours
from otel_train.store.directory import EXIT_SUFFIX, StateDirectory
from otel_train.store.records import Attempt

# Both are C's `int`, since it is the C library that writes the status as the process exits.
_NUMBER, _BOTH = struct.Struct("i"), struct.Struct("ii")


def before_status(attempt: Attempt) -> bytes:
    return _NUMBER.pack(attempt.number)


def write_exit_status(directory: StateDirectory, attempt: Attempt, status: int) -> None:
    with open(directory.open_for_writing(attempt.key.stem + EXIT_SUFFIX), "wb") as file:
        file.write(_BOTH.pack(attempt.number, status))


def read_exit_status(directory: StateDirectory, attempt: Attempt) -> int | None:
    with (
        suppress_ours(OSError, struct.error),
        open(directory.open_for_reading(attempt.key.stem + EXIT_SUFFIX), "rb") as file,
    ):
        number, status = _BOTH.unpack(file.read(_BOTH.size))
        if number == attempt.number:
            return int(status) if status % 256 else 0
    return None
