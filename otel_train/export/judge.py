"""Diagnoses each run, and keeps its findings in the state directory.

The launcher, every exporter and `otel-train status` each have a judge. Through that file they agree on what is one
incident, and a finding outlasts both the ranks' evidence and the judge that opened it. Where a run's nodes share a
records folder, the leading node judges all their ranks, and the others take over its findings.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping

from otel_train import catalog
from otel_train.diagnosis.diagnose import causes_first, diagnose
from otel_train.diagnosis.finding import Finding
from otel_train.diagnosis.ledger import Circumstances, Ledger, joined, updated
from otel_train.diagnosis.past import Past
from otel_train.model import kinds
from otel_train.records.chapter import Verdict
from otel_train.records.format import Heard
from otel_train.records.peers import Peers, PeersFile
from otel_train.store import strict_json
from otel_train.store.directory import RANK_SUFFIX, StateDirectory
from otel_train.store.view import RankView

logger = logging.getLogger("otel_train")

_SUFFIX = ".findings"
_RUN_FILE = re.compile(r"([0-9a-f]{20})\.")
_MAX_BYTES = 16 << 20
# These spread to every node, so one is opened only when the others have been heard since, or after this long.
_SPREADING_KINDS = (kinds.FAILURE, kinds.NONFINITE_LOSS, kinds.NONFINITE_GRADIENTS)
_SPREADING_SECONDS, _LAST_WORD_SECONDS = 2.0, 10.0
_LOCK_TRIES, _LOCK_PAUSE = 10, 0.005


class _Run:
    def __init__(self, peers: PeersFile) -> None:
        self.past = Past()
        self.ledger = Ledger()
        self.peers = peers
        self.heard: Mapping[str, Heard] = {}
        self.awaits_peers = False


class Judge:
    def __init__(self, directory: StateDirectory, *, is_visitor: bool = False) -> None:
        """With `is_visitor`, as in `otel-train status`, the judge saves only open stalls and removes no files."""
        self.findings: list[Finding] = []
        self._directory = directory
        self._is_visitor = is_visitor
        self._lock = threading.Lock()  # The status page asks from threads of its own.
        self._runs: dict[str, _Run] = {}
        self._broken_checks: set[str] = set()

    def update(self, views: list[RankView], now: float, *, is_last: bool = False) -> list[Finding]:
        """Return the findings of these ranks' runs, ended ones included, with causes before their effects.

        The last call waits for no other node.
        """
        with self._lock:
            return self._update(views, now, is_last)

    def verdicts(self, held_back: Collection[Hashable] | None = None) -> dict[str, Verdict]:
        """Return what the last call has made of each run, by its stem."""
        with self._lock:
            return {stem: Verdict(run.ledger, run.heard, held_back) for stem, run in self._runs.items()}

    def wait_for_peers(self, judge_again: Callable[[], object]) -> None:
        """Before this process ends, give the run's other nodes a few seconds to hear of trouble, or to explain it."""
        deadline = time.monotonic() + _LAST_WORD_SECONDS
        judge_again()
        while any(run.awaits_peers for run in self._runs.values()) and time.monotonic() < deadline:
            time.sleep(0.2)
            judge_again()

    def _update(self, views: list[RankView], now: float, is_last: bool) -> list[Finding]:
        by_run: dict[tuple[str, str], list[RankView]] = {}
        for rank in views:
            by_run.setdefault(rank.key[:2], []).append(rank)
        stems = {ranks[0].key.run_stem: ranks for ranks in by_run.values()}
        self._runs = {stem: self._runs.get(stem) or _Run(PeersFile(self._directory, stem)) for stem in stems}
        of_runs = [own for stem, ranks in stems.items() if (own := self._judge(stem, ranks, now, is_last))]
        of_runs.sort(key=lambda own: (own[0].ended is not None, -kinds.SEVERITIES.index(own[0].severity)))
        self.findings = [finding for own in of_runs for finding in own]
        if not self._is_visitor:
            self._remove_files_of_expired_runs()
        return self.findings

    def _judge(self, stem: str, own: list[RankView], now: float, is_last: bool) -> list[Finding]:
        run = self._runs[stem]
        peers = run.peers.read() or Peers(now, Ledger())
        run.awaits_peers = peers.leader_lacks_news(own)
        if peers.leader_judges(own, now, is_last=is_last):
            run.past.add(own, now)
            self._revise(stem, lambda stored: peers.ledger)
        else:
            self._diagnose(stem, own, peers, now, is_last)
        return causes_first(entry.finding for entry in run.ledger.entries)

    def _diagnose(self, stem: str, own: list[RankView], peers: Peers, now: float, is_last: bool) -> None:
        run, undecided = self._runs[stem], set()

        def on_error(kind: str, error: Exception) -> None:
            undecided.add(kind)
            if kind not in self._broken_checks:
                self._broken_checks.add(kind)
                logger.error("The check for %s failed. The others go on.", kind, exc_info=error)

        others, lost = peers.in_sight(own, now), peers.out_of_contact(own, now)
        others = [rank for rank in others if rank.key not in {one.key for one in lost}] if lost else others
        ranks = [*own, *others]
        run.past.add(ranks, now)
        findings = diagnose(ranks, now, run.past, on_error, lost)
        premature = [] if is_last else [one for one in findings if _is_premature(one, others, run.ledger, now)]
        if premature:
            findings = [one for one in findings if one not in premature]
            undecided.update(one.kind for one in premature)
            run.awaits_peers = True
        else:
            run.heard = peers.heads
        known = joined(peers.ledger, run.ledger)
        if findings or known.entries or os.path.exists(self._directory.file(stem + _SUFFIX)):
            is_running = any(rank.state == catalog.RUNNING for rank in ranks)
            is_complete = all(rank.state == catalog.COMPLETE for rank in ranks)
            at = Circumstances(now, is_running, is_complete, run.past.began or now, undecided)
            self._revise(stem, lambda stored: updated(joined(known, stored), findings, at))

    def _revise(self, stem: str, revised: Callable[[Ledger], Ledger]) -> None:
        run = self._runs[stem]
        with self._permission_to_save() as may_save:
            stored = self._load(stem)
            run.ledger = revised(stored)
            # A user who sees a stall may cancel the job before another judge has looked, and that ends the evidence.
            to_save = joined(stored, _open_stalls(run.ledger)) if self._is_visitor else run.ledger
            if may_save and {*map(repr, to_save.entries)} != {*map(repr, stored.entries)}:
                # A sidecar may only have read access, and then remembers for as long as it runs.
                with contextlib.suppress(OSError):
                    self._directory.replace(stem + _SUFFIX, json.dumps(strict_json.encode(to_save)))

    def _load(self, stem: str) -> Ledger:
        with (
            contextlib.suppress(OSError, ValueError, RecursionError),
            open(self._directory.open_for_reading(stem + _SUFFIX), "rb") as file,
        ):
            entries = strict_json.decode(Ledger, json.loads(file.read(_MAX_BYTES))).entries
            return Ledger(tuple(one for one in entries if kinds.is_known(one.finding.kind, one.finding.severity)))
        return Ledger()

    @contextlib.contextmanager
    def _permission_to_save(self) -> Iterator[bool]:
        """Lock the directory against other judges. One that is stopped while it holds the lock must not stop us."""
        with contextlib.ExitStack() as cleanup:
            is_locked = False
            for _ in range(_LOCK_TRIES):
                with contextlib.suppress(OSError):
                    descriptor = os.open(self._directory.path, os.O_RDONLY | os.O_DIRECTORY)
                    cleanup.callback(os.close, descriptor)
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    is_locked = True
                    break
                time.sleep(_LOCK_PAUSE)
            yield is_locked

    def _remove_files_of_expired_runs(self) -> None:
        with contextlib.suppress(OSError):
            names = self._directory.names()
            served = {name.partition("-")[0] for name in names if name.endswith(RANK_SUFFIX)} | self._runs.keys()
            for name in names:
                if (run := _RUN_FILE.match(name)) and run[1] not in served:
                    self._directory.remove(name)


def _open_stalls(ledger: Ledger) -> Ledger:
    return Ledger(tuple(one for one in ledger.entries if one.finding.kind == kinds.STALL and one.finding.ended is None))


def _is_premature(finding: Finding, others: list[RankView], known: Ledger, now: float) -> bool:
    """Whether the cause may be on a node that has not been heard since."""
    if finding.kind not in _SPREADING_KINDS or abs(now - finding.since) > _LAST_WORD_SECONDS:
        return False
    is_open = any(one.finding.kind == finding.kind and one.finding.ended is None for one in known.entries)
    heard = (rank.read_at for rank in others if rank.state == catalog.RUNNING)
    return not is_open and any(time < finding.since + _SPREADING_SECONDS for time in heard)
