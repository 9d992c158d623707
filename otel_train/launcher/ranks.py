"""The ranks that a launch has started."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable, Iterator

from otel_train import catalog
from otel_train.store.directory import StateDirectory
from otel_train.store.evidence import write_evidence
from otel_train.store.exit_file import write_exit_status
from otel_train.store.layout import DamagedFileError
from otel_train.store.reader import NewerFormatError, read_rank
from otel_train.store.scanner import request_stacks
from otel_train.store.snapshot import Snapshot


def has_left_the_end_open(rank: Snapshot) -> bool:
    """Whether the rank ended well, or handed its process to another program, so that a bad status is not explained."""
    return rank.state == catalog.COMPLETE or (rank.state == catalog.TERMINATED and rank.evidence.was_replaced)


class LaunchedRanks:
    """Each rank leaves a link in our folder, which is named for its process and leads to its files."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._paths: dict[str, str] = {}
        self._from_output: list[str] = []

    def look(self) -> bool:
        """Look for new ranks. Returns whether there are any at all."""
        with contextlib.suppress(OSError):
            for name in set(os.listdir(self._folder)) - self._paths.keys():
                self._paths[name] = os.readlink(os.path.join(self._folder, name))
        return bool(self._paths)

    @property
    def are_known(self) -> bool:
        return bool(self._paths)

    def recording(self) -> list[tuple[StateDirectory, Snapshot]]:
        """Read the ranks that record by themselves, each with its directory."""
        return list(self._read(self._paths.values())) if self.look() else []

    def add(self, path: str) -> None:
        self._paths[path] = path

    def stand_in(self, paths: Iterable[str]) -> None:
        """Name the ranks that are read from the job's output, in place of those named before."""
        self._from_output = list(paths)

    def snapshots(self) -> list[Snapshot]:
        """Read the ranks. Any thread may call this."""
        paths = [*self._paths.copy().values(), *self._from_output]
        return sorted((rank for _, rank in self._read(paths)), key=lambda rank: rank.attempt.key)

    def request_stacks(self) -> None:
        """Ask frozen ranks for a stack, which a sidecar in another PID namespace cannot do."""
        for directory, rank in self._read(self._paths.values()):
            request_stacks(directory, [rank], time.time())

    def note_exit(self, process: int, status: int) -> None:
        """Leave the status of the command's own process for its last rank, as a signal or `_exit` leaves none."""
        ranks = list(self._read(path for name, path in self._paths.items() if name.startswith(f"{process}.")))
        if ranks and all(has_left_the_end_open(rank) for _, rank in ranks):
            directory, last = max(ranks, key=lambda pair: pair[1].heartbeat)
            with contextlib.suppress(OSError):
                write_exit_status(directory, last.attempt, status)

    def note_job_failure(self) -> None:
        """Note in each terminated rank's evidence that the job failed, since a rank cannot tell that from a cancel."""
        for directory, rank in self._read(self._paths.values()):
            if rank.state == catalog.TERMINATED:
                with contextlib.suppress(OSError):
                    write_evidence(directory, rank.attempt.key.stem, rank.evidence._replace(has_job_failed=True))

    def _read(self, paths: Iterable[str]) -> Iterator[tuple[StateDirectory, Snapshot]]:
        for folder, stem in map(os.path.split, set(paths)):
            with contextlib.suppress(OSError, DamagedFileError, NewerFormatError):
                yield StateDirectory(folder), read_rank(StateDirectory(folder), stem, time.time())
