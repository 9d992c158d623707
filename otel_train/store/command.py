"""The command line of a rank's process, kept beside its rank file for the run's record."""

from __future__ import annotations

import os
import sys

from otel_train.model.warnings import suppress_ours
from otel_train.store.directory import COMMAND_SUFFIX, StateDirectory

_MAX_BYTES = 1 << 16


def write_command(directory: StateDirectory, stem: str) -> None:
    """Only this user may read the file, since it is the reader that masks secrets. That spares the job the cost."""
    words = b"\0".join(map(os.fsencode, sys.orig_argv))
    with suppress_ours(OSError):
        descriptor = directory.open_for_writing(stem + COMMAND_SUFFIX, os.O_TRUNC, is_secret=True)
        try:
            os.write(descriptor, words)
        finally:
            os.close(descriptor)


def read_command(directory: StateDirectory, stem: str) -> list[str]:
    """Return the command's words, or none if they cannot be read. They may hold secrets."""
    with suppress_ours(OSError), open(directory.open_for_reading(stem + COMMAND_SUFFIX), "rb") as file:
        if words := file.read(_MAX_BYTES):
            return list(map(os.fsdecode, words.split(b"\0")))
    return []
