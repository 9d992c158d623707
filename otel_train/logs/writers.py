"""Finds the processes of this machine that write to logs, and sees them exit."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Collection, Mapping

from otel_train.model.processes import process_status

_SCAN_SECONDS = 2.0
# Scans are spaced so that they look at no more descriptors than this, on average.
_DESCRIPTORS_PER_SECOND = 1000

_Process = tuple[str, float]  # its id and its start, since ids are used again


class Writers:
    """A process is a writer once two scans in a row have found it with the log open for writing.

    So a command that appends one line is never taken for the job. Only an exit counts, and closing the log does not,
    since a job may open its log for each line.
    """

    def __init__(self, proc: str = "/proc") -> None:
        self._proc = proc
        self._sighted: dict[str, set[_Process]] = {}  # by source, at the last scan
        self._writers: dict[str, set[_Process]] = {}
        self._unscanned: set[str] = set()
        self._next_scan = 0.0

    def note_growth(self, source: str) -> None:
        self._unscanned.add(source)

    def exited(self, paths: Mapping[str, Collection[str]], now: float) -> set[str]:
        """Return the sources that a writer has left and no process holds. `paths` has the files of each source."""
        self._writers = {source: known for source, known in self._writers.items() if source in paths}
        self._unscanned &= paths.keys()
        alive = {one for one in set().union(*self._writers.values()) if self._identify(one[0]) == one}
        # One exit is enough, since a launcher that opened the log for its job closes it and lives on.
        left = {source for source, known in self._writers.items() if known - alive}
        is_due = left or (self._unscanned | self._sighted.keys()) - self._writers.keys()
        if not is_due or now < self._next_scan:
            return set()
        before, self._sighted, self._unscanned = self._sighted, self._scan(paths, now), set()
        for source, holders in self._sighted.items():
            if steady := holders & before.get(source, set()):
                self._writers[source] = steady | (self._writers.get(source, set()) & alive)
        # A child may have inherited the log.
        gone = left - self._sighted.keys()
        for source in gone:
            del self._writers[source]
        return gone

    def _scan(self, paths: Mapping[str, Collection[str]], now: float) -> dict[str, set[_Process]]:
        sources = {_file_id(path): source for source, files in paths.items() for path in files}
        names = {os.path.basename(path) for files in paths.values() for path in files}
        holders: dict[str, set[_Process]] = {}
        count = 0
        for pid in filter(str.isdecimal, _names_in(self._proc)):
            for number in _names_in(f"{self._proc}/{pid}/fd"):
                count += 1
                link = f"{self._proc}/{pid}/fd/{number}"
                with contextlib.suppress(OSError):
                    # The name comes first, because a look at another's file could hang on a dead file server.
                    if os.readlink(link).rpartition("/")[2] in names and os.lstat(link).st_mode & stat.S_IWUSR:
                        file, process = _file_id(link), self._identify(pid)
                        if file and file in sources and process:
                            holders.setdefault(sources[file], set()).add(process)
        self._next_scan = now + max(_SCAN_SECONDS, count / _DESCRIPTORS_PER_SECOND)
        return holders

    def _identify(self, pid: str) -> _Process | None:
        """Return the process that has this id, or None if it has exited."""
        status = process_status(pid, self._proc)
        return (pid, status.started) if status and status.is_alive else None


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _file_id(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino
