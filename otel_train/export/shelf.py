"""The runs that the page shows: those that are served now, joined with their records, and the ended ones."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from otel_train.records.folder import RecordFolder
from otel_train.records.format import RECORD_NAME, Head, Stretch
from otel_train.records.keeper import Keeper
from otel_train.records.pruning import stored_records
from otel_train.records.report import Record, account_of, read_record, read_stretches, report_of, summary_of

_MAX_ENDED, _MAX_READERS = 50, 8
_HEADS_SECONDS, _CURVES_SECONDS, _LISTING_SECONDS = 2.0, 8.0, 10.0
_UNREAD = "The records folder cannot be read now, so only what this exporter remembers is shown."

_Result = TypeVar("_Result")


class Shelf:
    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._readers = threading.Semaphore(_MAX_READERS)
        self._listing: tuple[float, list[str]] = (0.0, [])
        # A folder remembers the heads that it has read.
        self._folder = functools.lru_cache(4 * _MAX_ENDED)(functools.partial(RecordFolder, keeper.records or ""))

    def runs(self, now: float, *, with_ended: bool) -> list[dict[str, Any]]:
        served = self._keeper.heads()

        def read_all() -> dict[str, Record]:
            ended = [one for one in self._newest(now) if one not in served][:_MAX_ENDED] if with_ended else []
            return {one: read_record(self._folder(one), now) for one in (*served, *ended)}

        stored = self._read(read_all, _HEADS_SECONDS) or {}
        records = (_with_own(one, stored.get(one), served.get(one), now) for one in {*served, *stored})
        runs = [{**summary_of(record), "is_served": record.id in served} for record in records if record.run]
        return sorted(runs, key=lambda run: (not run["is_served"], -run["began"]))

    def report(self, id: str, now: float, *, with_curves: bool, with_ended: bool) -> dict[str, Any] | None:
        own = self._keeper.heads().get(id)
        if not RECORD_NAME.fullmatch(id) or not (own or with_ended):
            return None
        stored = self._read(lambda: read_record(self._folder(id), now), _HEADS_SECONDS)
        record = _with_own(id, stored, own, now)
        if not record.run:
            return None
        chapters: dict[str, list[Stretch]] | None = {}
        if with_curves and stored:
            chapters = self._read(
                lambda: read_stretches(self._folder(id), record, own[0] if own else ""), _CURVES_SECONDS
            )
        if self._keeper.records and (stored is None or chapters is None):
            record = record._replace(problems=[*record.problems, _UNREAD])
        chapters = chapters or {}
        if with_curves and own:
            wanted = record.ranks_with_curves
            chapters[own[0]] = [one for one in self._keeper.stretches(id) if one.rank in wanted]
        return report_of([account_of(record, chapters)], now)

    def _newest(self, now: float) -> list[str]:
        assert self._keeper.records
        if abs(now - self._listing[0]) > _LISTING_SECONDS:
            try:
                self._listing = now, [one.id for one in stored_records(self._keeper.records)]
            except FileNotFoundError:
                return []
        return self._listing[1]

    def _read(self, read: Callable[[], _Result], seconds: float) -> _Result | None:
        """Return None if the folder fails or is slow. A folder that hangs can block only a few threads."""
        if not self._keeper.records or not self._readers.acquire(timeout=seconds):
            return None
        results: list[_Result] = []

        def work() -> None:
            try:
                results.append(read())
            except OSError:
                return
            finally:
                self._readers.release()

        thread = threading.Thread(target=work, name="otel-train-shelf", daemon=True)
        thread.start()
        thread.join(seconds)
        return results[0] if results else None


def _with_own(id: str, stored: Record | None, own: tuple[str, Head] | None, now: float) -> Record:
    """Return the stored record with this exporter's own chapter, which is newer in memory than in the folder."""
    heads = dict(stored.heads) if stored else {}
    if own:
        heads[own[0]] = own[1]
    return Record.of(id, heads, now, stored.problems if stored else ())
