"""Delivers changes to one receiver: from a thread of its own, in order, and once among all processes of a node."""

from __future__ import annotations

import contextlib
import fcntl
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Protocol

from otel_train.digests import digest
from otel_train.export.telling.changes import ENDED, Change
from otel_train.model.kinds import SEVERITIES
from otel_train.store.directory import StateDirectory
from otel_train.store.layout import RankKey

RETRY_SECONDS = 600.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
_CLAIM_POLL_SECONDS = 0.1
_MAX_WAITING = 1000


class DeliveryError(Exception):
    """A message did not arrive. The text says why, and never holds any part of the receiver's address."""

    def __init__(self, reason: str, *, is_final: bool = False) -> None:
        super().__init__(reason)
        self.is_final = is_final  # whether the same message would be refused again


class Receiver(Protocol):
    address: str  # This is a secret.

    def wants(self, change: Change) -> bool: ...

    def send(self, change: Change) -> None: ...

    def report(self, problem: str) -> None:
        """Log a problem, which is a sentence that lacks its subject."""


class Outbox:
    def __init__(self, receiver: Receiver, directory: StateDirectory) -> None:
        self._receiver = receiver
        self._directory = directory
        self._waiting: deque[tuple[Change, float]] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._hurry = threading.Event()
        self._is_failing = False

    def add(self, change: Change) -> None:
        if not change.is_for_receivers or not self._receiver.wants(change):
            return
        with self._changed:
            if len(self._waiting) >= _MAX_WAITING:
                del self._waiting[1]  # The first is being sent.
            self._waiting.append((change, time.monotonic() + RETRY_SECONDS))
            self._changed.notify_all()
        if not self._thread:
            self._thread = threading.Thread(target=self._work, name="otel-train-outbox", daemon=True)
            self._thread.start()

    def hurry(self) -> None:
        """Cut short the pause before the next try, as this process is about to end."""
        self._hurry.set()

    def wait(self, deadline: float) -> None:
        """Wait until nothing is left to send, or until this monotonic time."""
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting, deadline - time.monotonic())
            left = len(self._waiting)
        if left:
            self._receiver.report(f"had not taken {left} message{'s' * (left != 1)} when this process ended.")

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                change, deadline = self._waiting[0]
            self._deliver(change, deadline)
            with self._changed:
                self._waiting.popleft()
                self._changed.notify_all()

    def _deliver(self, change: Change, deadline: float) -> None:
        pause = _FIRST_PAUSE
        while problem := self._try(change, deadline):
            if problem.is_final or time.monotonic() >= deadline:
                self._receiver.report(f"did not take a message ({problem}), which is dropped.")
                return
            if not self._is_failing:
                minutes = RETRY_SECONDS / 60
                self._receiver.report(f"did not take a message ({problem}). It is tried for {minutes:g} minutes.")
            self._is_failing = True
            if self._hurry.wait(pause):
                self._hurry.clear()
                pause = _FIRST_PAUSE
            else:
                pause = min(2 * pause, _LONGEST_PAUSE)
        self._is_failing = False

    def _try(self, change: Change, deadline: float) -> DeliveryError | None:
        # A finding's messages have an order. The size of its claim file says how far they have been delivered, which
        # can be noted even on a full disk.
        place = 1 + (len(SEVERITIES) if change.event == ENDED else SEVERITIES.index(change.finding.severity))
        try:
            with self._claim(change, deadline) as claim:
                if claim is None or os.fstat(claim).st_size < place:
                    self._receiver.send(change)
                    if claim is not None:
                        with contextlib.suppress(OSError):
                            os.ftruncate(claim, place)
        except DeliveryError as error:
            return error
        except Exception as error:  # Its text could hold the address.
            return DeliveryError(type(error).__name__)
        return None

    @contextlib.contextmanager
    def _claim(self, change: Change, deadline: float) -> Iterator[int | None]:
        """Yield the locked claim file. Without one, only this process's memory prevents repeats."""
        finding = change.finding
        stem = RankKey(finding.run, finding.run_id, 0).run_stem
        name = f"{stem}.{finding.kind}-{finding.number}.{digest(os.fsencode(self._receiver.address), 8)}.sent"
        claim = None
        for open_file in (self._directory.open_for_writing, self._directory.open_for_reading):
            with contextlib.suppress(OSError):
                claim = open_file(name)
                break
        try:
            while claim is not None and _is_held_elsewhere(claim):
                if time.monotonic() >= deadline:
                    raise DeliveryError("another process is still sending it")
                time.sleep(_CLAIM_POLL_SECONDS)
            yield claim
        finally:
            if claim is not None:
                os.close(claim)


def _is_held_elsewhere(claim: int) -> bool:
    """Lock the file if it is free. On a file system without locks, a repeat is better than no message."""
    try:
        fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
