"""Follows a run's incidents from one diagnosis to the next, so that each opens once and keeps its evidence."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from otel_train.diagnosis.finding import JOB_ENDED, MOVED_ON, RESTARTED, Finding
from otel_train.model import kinds, thresholds

MAX_ENTRIES = 50

# How much of a run's past each trend needs. With less, as after its own restart, a judge cannot say that one is over.
_PAST_NEEDED = {
    kinds.STRAGGLER: 2.5 * thresholds.STRAGGLER_FINDING_WINDOWS[0],
    kinds.GPU_MEMORY: thresholds.GROWTH_WINDOW * thresholds.GROWTH_WINDOWS,
    kinds.HOST_MEMORY: thresholds.GROWTH_WINDOW * thresholds.GROWTH_WINDOWS,
    kinds.LOSS_SPIKE: thresholds.SPIKE_WINDOW,
    kinds.THROUGHPUT_DROP: thresholds.SETTLING_TIME,
    kinds.RESTART_LOOP: thresholds.SETTLING_TIME,
}
# A trend near its threshold comes and goes, and must stay away for this long to be over.
_TREND_LINGERS = thresholds.MINUTE
# Two readings of one start differ a little, as wall times are worked out from monotonic ones.
_SAME_START = 2.0
_OUTCOMES = {
    kinds.STALL: MOVED_ON,
    kinds.CHECKPOINT_FAILED: "no save is failing now",
    kinds.FAILURE: RESTARTED,
}


class Entry(NamedTuple):
    finding: Finding
    seen: float  # when a diagnosis last changed or confirmed it


class Ledger(NamedTuple):
    entries: tuple[Entry, ...] = ()


class Circumstances(NamedTuple):
    now: float
    is_running: bool
    is_complete: bool
    watched_since: float
    undecided: Collection[str] = ()  # the kinds whose checks failed


def joined(*ledgers: Ledger) -> Ledger:
    """Return what several judges of one run know, with the latest word on each incident."""
    entries = sorted((entry for ledger in ledgers for entry in ledger.entries), key=lambda entry: entry.seen)
    return Ledger(tuple({entry.finding.identity: entry for entry in entries}.values()))


def updated(ledger: Ledger, findings: Sequence[Finding], at: Circumstances) -> Ledger:
    by_number = sorted(ledger.entries, key=lambda entry: entry.finding.number)
    latest = {entry.finding.kind: entry for entry in by_number}
    older = [entry for entry in by_number if entry is not latest[entry.finding.kind]]
    for finding in findings:
        entry = latest.get(finding.kind)
        if entry and _is_same_incident(entry.finding, finding):
            latest[finding.kind] = _continued(entry, finding, at.now)
        else:
            older += [entry] if entry else []
            latest[finding.kind] = Entry(finding._replace(number=entry.finding.number + 1 if entry else 1), at.now)
    for kind in latest.keys() - {finding.kind for finding in findings}:
        if _is_over(latest[kind], at):
            has_moved_on = at.is_running or (at.is_complete and kind == kinds.STALL)
            outcome = _OUTCOMES.get(kind, "it is no longer seen") if has_moved_on else JOB_ENDED
            latest[kind] = Entry(latest[kind].finding._replace(ended=at.now, outcome=outcome, judged_by=None), at.now)
    return Ledger((*_most_worth_keeping(older, MAX_ENTRIES - len(latest)), *latest.values()))


def _is_same_incident(known: Finding, finding: Finding) -> bool:
    if known.ended is None:
        return True
    if finding.ended is not None:
        return finding.since <= known.ended
    return abs(finding.since - known.since) <= _SAME_START


def _continued(entry: Entry, finding: Finding, now: float) -> Entry:
    known = entry.finding
    if finding.ended is not None:
        # A restart wipes the evidence, so what was said while it lasted stays.
        has_changed = known.ended is None
        ended = known._replace(ended=finding.ended, outcome=finding.outcome, judged_by=None)
        return Entry(ended, now) if has_changed else entry
    finding = finding._replace(
        number=known.number,
        since=min(known.since, finding.since),
        severity=known.severity if known.reaches(finding.severity) else finding.severity,
        judged_by=known.judged_by if known.reaches(finding.severity) else None,
        # The steps before a NaN leave the journal soon after it.
        evidence=known.evidence
        if set(finding.evidence) < set(known.evidence) and finding.summary == known.summary
        else finding.evidence,
    )
    is_news = finding != known or finding.kind in _PAST_NEEDED
    return Entry(finding, now) if is_news else entry


def _is_over(entry: Entry, at: Circumstances) -> bool:
    kind = entry.finding.kind
    # Another judge may have read the ranks later than we did.
    if entry.finding.ended is not None or kind in at.undecided or entry.seen > at.now:
        return False
    if kind not in _PAST_NEEDED or not at.is_running:
        return True
    is_inherited = entry.finding.since < at.watched_since
    has_enough_past = not is_inherited or at.now - at.watched_since >= _PAST_NEEDED[kind]
    return has_enough_past and at.now - entry.seen >= _TREND_LINGERS


def _most_worth_keeping(entries: Iterable[Entry], count: int) -> list[Entry]:
    return sorted(entries, key=lambda entry: (entry.finding.reaches(kinds.WARNING), entry.seen), reverse=True)[:count]
