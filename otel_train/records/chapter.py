"""What this process knows of one run, in memory. The page reads it, and the keeper writes it to the run's record."""

from __future__ import annotations

import math
import os
import shlex
import socket
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from otel_train import catalog
from otel_train.diagnosis.ledger import Ledger
from otel_train.digests import digest
from otel_train.model.masking import mask_secrets
from otel_train.model.text import as_label, shorten
from otel_train.records import format
from otel_train.records.format import Head, Heard, label_of
from otel_train.records.peers import signature_of
from otel_train.records.sampling import RankCurves
from otel_train.records.thinning import Curve, Spans
from otel_train.store.command import read_command
from otel_train.store.directory import StateDirectory
from otel_train.store.snapshot import Snapshot
from otel_train.store.view import RankView

_MAX_RANKS_WITH_CURVES = 128
_LONGEST_COMMAND = 8000

CurveKey = tuple[int, str]


class Verdict(NamedTuple):
    """What a judge has made of a run."""

    ledger: Ledger = Ledger()
    heard: Mapping[str, Heard] = {}
    # The identities of findings that this process has yet to tell. It is None if the teller has not seen these.
    held_back: Collection[Hashable] | None = None


class Chapter:
    def __init__(self, first: RankView, directory: StateDirectory, command: Sequence[str]) -> None:
        host, began = as_label(socket.gethostname()), first.counting_since or first.read_at
        self.name = f"{max(first.key.rank, 0)}-{os.urandom(6).hex()}"
        self.spans = Spans(began)
        self.head = Head(
            *(format.VERSION, first.key.run, first.key.run_id),
            node=digest(os.fsencode(f"{host} {directory.path}"), 8),
            host=host,
            began=began,
            written=first.read_at,
            command=_as_text(command),
        )
        self.news = 0  # This rises with each change that must be written at once.
        self._directory = directory
        self._ranks: dict[int, RankCurves] = {}
        self._values: dict[str, int] = {}

    @property
    def is_running(self) -> bool:
        return any(rank.state == catalog.RUNNING for rank in self.head.ranks)

    @property
    def journal_seconds(self) -> float:
        """The shortest time for which a running rank's journal holds a step."""
        running = (self._ranks.get(rank.key.rank) for rank in self.head.ranks if rank.state == catalog.RUNNING)
        return min((rank.journal_seconds for rank in running if rank), default=math.inf)

    def extend(self, ranks: Sequence[tuple[Snapshot, RankView]], now: float) -> None:
        known = {rank.key.rank: rank for rank in self.head.ranks}
        for snapshot, rank in ranks:
            last = known.get(rank.key.rank)
            # The job's last lines are read after its ranks have ended.
            curves = self._ranks.get(rank.key.rank)
            is_late = bool(
                curves and rank.state != catalog.RUNNING and curves.printed_revision != snapshot.printed_revision
            )
            self.news += is_late
            if (
                not last
                or is_late
                or rank.state == catalog.RUNNING
                or (last.state, last.heartbeat) != (rank.state, rank.heartbeat)
            ):
                self._extend_curves(snapshot, rank)
            if not self.head.rank_command and (not last or last.restarts != rank.restarts):
                self.head = self.head._replace(rank_command=_as_text(read_command(self._directory, rank.key.stem)))
        # A rank that ended early expires before the others, and stays in the record.
        known = {number: rank for number, rank in known.items() if rank.state != catalog.RUNNING}
        known.update((rank.key.rank, rank) for _, rank in ranks)
        signature = signature_of(rank for _, rank in ranks)
        self.news += signature != self.head.signature
        self.head = self.head._replace(ranks=tuple(known.values()), written=now, signature=signature)

    def withdraw_logged_ranks(self) -> None:
        """Drop the running ranks that came from the job's output. The launcher removes those once the job records."""
        ranks = tuple(rank for rank in self.head.ranks if not (rank.from_log and rank.state == catalog.RUNNING))
        self.head = self.head._replace(ranks=ranks)

    def note(self, verdict: Verdict) -> None:
        findings = [entry.finding for entry in verdict.ledger.entries]
        incidents, earlier = _incidents(verdict.ledger), _incidents(self.head.ledger)
        if any(is_open and warns for *_, is_open, warns in incidents - earlier):
            for rank in self._ranks.values():
                rank.keep_latest()
        if verdict.held_back is None:
            told = {label_of(one.finding) for one in self.head.ledger.entries}.difference(self.head.untold)
            untold = tuple(sorted(set(map(label_of, findings)) - told))
        else:
            untold = tuple(sorted(label_of(one) for one in findings if one.identity in verdict.held_back))
        self.news += incidents != earlier or untold != self.head.untold
        # A node that hears it has been judged may end, so by then its trouble must have been told.
        heard = self.head.heard if untold else verdict.heard
        self.head = self.head._replace(ledger=verdict.ledger, heard=heard, untold=untold)

    def curves(self) -> Iterator[tuple[CurveKey, Curve]]:
        for number, rank in self._ranks.items():
            yield from (((number, name), curve) for name, curve in rank.curves.items())

    def _extend_curves(self, snapshot: Snapshot, rank: RankView) -> None:
        number = rank.key.rank
        if number not in self._ranks:
            if number == catalog.COMMAND_RANK or len(self._ranks) >= _MAX_RANKS_WITH_CURVES:
                return
            self._ranks[number] = RankCurves(self.spans)
        self._ranks[number].extend(snapshot, rank, self._values)


def _incidents(ledger: Ledger) -> set[tuple[Any, ...]]:
    """Return, for each finding, the facts whose change must be written at once. Its wording is not among them."""
    findings = (entry.finding for entry in ledger.entries)
    return {(*one.identity, one.severity, one.ranks, one.ended is None, one.reaches()) for one in findings}


def _as_text(words: Sequence[str]) -> str | None:
    return shorten(mask_secrets(as_label(shlex.join(words)), is_command=True), _LONGEST_COMMAND) or None
