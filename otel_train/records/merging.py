"""Makes one run of a record's chapters, which come from its nodes and from its restarts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from otel_train import catalog
from otel_train.diagnosis.diagnose import causes_first
from otel_train.diagnosis.finding import RESTARTED, Finding
from otel_train.diagnosis.ledger import Entry
from otel_train.model import kinds
from otel_train.records.format import Head
from otel_train.store.view import RankView

UNKNOWN, STOPPED = "unknown", "stopped"
_SAME_MOMENT = 2.0
# A node writes every 5 s while a rank runs.
_OUT_OF_CONTACT_SECONDS = 30.0


class Merged(NamedTuple):
    run: str
    run_id: str
    began: float
    command: str | None
    ranks: list[RankView]  # Each is the latest view. A running one that is out of contact has the state UNKNOWN.
    findings: list[Finding]
    stage_seconds: Mapping[int, Mapping[str, float]]  # by rank, over all attempts

    @property
    def outcome(self) -> str:
        states = {rank.state for rank in self.ranks}
        if catalog.RUNNING in states:
            return catalog.RUNNING
        has_failed = any(one.kind == kinds.FAILURE and one.ended is None for one in self.findings)
        if has_failed or states & {catalog.FAILED, catalog.KILLED}:
            return catalog.FAILED
        return UNKNOWN if UNKNOWN in states else STOPPED if catalog.TERMINATED in states else catalog.COMPLETE


def merged(heads: Sequence[Head], now: float) -> Merged | None:
    """Join the chapters' heads into one run. Returns None if no chapter has a rank."""
    heads = sorted((head for head in heads if head.ranks), key=lambda head: head.written)
    if not heads:
        return None
    views = sorted((rank for head in heads for rank in head.ranks), key=_recency)
    findings = _findings(heads, views)
    commands = [*(head.rank_command for head in heads), *(head.command for head in heads)]
    return Merged(
        heads[-1].run,
        heads[-1].run_id,
        began=min(head.began for head in heads),
        command=next(filter(None, reversed(commands)), None),
        ranks=_latest_ranks(views, findings, now),
        findings=findings,
        stage_seconds=_stage_seconds(views),
    )


def _recency(rank: RankView) -> tuple[float, int, bool, float]:
    return rank.counting_since or 0.0, rank.restarts, rank.state != catalog.RUNNING, rank.read_at


def _latest_ranks(views: Sequence[RankView], findings: Sequence[Finding], now: float) -> list[RankView]:
    lost = {rank for one in findings if one.kind == kinds.LOST and one.ended is None for rank in one.ranks}
    latest = {rank.key.rank: rank for rank in views}
    newest = max(latest.values(), key=lambda rank: rank.started or 0.0)

    def is_left_over(rank: RankView) -> bool:
        """Whether the rank is of an earlier attempt, which had more ranks or whose command failed."""
        has_no_place = rank.key.rank == catalog.COMMAND_RANK or rank.key.rank >= (newest.world_size or 2**31)
        return has_no_place and rank is not newest and rank.heartbeat < (newest.started or 0.0)

    def is_out_of_contact(rank: RankView) -> bool:
        return rank.state == catalog.RUNNING and (now - rank.read_at > _OUT_OF_CONTACT_SECONDS or rank.key.rank in lost)

    ranks = (rank for _, rank in sorted(latest.items()) if not is_left_over(rank))
    return [rank._replace(state=UNKNOWN) if is_out_of_contact(rank) else rank for rank in ranks]


def _findings(heads: Sequence[Head], views: Sequence[RankView]) -> list[Finding]:
    """Return the latest word on each incident. Numbers begin again when a job restarts on other nodes."""
    listings = sorted(((one, head.written) for head in heads for one in head.ledger.entries), key=lambda x: x[0].seen)
    incidents: dict[tuple[str, int], list[tuple[Entry, float]]] = defaultdict(list)
    for entry, listed_at in listings:
        same_number = incidents[entry.finding.kind, entry.finding.number]
        if same_number and entry.finding.since <= same_number[-1][0].seen + _SAME_MOMENT:
            listed_at = max(listed_at, same_number.pop()[1])
        same_number.append((entry, listed_at))
    starts = sorted(rank.started for rank in views if rank.started and rank.key.rank != catalog.COMMAND_RANK)
    findings = []
    for (finding, _), listed_at in (listing for same_number in incidents.values() for listing in same_number):
        restart = next((start for start in starts if start > listed_at), None)
        if finding.ended is None and restart:
            finding = finding._replace(ended=restart, outcome=RESTARTED)
        if kinds.is_known(finding.kind, finding.severity) and not finding.was_only_a_pause:
            findings.append(finding._replace(judged_by=None))
    return causes_first(findings)


def _stage_seconds(views: Sequence[RankView]) -> dict[int, dict[str, float]]:
    """Add up each rank's time in each stage. Its counters begin again if a restart gives it a new file."""
    totals: dict[int, dict[str, float]] = defaultdict(dict)
    for rank in {(rank.key.rank, rank.counting_since): rank for rank in views}.values():
        for stage, seconds in rank.stage_seconds.items():
            totals[rank.key.rank][stage] = totals[rank.key.rank].get(stage, 0.0) + seconds
    return totals
