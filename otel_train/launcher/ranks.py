"""The ranks that a launch has given rise to."""

from __future__ import annotations

import contextlib
import os
import struct
import time
from collections.abc import Iterator

from otel_train.store.directory import EXIT_SUFFIX, StateDirectory
from otel_train.store.layout import DamagedFileError
from otel_train.store.reader import NewerFormatError, Snapshot, read_rank
from otel_train.store.scanner import request_stacks


class LaunchedRanks:
    """Each leaves a link in our folder, named for its process and leading to its files."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._paths: dict[str, str] = {}

    def look(self) -> bool:
        """Whether there are any."""
        with contextlib.suppress(OSError):
            for name in set(os.listdir(self._folder)) - self._paths.keys():
                self._paths[name] = os.readlink(os.path.join(self._folder, name))
        return bool(self._paths)

    def add(self, path: str) -> None:
        self._paths[path] = path

    def snapshots(self) -> list[Snapshot]:
        return sorted((rank for _, rank in self._read()), key=lambda rank: rank.attempt.key)

    def request_stacks(self) -> None:
        """A sidecar cannot, from another PID namespace."""
        for directory, rank in self._read():
            request_stacks(directory, [rank], time.time())

    def note_exit(self, pid: int, status: int) -> None:
        """Of our own child we know the status even if it crashed on its way out."""
        own = [
            path
            for name, path in self._paths.items()
            if name.startswith(f"{pid}.") and os.path.exists(path + EXIT_SUFFIX)
        ]
        if own and status:
            with (
                contextlib.suppress(OSError),
                open(max(own, key=lambda path: os.path.getmtime(path + EXIT_SUFFIX)) + EXIT_SUFFIX, "ab") as file,
            ):
                file.write(struct.pack("i", status))

    def _read(self) -> Iterator[tuple[StateDirectory, Snapshot]]:
        for folder, stem in map(os.path.split, set(self._paths.values())):
            with contextlib.suppress(OSError, DamagedFileError, NewerFormatError):
                yield StateDirectory(folder), read_rank(StateDirectory(folder), stem, time.time())
