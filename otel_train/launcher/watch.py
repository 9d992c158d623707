"""Judges the launch's own ranks while the job runs, in a thread that never holds up a signal."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Collection, Hashable

from otel_train.diagnosis.finding import Finding
from otel_train.export.judge import Judge
from otel_train.export.telling.teller import Teller
from otel_train.launcher.ranks import LaunchedRanks
from otel_train.model.kinds import FAILURE, NONFINITE_LOSS, WARNING
from otel_train.model.warnings import Warnings
from otel_train.records.keeper import Keeper
from otel_train.store.directory import StateDirectory
from otel_train.store.view import RankView
from otel_train.store.viewing import view_of

_SCAN_SECONDS, _LONGEST_SCAN_SECONDS = 1.0, 3.0
# With many ranks we scan less often, to stay within this share of a core.
_CPU_SHARE = 0.02
_SHORTEST_WAIT, _FIRST_WAIT = 0.1, 0.25


class Watch:
    def __init__(
        self,
        ranks: LaunchedRanks,
        directory: StateDirectory,
        teller: Teller,
        keeper: Keeper | None,
        stop_on: Collection[str],
        warnings: Warnings,
    ) -> None:
        self.findings: list[Finding] = []
        self.reason_to_stop: Finding | None = None
        self._ranks = ranks
        self._judge = Judge(directory)
        self._teller = teller
        self._keeper = keeper
        self._stop_on = stop_on
        self._warnings = warnings
        self._began = time.time()
        self._inherited: dict[Hashable, str] = {}
        self._adopted: set[Hashable] = set()
        self._judging = threading.Lock()
        self._has_ended = threading.Event()

    def start(self) -> None:
        try:
            threading.Thread(target=self._run, name="otel-train-watch", daemon=True).start()
        except RuntimeError as error:  # The job may have used up the limit on processes.
            self._warnings.unexpected(error)

    def pause(self) -> None:
        """Stop judging while the launcher records how the job ended."""
        self._has_ended.set()
        with self._judging:
            pass

    def finish(self) -> None:
        """Judge for the last time. The summary follows at once, so the terminal is told nothing more."""
        self._teller.close_terminals()
        if self._keeper:
            self._judge.wait_for_peers(lambda: self._update(is_last=False))
        self._update(is_last=True)

    def _run(self) -> None:
        due = time.monotonic() + _SCAN_SECONDS
        while not self._has_ended.wait(min(due - time.monotonic(), self._seconds_until_curves_are_due())):
            began, is_due = time.thread_time(), time.monotonic() >= due
            with self._judging:
                if self._has_ended.is_set():
                    return
                if is_due:
                    self._update(is_last=False)
                elif self._keeper:
                    self._extend_curves(self._keeper)
            if is_due:
                pause = min(max(_SCAN_SECONDS, (time.thread_time() - began) / _CPU_SHARE), _LONGEST_SCAN_SECONDS)
                due = time.monotonic() + pause

    def _seconds_until_curves_are_due(self) -> float:
        if not self._keeper:
            return math.inf
        if not self._keeper.heads():
            return _FIRST_WAIT
        return max(self._keeper.seconds_to_next_scan(time.time()), _SHORTEST_WAIT)

    def _extend_curves(self, keeper: Keeper) -> None:
        try:
            with keeper.extra_scan():
                snapshots, now = self._ranks.snapshots(), time.time()
                keeper.note(snapshots, [view_of(rank, now) for rank in snapshots], now, {})
        except Exception as error:
            self._warnings.unexpected(error)

    def _update(self, *, is_last: bool) -> None:
        try:
            snapshots, now = self._ranks.snapshots(), time.time()
            views = [view_of(rank, now) for rank in snapshots]
            findings = self._judge.update(views, now, is_last=is_last)
            self.findings = [one for one in findings if self._is_of_this_launch(one, views)]
            for change in self._teller.tell(self.findings, now, is_last=is_last):
                if not self.reason_to_stop and change.finding.kind in self._stop_on and change.finding.reaches(WARNING):
                    self.reason_to_stop = change.finding
            if self._keeper:
                self._keeper.note(snapshots, views, now, self._judge.verdicts(self._teller.held_back()))
        except Exception as error:
            self._warnings.unexpected(error)

    def _is_of_this_launch(self, finding: Finding, views: list[RankView]) -> bool:
        """Whether the finding began in this launch, or is an earlier launch's and has gone on in this one."""
        if finding.since >= self._began or finding.identity in self._adopted:
            return True
        first_summary = self._inherited.setdefault(finding.identity, finding.summary)
        own = [rank for rank in views if rank.key[:2] == (finding.run, finding.run_id)]
        if finding.kind == FAILURE:
            has_gone_on = any(rank.last_failure and (rank.last_failure.time or 0.0) >= self._began for rank in own)
        elif finding.kind == NONFINITE_LOSS:
            has_gone_on = any((rank.nonfinite.last_time or 0.0) >= self._began for rank in own)
        else:
            has_gone_on = finding.summary != first_summary
        if has_gone_on and finding.ended is None:
            self._adopted.add(finding.identity)
        return finding.identity in self._adopted
