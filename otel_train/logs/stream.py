"""One log: reads what is new in it, and says when each record came."""

from __future__ import annotations

import logging
import os
from collections import Counter
from typing import Any

from otel_train.logs import readers
from otel_train.logs.cursor import Cursor, open_log
from otel_train.logs.formats.custom import CustomFormat
from otel_train.logs.jobs import Jobs
from otel_train.logs.origins import origin_of
from otel_train.logs.ranks.job import MAX_RANKS
from otel_train.logs.readers.lines import encoding_of
from otel_train.logs.readers.reader import Context, Reader
from otel_train.logs.record import LogError, Record
from otel_train.logs.rotations import Rotations
from otel_train.logs.text.prefixes import last_time_in
from otel_train.model.masking import mask_secrets

logger = logging.getLogger("otel_train")

READ, UNRECOGNISED, SKIPPED = STATUSES = ("read", "unrecognised", "skipped")

_CHUNKS_PER_TURN = 4
_TAIL_BYTES = 1 << 17
# What has come since a look this recent is dated now. File servers' clocks cannot be trusted as far.
_WATCHING_SECONDS = 10.0
# An open file is still readable after it is deleted, but there may be thousands of old logs.
_KEEP_OPEN_SECONDS = 3600.0


class Stream:
    def __init__(
        self,
        path: str,
        first: str,
        state: dict[str, Any],
        jobs: Jobs,
        custom: tuple[CustomFormat, ...],
        lines: Counter[str],
        rotations: Rotations,
    ) -> None:
        self.path = path
        self.state = state
        self.origin = origin_of(path)
        self.cursor = Cursor(path, state.setdefault("cursor", {}), first, rotations)
        self.problem: str | None = None
        self.is_behind = True
        self._jobs = jobs
        self._has_closing_line = any(one.finished for one in custom)
        self._context = Context(path, custom, self._emit, lines, self.warn)
        self._reader: Reader | None = None
        self._broken = self._is_missing = False
        self._warned: set[str] = set()
        self._seen: tuple[int, ...] = ()
        self._now = self._looked = 0.0
        self.found = self.present = 0.0  # when its path was first and last seen
        self.written = 0.0  # when the lines that were read last came

    @property
    def status(self) -> str:
        job = self._jobs.of(self.origin)
        return SKIPPED if self.problem else READ if job and job.ranks else UNRECOGNISED

    @property
    def in_backlog(self) -> bool:
        """Whether it is still reading what the file held when we found it."""
        return bool(self.state.get("backlog"))

    def poll(self, now: float, *, final: bool = False) -> bool:
        """Reads for one turn. Returns whether there was anything new. `final`: the file will not grow."""
        self._now = now
        try:
            signature = _signature(os.stat(self.path))
        except OSError:
            signature = ()
        if signature or not self.found:
            self.found, self.present = self.found or now, now
        if self._broken:
            return False
        if signature == self._seen and not self.is_behind and self._is_current(signature):
            self._looked = now
            if now - self.written > _KEEP_OPEN_SECONDS:
                self.cursor.close()
            return False
        self._seen, before, was_loading = signature, dict(self.state["cursor"]), self.in_backlog
        self._is_missing = False
        try:
            self.is_behind = self._read(final)
            self.problem = None
        except (LogError, OSError) as error:
            self.is_behind, self._is_missing = False, isinstance(error, FileNotFoundError)
            if not self._is_missing or final:
                self.problem = (error.strerror if isinstance(error, OSError) else None) or str(error)
                self.warn(f"Skipping {self.path}: {self.problem}.")
        except Exception as error:  # a fault of ours, which must not cost the other logs
            self.is_behind, self.problem = False, f"an internal error, {error!r}"
            self.warn(f"Skipping {self.path}: {self.problem}.")
            self._broken = True
        if not self.is_behind:
            self._finish_backlog()
            if signature and not self.written:  # Nothing has been read since the exporter started.
                self.written = min(signature[2] / 1e9, now)
            if now - self.written > _KEEP_OPEN_SECONDS and signature and self._is_current(signature):
                self.cursor.close()
        self._looked = now
        return was_loading or before != self.state["cursor"] or self.state.get("kind") == readers.PROGRESS

    def as_json(self) -> dict[str, Any]:
        """Return the state to save. The only text of the log in it is that of unfinished lines, which is masked."""
        reader = self.state.get("reader", {})
        if not reader.get("parts"):
            return self.state
        parts = {name: mask_secrets(text) for name, text in reader["parts"].items()}
        return {**self.state, "reader": {**reader, "parts": parts}}

    def unrecognised(self) -> str:
        if self._seen[1:2] == (0,):
            return f"{self.path} is empty."
        return f"Nothing in {self.path} is recognised as training. Describe its lines with --formats."

    def warn(self, message: str) -> None:
        if message not in self._warned and len(self._warned) < 20:
            self._warned.add(message)
            logger.warning("%s", message)

    def _is_current(self, signature: tuple[int, ...]) -> bool:
        """Whether an unchanged file means no news. While the cursor is in a rotated file, that one may still grow."""
        if not signature:
            return self._is_missing
        whole = self.state.get("kind") == readers.PROGRESS
        return whole or bool(self.problem) or self.state["cursor"].get("inode") == signature[0]

    def _read(self, final: bool) -> bool:
        """Returns whether more is waiting."""
        if self.state.get("kind") == readers.PROGRESS:
            return self._read_whole(final)
        if self.cursor.find():
            self._start_over()
        for _ in range(_CHUNKS_PER_TURN):
            if not self._choose_reader(final):
                if (successor := self.cursor.successor()) is None:
                    return False
                self.cursor.move_to(successor)
                continue
            if self.state["kind"] == readers.PROGRESS:
                self.cursor.close()
                return self._read_whole(final)
            if self._feed(last=False):
                continue
            successor = self.cursor.successor()
            if successor is None and not final:
                return self._feed(last=False)
            # The writer may have added to the old file just before it moved on.
            while self._feed(last=False) or self._feed(last=True):
                pass
            if successor is None:
                return False
            self.cursor.move_to(successor)
            self._start_over()
        return True

    def _choose_reader(self, final: bool) -> bool:
        if "kind" not in self.state:
            head = self.cursor.read(readers.HEAD_BYTES)
            if not (kind := readers.kind_of(self.path, head) or (final and head and readers.TEXT)):
                return False
            self.state["kind"] = kind
        self._reader = self._reader or self._make_reader()
        return True

    def _make_reader(self) -> Reader:
        return readers.make_reader(self.state["kind"], self.state.setdefault("reader", {}), self._context)

    def _start_over(self) -> None:
        self.state.pop("clock", None)
        if "kind" in self.state:
            self._reader = self._reader or self._make_reader()
            self._reader.start_over()

    def _feed(self, *, last: bool) -> bool:
        assert self._reader
        data = self.cursor.read(self._reader.chunk_size)
        if not data:
            return False
        self._note_time(self.cursor.status())
        if self.in_backlog and "clock" not in self.state:
            self.state["clock"] = self._clock_difference()
        length = self._reader.feed(data, last=last)
        self.cursor.advance(data[:length])
        return length > 0

    def _read_whole(self, final: bool) -> bool:
        self._reader = self._reader or self._make_reader()
        with open(open_log(self.path), "rb") as file:
            status = os.fstat(file.fileno())
            if list(_signature(status)) != self.state.get("version"):
                self._note_time(status)
                self.state["dated"] = True
                if self._reader.feed(file.read(self._reader.chunk_size), last=final):
                    self.state["version"] = list(_signature(status))
        return False

    def _note_time(self, status: os.stat_result) -> None:
        watching = self._now - self._looked < _WATCHING_SECONDS and not self.in_backlog
        self.written = self._now if watching else min(max(status.st_mtime, 1.0), self._now)

    def _clock_difference(self) -> float | None:
        """Return what to add to the log's times. Its zone is unknown, but its last line came at the file's time."""
        if self.state["kind"] == readers.EVENTS:
            return 0.0
        start = max(self.cursor.status().st_size - _TAIL_BYTES, 0) // 4 * 4
        tail = self.cursor.read(_TAIL_BYTES + 4, start).decode(encoding_of(self.cursor.read(64, 0)), "replace")
        last = last_time_in(tail)
        return None if last is None else self.written - last

    def _emit(self, record: Record) -> None:
        state = self.state
        if not state.get("backlog"):
            record.time = self.written
        elif record.time is not None and state.get("clock") is not None and 0 < record.time + state["clock"] < 2**33:
            record.time = min(record.time + state["clock"], self.written)
        else:
            record.time = self.written if state.get("dated") else None
        job = self._jobs.add(record, self.origin, self._now)
        job.has_closing_line |= self._has_closing_line or state.get("kind") == readers.PROGRESS
        if len(job.ranks) >= MAX_RANKS and (record.rank or self.origin.rank or 0) not in job.ranks:
            self.warn(f"The run {job.name} has over {MAX_RANKS} ranks. Further ones show only with a failure or a NaN.")

    def _finish_backlog(self) -> None:
        if self.state.pop("backlog", False) and (job := self._jobs.of(self.origin)):
            for rank in job.ranks.values():
                rank.date_latest(self.written or self._now)


def _signature(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_mode
