"""Which ranks' ends each scraper has seen, so that the exporter knows when it may go."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Hashable

from otel_train import catalog
from otel_train.store import presence
from otel_train.store.directory import StateDirectory
from otel_train.store.scanner import Scan
from otel_train.store.snapshot import Snapshot

_MAX_SCRAPERS = 16


class Scrapers:
    """Tracks each scraper, since Prometheus often runs in pairs and one that misses an end reports a lost rank."""

    def __init__(self, directory: StateDirectory, monotonic: Callable[[], float] = time.monotonic) -> None:
        self._directory = directory
        self._monotonic = monotonic
        self._listening_since = monotonic()
        self._lock = threading.Lock()
        self._seen: dict[Hashable, tuple[float, frozenset[Hashable]]] = {}

    def note(self, scraper: Hashable, scan: Scan) -> None:
        ends = frozenset(_end_of(rank) for rank in scan.ranks if rank.state != catalog.RUNNING)
        with self._lock:
            others = [item for item in self._seen.items() if item[0] != scraper][1 - _MAX_SCRAPERS :]
            self._seen = {name: seen for name, seen in others if scan.time - seen[0] < presence.SCRAPER_LIFETIME}
            self._seen[scraper] = (scan.time, ends)
            with contextlib.suppress(OSError):  # we may only have read access
                by_all = min(at for at, _ in self._seen.values())
                presence.write_scrapes(self._directory, presence.Scrapes(scan.time, by_all))

    def may_be_incomplete(self) -> bool:
        """Whether the exporter is so new that a scraper may not have come for the first time yet."""
        return self._monotonic() - self._listening_since < presence.SCRAPER_LIFETIME

    def have_seen_the_end(self, scan: Scan) -> bool:
        with self._lock:
            views = [ends for _, ends in self._seen.values()] or [frozenset()]
        return all(_end_of(rank) in ends for rank in scan.ranks for ends in views)


def _end_of(rank: Snapshot) -> Hashable:
    """Tell one end from another. An attempt ends twice if another process goes on with it."""
    return rank.attempt, rank.value(catalog.START_TIME)
