"""A set of logs and the jobs that they show."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from otel_train import catalog
from otel_train.logs.cursor import inode_at
from otel_train.logs.formats.custom import CustomFormat
from otel_train.logs.jobs import Jobs
from otel_train.logs.readers.reader import OUTCOMES
from otel_train.logs.rotations import ROTATED, Rotations, oldest_first
from otel_train.logs.stream import STATUSES, Stream
from otel_train.store.scanner import OwnSample


@dataclass(frozen=True, kw_only=True)
class LogOptions:
    name: str | None = None
    run_id: str | None = None
    gpu_memory_limit: float | None = None
    formats: tuple[CustomFormat, ...] = ()


class Logbook:
    def __init__(self, options: LogOptions, saved: dict[str, Any]) -> None:
        self._options = options
        self.jobs = Jobs(options.name, options.run_id, saved)
        self.lines: Counter[str] = Counter(saved.get("lines", {}))
        self.rotations = Rotations()
        self.streams: dict[str, Stream] = {}
        for path, state in saved.get("streams", {}).items():
            self._add(path, path, state)

    def discover(self, found: set[str], *, is_new: bool) -> None:
        """Begin on those of these real paths that are not known yet. `is_new`: they did not exist at the last look."""
        unknown = {path: inode_at(path) for path in sorted(found - self.streams.keys())}
        renamed = self._renamed(unknown)
        rotated: dict[str, list[str]] = {}
        for path in unknown:
            match = ROTATED.fullmatch(path)
            if match and (match[1] in found or match[1] in self.streams):
                if not match[3]:
                    rotated.setdefault(match[1], []).append(path)
            elif path not in renamed:
                rotated.setdefault(path, [])
        for path in sorted(rotated.keys() - self.streams.keys()):
            self._add(path, [*oldest_first(rotated[path]), path][0], {"backlog": True, "dated": is_new})

    def forget(self, paths: Iterable[str]) -> None:
        for path in paths:
            self.streams.pop(path).cursor.close()
        self.jobs.keep_only({stream.origin.group for stream in self.streams.values()})

    def own_samples(self) -> tuple[OwnSample, ...]:
        statuses = Counter(stream.status for stream in self.streams.values())
        return (
            *((catalog.LOG_FILES, {"status": status}, float(statuses[status])) for status in STATUSES),
            *((catalog.LOG_LINES, {"outcome": outcome}, float(self.lines[outcome])) for outcome in OUTCOMES),
        )

    def as_json(self, paths: Iterable[str]) -> dict[str, Any]:
        """Return the state of these logs and of their jobs."""
        streams = [self.streams[path] for path in paths]
        jobs = self.jobs.as_json(stream.origin for stream in streams)
        return {**jobs, "lines": self.lines, "streams": {stream.path: stream.as_json() for stream in streams}}

    def close(self) -> None:
        for stream in self.streams.values():
            stream.cursor.close()

    def _add(self, path: str, first: str, state: dict[str, Any]) -> None:
        self.streams[path] = Stream(path, first, state, self.jobs, self._options.formats, self.lines, self.rotations)

    def _renamed(self, inodes: dict[str, int | None]) -> set[str]:
        """Return the paths that are files of a known log under new names."""
        paths: dict[int | None, list[str]] = {}
        for path, inode in inodes.items():
            paths.setdefault(inode, []).append(path)
        renamed: set[str] = set()
        for stream in self.streams.values():
            cursor = stream.cursor
            cursor.forget_files(paths)
            for inode in cursor.inodes if paths else ():
                renamed.update(path for path in paths.get(inode, ()) if cursor.has_read(path, inode))
        return renamed
