"""The command line of a rank's process, and where it wants its record. They are kept beside its rank file."""

from __future__ import annotations

import os
import sys

from otel_train import settings
from otel_train.model.warnings import suppress_ours
from otel_train.store.directory import COMMAND_SUFFIX, StateDirectory

_MAX_BYTES = 1 << 16


def write_command(directory: StateDirectory, stem: str) -> None:
    """Only this user may read the file, since it is the reader that masks secrets. That spares the job the cost."""
    words = b"\0".join(map(os.fsencode, (settings.variable(settings.RECORDS_VARIABLE) or "", *sys.orig_argv)))
    with suppress_ours(OSError):
        descriptor = directory.open_for_writing(stem + COMMAND_SUFFIX, os.O_TRUNC, is_secret=True)
        try:
            os.write(descriptor, words)
        finally:
            os.close(descriptor)


def read_command(directory: StateDirectory, stem: str) -> list[str]:
    """Return the command's words, or none if they cannot be read. They may hold secrets."""
    return _read(directory, stem)[1:]


def wants_same_records(directory: StateDirectory, stem: str) -> bool:
    """Whether the rank's OTEL_TRAIN_RECORDS is known to be this process's own."""
    return _read(directory, stem)[:1] == [settings.variable(settings.RECORDS_VARIABLE) or ""]


def _read(directory: StateDirectory, stem: str) -> list[str]:
    with suppress_ours(OSError), open(directory.open_for_reading(stem + COMMAND_SUFFIX), "rb") as file:
        if words := file.read(_MAX_BYTES):
            return list(map(os.fsdecode, words.split(b"\0")))
    return []
