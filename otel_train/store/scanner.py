"""Reads all ranks of a state directory, skips the files it cannot use, and applies retention."""

import logging
import threading
from collections.abc import Callable
from typing import NamedTuple

from otel_train import catalog, settings
from otel_train.model.warnings import suppress_ours
from otel_train.store import stacks
from otel_train.store.claim import remove_ended
from otel_train.store.clock import SYSTEM_CLOCK, Clock
from otel_train.store.directory import RANK_SUFFIX, StateDirectory
from otel_train.store.layout import DamagedFileError
from otel_train.store.reader import NewerFormatError, read_rank
from otel_train.store.records import Attempt
from otel_train.store.snapshot import Snapshot

logger = logging.getLogger("otel_train")

_SKIP_REASONS = {DamagedFileError: "damaged", NewerFormatError: "newer", OSError: "unreadable"}

# A figure about the exporter itself.
OwnSample = tuple[catalog.Metric, dict[str, str], float]


class Scan(NamedTuple):
    time: float
    ranks: list[Snapshot]
    skipped: dict[str, int]  # files, by reason
    own_samples: tuple[OwnSample, ...] = ()


class Scanner:
    def __init__(
        self, directory: StateDirectory, retain: float = settings.DEFAULT_RETAIN, clock: Clock = SYSTEM_CLOCK
    ) -> None:
        self.directory = directory
        self.own_samples: Callable[[], tuple[OwnSample, ...]] = tuple
        self._retain = retain
        self._clock = clock
        self._lock = threading.Lock()
        self._reported: set[str] = set()
        self._last_seen_running: dict[Attempt, float] = {}

    def scan(self, *, remove_expired: bool = False) -> Scan:
        with self._lock:
            now = self._clock.wall()
            ranks, skipped = self._read_all(now)
            self._note_running(ranks, now)
            retained = []
            for rank in ranks:
                if not self._expired(rank, now):
                    retained.append(rank)
                elif remove_expired:
                    # A sidecar may only have read access. The rank is no longer served either way.
                    with suppress_ours(OSError):
                        remove_ended(self.directory, rank)
            return Scan(now, retained, skipped, self.own_samples())

    def _read_all(self, now: float) -> tuple[list[Snapshot], dict[str, int]]:
        ranks = []
        skipped = dict.fromkeys(_SKIP_REASONS.values(), 0)
        unusable = set()
        for name in self.directory.names():
            if not name.endswith(RANK_SUFFIX):
                continue
            try:
                ranks.append(read_rank(self.directory, name.removesuffix(RANK_SUFFIX), now))
            except FileNotFoundError:
                continue
            except tuple(_SKIP_REASONS) as error:
                skipped[next(why for kind, why in _SKIP_REASONS.items() if isinstance(error, kind))] += 1
                unusable.add(name)
                if name not in self._reported:
                    logger.warning("Skipping %r: %s.", self.directory.file(name), error)
        self._reported = unusable
        return sorted(ranks, key=lambda rank: rank.attempt.key), skipped

    def _note_running(self, ranks: list[Snapshot], now: float) -> None:
        self._last_seen_running = {
            rank.attempt: now if rank.state == catalog.RUNNING else self._last_seen_running.get(rank.attempt, 0)
            for rank in ranks
        }

    def _expired(self, rank: Snapshot, now: float) -> bool:
        # A rank that froze long before it was killed has an old heartbeat, and its death must still be served.
        ended = max(rank.heartbeat, self._last_seen_running[rank.attempt])
        return rank.state != catalog.RUNNING and now - ended > self._retain


def request_stacks(directory: StateDirectory, ranks: list[Snapshot], now: float) -> None:
    """Ask frozen ranks for a stack. A rank whose heartbeat runs saves its own."""
    for rank in ranks:
        if rank.state == catalog.RUNNING and now - rank.heartbeat > stacks.SILENCE_SECONDS:
            stacks.request_stack(directory, rank.attempt.key.stem, rank.heartbeat)
