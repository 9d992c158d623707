"""For how long an exporter serves on after it has been asked to stop."""

from __future__ import annotations

import time
from collections.abc import Callable

from otel_train import catalog
from otel_train.export.scrapers import Scrapers
from otel_train.store.directory import StateDirectory
from otel_train.store.reader import asked_to_stop
from otel_train.store.scanner import Scan
from otel_train.store.snapshot import Snapshot
from otel_train.store.stacks import SIGTERM_GRACE_SECONDS
from otel_train.store.viewing import view_of


class Lingering:
    """Lasts until every rank's end has been scraped, or for `seconds` after the last rank that was winding down."""

    def __init__(
        self,
        seconds: float,
        directory: StateDirectory,
        scrapers: Scrapers,
        monotonic: Callable[[], float] = time.monotonic,
    ) -> None:
        self._seconds = seconds
        self._directory = directory
        self._scrapers = scrapers
        self._monotonic = monotonic
        self._began = self._waiting_since = monotonic()

    def is_over(self, scan: Scan | None, *, has_findings: bool) -> bool:
        if scan is None:
            return True
        now = self._monotonic()
        if now - self._began < SIGTERM_GRACE_SECONDS and any(self._is_winding_down(one, scan) for one in scan.ranks):
            self._waiting_since = now
        # A scraper that has yet to come would never learn of a crash, whereas a clean end is of no interest to it.
        is_awaited = has_findings and self._scrapers.may_be_incomplete()
        return now - self._waiting_since >= self._seconds or (self._scrapers.have_seen_the_end(scan) and not is_awaited)

    def _is_winding_down(self, rank: Snapshot, scan: Scan) -> bool:
        # A preempted job may be told to save by other means than SIGTERM, such as a file or another signal.
        return rank.state == catalog.RUNNING and (
            asked_to_stop(self._directory, rank.attempt.key.stem, scan.time)
            or view_of(rank, scan.time).stage == catalog.CHECKPOINTING
        )
