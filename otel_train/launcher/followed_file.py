"""Reads what the job adds to a file that is its standard output or error."""

from __future__ import annotations

import fcntl
import os
from collections import deque

from otel_train.launcher.relay import CHUNK, READ_WHOLE, SKIMMED_BLOCK, skim

_HEAD_BYTES = 256


class FollowedFile:
    """A file that the job writes to. We share its descriptors, whose offsets tell us how far it has written."""

    def __init__(self, descriptors: list[int]) -> None:
        # The job's own descriptors are seldom open for reading, and the file may have lost its name.
        self._file = os.open(f"/proc/self/fd/{descriptors[0]}", os.O_RDONLY)
        self._offsets = {one: os.lseek(one, 0, os.SEEK_CUR) for one in descriptors}
        self._appends = any(fcntl.fcntl(one, fcntl.F_GETFL) & os.O_APPEND for one in descriptors)
        self._head = os.pread(self._file, _HEAD_BYTES, 0)
        self._size = os.fstat(self._file).st_size
        self._known = self._size if self._appends else min(self._offsets.values())
        self._unread: deque[range] = deque()
        self._job_runs = True
        self.has_ended = False

    @property
    def is_behind(self) -> bool:
        return bool(self._unread)

    def read(self) -> bytes:
        """Return the next piece of the job's output, which is empty if there is none for now."""
        if self._job_runs:
            self._look()
        if not self._unread:
            self.has_ended = not self._job_runs
            return b""
        part = self._unread[0]
        is_flooded = sum(map(len, self._unread)) > READ_WHOLE + SKIMMED_BLOCK
        data = os.pread(self._file, min(len(part), SKIMMED_BLOCK if is_flooded else CHUNK), part.start)
        self._unread.popleft()
        if data and (rest := part[len(data) :]):
            self._unread.appendleft(rest)
        return skim(data) if len(data) == SKIMMED_BLOCK else data

    def skip(self, ours: range) -> None:
        """Leave out what the launcher has just written to the file."""
        if self._job_runs:
            self._look()
            halves = (
                half
                for part in self._unread
                for half in (
                    range(part.start, min(part.stop, ours.start)),
                    range(max(part.start, ours.stop), part.stop),
                )
            )
            self._unread = deque(filter(None, halves))

    def finish(self) -> None:
        """Take in nothing after this moment, since a process that the job left behind may write for ever."""
        self._look()
        self._job_runs = False

    def skip_all_but(self, newest: int) -> bool:
        """Leave only so many bytes to be read. Returns whether there were more."""
        if self._job_runs:
            self._look()
        excess = too_much = sum(map(len, self._unread)) - newest
        while excess > 0:
            part = self._unread.popleft()
            if rest := part[excess:]:
                self._unread.appendleft(rest)
            excess -= len(part)
        return too_much > 0

    def _look(self) -> None:
        head, size = os.pread(self._file, _HEAD_BYTES, 0), os.fstat(self._file).st_size
        offsets = {one: os.lseek(one, 0, os.SEEK_CUR) for one in self._offsets}
        # The size alone would not show a truncation after which the file has grown again.
        if not head.startswith(self._head):
            self._unread.clear()
            self._known = 0
        ends = [at for one, at in offsets.items() if at != self._offsets[one] or self._known < at == size]
        if size > self._size and not self._appends:
            # Nobody else can share such a file, so this is the job's too, as by way of /dev/stdout.
            ends.append(size)
        if ends:
            self._add(max(ends))
        elif self._appends:
            self._known = size  # Whatever has come is another program's.
        self._head, self._size, self._offsets = head, size, offsets

    def _add(self, end: int) -> None:
        start = self._unread.pop().start if self._unread and self._unread[-1].stop == self._known < end else self._known
        if start < end:
            self._unread.append(range(start, end))
        self._known = end
