"""The right to write one rank's file.

Byte 0 of the rank's lock file is that right. Byte 1 + N says that attempt N is alive: with a single byte, a
restarting rank would make its killed predecessor's file look alive until it had replaced it.
"""

from __future__ import annotations

import time

from otel_train.model.warnings import suppress_ours
from otel_train.store import locks
from otel_train.store.directory import (
    COMMAND_SUFFIX,
    DRAFT_SUFFIX,
    EVIDENCE_SUFFIX,
    EXIT_SUFFIX,
    LOCK_SUFFIX,
    PRINTED_SUFFIX,
    RANK_SUFFIX,
    SIGTERM_SUFFIX,
    STACK_SUFFIX,
    WORKERS_SUFFIX,
    StateDirectory,
)
from otel_train.store.layout import DamagedFileError, RankKey
from otel_train.store.reader import NewerFormatError, read_rank
from otel_train.store.snapshot import Snapshot
from otel_train.store.writer import RankWriter

# The lock comes last, since it guards the others.
_SUFFIXES = (
    *(RANK_SUFFIX, DRAFT_SUFFIX, SIGTERM_SUFFIX, STACK_SUFFIX, EXIT_SUFFIX, WORKERS_SUFFIX, COMMAND_SUFFIX),
    *(EVIDENCE_SUFFIX, EVIDENCE_SUFFIX + DRAFT_SUFFIX, PRINTED_SUFFIX, PRINTED_SUFFIX + DRAFT_SUFFIX, LOCK_SUFFIX),
)


class Claim:
    def __init__(self, directory: StateDirectory, key: RankKey, lock: locks.Lock) -> None:
        self.key = key
        self._directory = directory
        self._lock = lock

    @classmethod
    def take(cls, directory: StateDirectory, key: RankKey) -> Claim | None:
        """Claim the rank, or return None if a live process has it."""
        directory.create()
        # Retention holds the lock for an instant, which must not look like a second process.
        for pause in (0.0, 0.005, 0.02):
            time.sleep(pause)
            if lock := locks.acquire(directory, key.stem + LOCK_SUFFIX, 0):
                return cls(directory, key, lock)
        return None

    def previous_attempt(self, now: float) -> Snapshot | None:
        with suppress_ours(OSError, DamagedFileError, NewerFormatError):
            return read_rank(self._directory, self.key.stem, now)
        return None

    def publish(self, writer: RankWriter) -> None:
        self._lock.add(1 + writer.attempt.number)
        writer.publish(self._directory)

    def renew(self) -> bool:
        """Take the lock again if it was lost. Returns False if the lock file has been deleted."""
        self._lock.renew()
        return self._lock.in_place()

    def release(self) -> None:
        self._lock.release()


def remove_ended(directory: StateDirectory, ended: Snapshot) -> None:
    """Delete an ended rank's files, unless it has started again."""
    key = ended.attempt.key
    lock = locks.acquire(directory, key.stem + LOCK_SUFFIX, 0)
    if lock is None:
        return
    try:
        latest = Claim(directory, key, lock).previous_attempt(ended.heartbeat)
        if latest is None or latest.attempt == ended.attempt:
            for suffix in _SUFFIXES:
                directory.remove(key.stem + suffix)
    finally:
        lock.release()
