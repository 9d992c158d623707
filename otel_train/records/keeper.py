"""Keeps the records of the runs that a process watches. Only a thread of its own ever touches the records folder."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from otel_train.records.chapter import Chapter, Verdict
from otel_train.records.format import Head, Stretch
from otel_train.records.pruning import Retention, prune
from otel_train.records.turns import Turns
from otel_train.records.writing import stretch_of
from otel_train.store.directory import StateDirectory
from otel_train.store.snapshot import Snapshot
from otel_train.store.view import RankView

logger = logging.getLogger("otel_train")

CLOSING_SECONDS = 3.0
_ROUND_SECONDS, _SLOW_SECONDS, _PRUNE_SECONDS = 0.5, 30.0, 3600.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.2, 2.0
# A short job should have curves too, so a new run is looked at more often.
_YOUNG_SECONDS, _YOUNG_PAUSE = 30.0, 0.5
# With very many ranks, the extra scans for the curves come less often, to stay within this share of a core.
_EXTRA_SCANS_CPU_SHARE = 0.05


class Keeper:
    def __init__(self, directory: StateDirectory, records: str | None, command: Sequence[str] = ()) -> None:
        """Without a folder of `records`, the curves are kept in memory for the page."""
        self.records = records
        self.is_wanted: Callable[[Head], bool] = lambda head: True
        self._directory = directory
        self._command = command
        self._lock = threading.Lock()
        self._chapters: dict[str, Chapter] = {}
        self._noted_at = self._rest_until = -math.inf
        self._turns: dict[str, Turns] = {}
        self._thread: threading.Thread | None = None
        self._wake = threading.Event()
        self._is_closing = self._has_warned = False
        self._round_began: float | None = None

    def note(
        self, snapshots: Sequence[Snapshot], views: Sequence[RankView], now: float, verdicts: Mapping[str, Verdict]
    ) -> None:
        """Take in a scan, and what the judge has made of it. This never waits for the folder."""
        by_run: dict[tuple[str, str], list[tuple[Snapshot, RankView]]] = {}
        for pair in zip(snapshots, views, strict=True):
            by_run.setdefault(pair[1].key[:2], []).append(pair)
        with self._lock:
            # The page's threads scan too, and a scan may come late. A much older one means the clock was set back.
            if self._noted_at - _SLOW_SECONDS < now < self._noted_at:
                return
            self._noted_at, earlier, self._chapters = now, self._chapters, {}
            for ranks in by_run.values():
                first = ranks[0][1]
                stem = first.key.run_stem
                chapter = earlier.get(stem) or Chapter(first, self._directory, self._command)
                self._chapters[stem], news = chapter, chapter.news
                chapter.extend(ranks, now)
                if stem in verdicts:
                    chapter.note(verdicts[stem])
                if chapter.news != news:
                    self._wake.set()
            if self.records and not self._thread:
                self._thread = threading.Thread(target=self._work, name="otel-train-records", daemon=True)
                self._thread.start()
        if (began := self._round_began) and time.monotonic() - began > _SLOW_SECONDS:
            self._warn("it does not answer")

    def seconds_to_next_scan(self, now: float) -> float:
        """Return how soon a scan is due so that no step is missed, as far as their cost allows. It may be infinite."""
        with self._lock:
            running = [chapter for chapter in self._chapters.values() if chapter.is_running]
            pause = min((chapter.journal_seconds / 2 for chapter in running), default=math.inf)
            if self.records:
                is_young = any(now - chapter.head.began < _YOUNG_SECONDS for chapter in running)
                pause = min(pause, _YOUNG_PAUSE if is_young else _LONGEST_PAUSE if self._chapters else math.inf)
            return max(max(pause, _SHORTEST_PAUSE) - (now - self._noted_at), self._rest_until - time.monotonic())

    @contextlib.contextmanager
    def extra_scan(self) -> Iterator[None]:
        """Time a scan that is made only because `seconds_to_next_scan` asked for it, and put off the next one."""
        began = time.thread_time()
        yield
        self._rest_until = time.monotonic() + (time.thread_time() - began) / _EXTRA_SCANS_CPU_SHARE

    def heads(self) -> dict[str, tuple[str, Head]]:
        """Return the name and the head of each run's chapter. The keys are the runs' stems."""
        with self._lock:
            return {stem: (chapter.name, chapter.head) for stem, chapter in self._chapters.items()}

    def stretches(self, run_stem: str) -> list[Stretch]:
        with self._lock:
            chapter = self._chapters.get(run_stem)
            points = {key: curve.kept() + curve.undecided() for key, curve in chapter.curves()} if chapter else {}
        return [stretch_of(*item) for item in points.items()]

    def close(self) -> list[str]:
        """Write for the last time, but wait only briefly. Returns the stems of the runs whose records are complete."""
        if not self._thread:
            return []
        self._is_closing = True
        self._wake.set()
        self._thread.join(CLOSING_SECONDS)
        if self._thread.is_alive():
            self._warn("it does not answer")
        return [stem for stem, turns in self._turns.copy().items() if turns.is_closed and stem in self._chapters]

    def _work(self) -> None:
        assert self.records
        next_pruning, is_last = 0.0, False
        while not is_last:
            self._wake.wait(_ROUND_SECONDS)
            self._wake.clear()
            is_last, self._round_began = self._is_closing, time.monotonic()
            with self._lock:
                chapters = dict(self._chapters)
            for stem, chapter in chapters.items():
                if stem not in self._turns and self.is_wanted(chapter.head):
                    self._turns[stem] = Turns(chapter, self._lock, self._directory, self.records, stem)
            for stem, turns in list(self._turns.items()):
                has_gone = chapters.get(stem) is not turns.chapter
                with self._failure_reported():
                    if has_gone or is_last:
                        turns.close(has_gone=has_gone)
                    else:
                        turns.advance()
                if has_gone:
                    del self._turns[stem]
            self._round_began = None
            if time.monotonic() >= next_pruning and not is_last:
                next_pruning = time.monotonic() + _PRUNE_SECONDS
                # A large folder takes a while, which must not hold up the writing.
                threading.Thread(target=self._prune, name="otel-train-pruning", daemon=True).start()

    def _prune(self) -> None:
        assert self.records
        try:
            with contextlib.suppress(OSError):
                prune(self.records, Retention.from_environment(), time.time())
        except ValueError as error:
            logger.warning("No old record is deleted. %s", error)

    @contextlib.contextmanager
    def _failure_reported(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn((isinstance(error, OSError) and error.strerror) or repr(error))

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Cannot keep records in %s (%s). The job and its metrics go on, and so do the records if that changes. "
                "Choose another folder with OTEL_TRAIN_RECORDS, or set it to off.",
                *(self.records, cause),
            )
