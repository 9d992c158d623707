"""A place in a log, which is found again after rotation, truncation or a restart.

The place is an offset and a mark of the bytes just before it. The mark tells a file that has grown from one that was
rewritten, and recognises its copy, where an inode number alone would do neither. It is a digest, because it is saved
and a log's last bytes may hold a password.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Container
from typing import Any

from otel_train.digests import digest
from otel_train.logs.rotations import Rotations, modified

_MARK_BYTES = 96
# This many past files are remembered although they match no pattern, since they may yet be moved to where they do.
_UNSEEN_FILES = 16


def open_log(path: str) -> int:
    # O_NONBLOCK, or opening a FIFO would wait for ever.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "Not a regular file")
    return descriptor


class Cursor:
    def __init__(self, path: str, state: dict[str, Any], first: str, rotations: Rotations) -> None:
        """`first` is where to begin if `state` is new: the path, or its oldest rotated file."""
        self._path = path
        self._state = state
        self._first = first
        self._rotations = rotations
        self._descriptor: int | None = None
        self._new_names: list[str] = []  # where the search has last met the file that holds our place
        self._marked = b""  # the bytes that the mark stands for
        if "mark" in state:
            state["mark"] = _upgraded(state["mark"])
        for place in state.get("past", []):
            place[2] = _upgraded(place[2])

    @property
    def offset(self) -> int:
        return int(self._state.get("offset", 0))

    @property
    def is_open(self) -> bool:
        return self._descriptor is not None

    @property
    def inodes(self) -> list[int]:
        """The inode numbers of the files that it has read from."""
        return [inode for inode, offset, _ in (*self._state.get("past", []), self._place()) if offset]

    def find(self) -> bool:
        """Opens the file that holds our place. True if that is lost, and reading begins again."""
        if copy := self._missed_copy():
            self.close()
            self._begin(open_log(copy))
        if self._descriptor is None and "inode" in self._state and inode_at(self._path) == self._state["inode"]:
            self._descriptor = open_log(self._path)
        if self._descriptor is not None and self._holds_place(self._descriptor):
            return False
        self.close()
        if "inode" not in self._state:
            self._begin(open_log(self._first))
            return False
        candidates = [*self._new_names, *self._rotated(), self._path][::-1]
        for path in sorted(candidates, key=lambda path: inode_at(path) != self._state["inode"]):
            with contextlib.suppress(OSError):
                descriptor = open_log(path)
                if self._holds_place(descriptor) and (
                    self.offset or os.fstat(descriptor).st_ino == self._state["inode"]
                ):
                    self._descriptor, self._state["inode"] = descriptor, os.fstat(descriptor).st_ino
                    return False
                os.close(descriptor)
        self._begin(open_log(self._path))
        return True

    def status(self) -> os.stat_result:
        assert self._descriptor is not None
        return os.fstat(self._descriptor)

    def read(self, size: int, at: int | None = None) -> bytes:
        assert self._descriptor is not None
        return os.pread(self._descriptor, size, self.offset if at is None else at)

    def advance(self, read: bytes) -> None:
        self._marked = (self._marked + read[-_MARK_BYTES:])[-_MARK_BYTES:]
        self._state.update(offset=self.offset + len(read), mark=_mark_of(self._marked))

    def successor(self) -> int | None:
        """The file in which the log goes on, if ours is no longer the one that is written to."""
        ours = self.status()
        if inode_at(self._path) == ours.st_ino:
            return None
        rotated = self._rotated()
        inodes = list(map(inode_at, rotated))
        if ours.st_ino in inodes:
            later = rotated[inodes.index(ours.st_ino) + 1 :]
        else:
            later = [path for path in rotated if modified(path) > ours.st_mtime_ns]
        # Files with equal times may be out of order.
        later = [path for path in later if not self.has_read(path, inode_at(path))]
        with contextlib.suppress(FileNotFoundError):
            descriptor = open_log(later[0] if later else self._path)
            theirs = os.fstat(descriptor)
            if not ours.st_nlink and self.offset and self._holds_place(descriptor):  # replaced by a longer copy
                self.close()
                self._descriptor, self._state["inode"] = descriptor, theirs.st_ino
            # Until the writer has reopened its log, it goes on in the old file.
            elif later or theirs.st_size:
                return descriptor
            else:
                os.close(descriptor)
        return None

    def move_to(self, descriptor: int) -> None:
        self._state["past"] = [*self._state.get("past", []), self._place()]
        self.close()
        self._begin(descriptor)

    def forget_files(self, present: Container[int | None]) -> None:
        """Forget the past files that are gone. One that is present would come back as a run of its own."""
        past = self._state.get("past", [])
        if len(past) > _UNSEEN_FILES:
            past[:-_UNSEEN_FILES] = [place for place in past[:-_UNSEEN_FILES] if place[0] in present]

    def has_read(self, path: str, inode: int | None) -> bool:
        """Whether this is one of our files under a new name. If it holds our place, `find` will look there."""
        for known, offset, mark in (*self._state.get("past", []), self._place()):
            if known == inode and offset:
                with contextlib.suppress(OSError), open(path, "rb") as file:
                    if _marked_bytes(file.fileno(), offset, mark) is not None:
                        if inode == self._state.get("inode"):
                            self._new_names = [path]
                        return True
        return False

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _missed_copy(self) -> str | None:
        """Find a copy that was made before we read anything, when there is no mark to show the truncation."""
        if self._state.get("mark") != "" or inode_at(self._path) != self._state["inode"]:
            return None
        rotated = self._rotations.of(self._path)
        return next((path for path in rotated if modified(path) > self._state["last_rotation"]), None)

    def _place(self) -> list[Any]:
        return [self._state.get(name) for name in ("inode", "offset", "mark")]

    def _begin(self, descriptor: int) -> None:
        self._descriptor, self._marked = descriptor, b""
        # A writer that keeps its offset through a truncation leaves a hole.
        try:
            start = os.lseek(descriptor, 0, os.SEEK_DATA)
        except OSError:
            start = 0
        self._state.update(inode=os.fstat(descriptor).st_ino, offset=start, mark="")
        self._state["last_rotation"] = max(map(modified, self._rotations.of(self._path)), default=0)

    def _holds_place(self, descriptor: int) -> bool:
        """Whether the file fits the mark. If it does, this also recovers the marked bytes, as a restart needs."""
        marked = _marked_bytes(descriptor, self.offset, self._state["mark"])
        if marked is not None:
            self._marked = marked
        return marked is not None

    def _rotated(self) -> list[str]:
        """List the log's rotated files anew, since it may have been rotated a moment ago."""
        self._rotations.forget()
        return self._rotations.of(self._path)


def _mark_of(data: bytes) -> str:
    return f"{len(data)}:{digest(data, 8)}" if data else ""


def _upgraded(mark: str) -> str:
    """Convert a mark of release 1, which is the bytes themselves in hexadecimal."""
    return mark if ":" in mark else _mark_of(bytes.fromhex(mark))


def _marked_bytes(descriptor: int, offset: int, mark: str) -> bytes | None:
    """Return the bytes before the offset, or None if they do not fit the mark."""
    size = int(mark.partition(":")[0] or 0)
    data = os.pread(descriptor, size, offset - size)
    return data if _mark_of(data) == mark else None


def inode_at(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None
