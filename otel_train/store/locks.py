"""Byte-range locks, which tell other processes and containers that their holder is alive.

POSIX locks are not inherited by forked workers, which is why we use them. But a process loses them when it
closes any descriptor of the file, so all access goes through here, where a held file is never reopened.
"""

from __future__ import annotations

import errno
import fcntl
import os
import threading

from otel_train.store.directory import StateDirectory

_held: dict[tuple[int, int], Lock] = {}
_guard = threading.RLock()


class Lock:
    """One or more locked bytes of a file."""

    def __init__(self, directory: StateDirectory, name: str, descriptor: int) -> None:
        self._directory = directory
        self._name = name
        self._descriptor = descriptor
        self._inode = _inode(os.fstat(descriptor))
        self.bytes: set[int] = set()

    def add(self, byte: int) -> None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        self.bytes.add(byte)

    def renew(self) -> None:
        """Lock again, in case other code in this process has read the file, as a backup of its folder would."""
        with _guard:
            if _held.get(self._inode) is self:
                for byte in list(self.bytes):
                    self.add(byte)

    def in_place(self) -> bool:
        return self._directory.holds(self._name, self._descriptor)

    def release(self) -> None:
        with _guard:
            if _held.get(self._inode) is self:
                del _held[self._inode]
                os.close(self._descriptor)


def acquire(directory: StateDirectory, name: str, byte: int) -> Lock | None:
    """Lock one byte of a file, or return None if that is taken."""
    with _guard:
        if _held_here(directory, name):
            return None
        lock = Lock(directory, name, directory.open_for_writing(name))
        _held[lock._inode] = lock
        try:
            lock.add(byte)
        except OSError as error:
            lock.release()
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return None
            raise
        # Retention may have removed the file between our opening and locking it.
        if not lock.in_place():
            lock.release()
            return None
        return lock


def is_locked(directory: StateDirectory, name: str, byte: int | None = None) -> bool:
    """Whether anyone holds that byte, or any byte. Needs only read access, and takes no lock itself."""
    with _guard:
        if lock := _held_here(directory, name):
            return byte is None or byte in lock.bytes
        try:
            descriptor = directory.open_for_reading(name)
        except FileNotFoundError:
            return False
        try:
            os.lseek(descriptor, byte or 0, os.SEEK_SET)
            os.lockf(descriptor, os.F_TEST, 0 if byte is None else 1)
        except (PermissionError, BlockingIOError):
            return True
        finally:
            os.close(descriptor)
        return False


def _held_here(directory: StateDirectory, name: str) -> Lock | None:
    try:
        return _held.get(_inode(os.lstat(directory.file(name))))
    except FileNotFoundError:
        return None


def _inode(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _forget_parents_locks() -> None:
    global _guard
    _guard = threading.RLock()
    for lock in list(_held.values()):
        lock.release()


os.register_at_fork(after_in_child=_forget_parents_locks)
