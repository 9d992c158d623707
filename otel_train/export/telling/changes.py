"""Works out what is new about the findings, for every output alike."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from otel_train.diagnosis.finding import Finding
from otel_train.diagnosis.wording import lines_of
from otel_train.model import kinds
from otel_train.model.text import for_terminal

# REVISED means that other ranks are at fault than those that were told.
OPENED, ROSE, REVISED, ENDED = "opened", "rose", "revised", "ended"

# Ranks die or turn NaN within a second or two of each other, and the first that we see may only have followed.
SETTLING_SECONDS = 2.0
_SETTLING_KINDS = (kinds.FAILURE, kinds.LOST, kinds.NONFINITE_LOSS, kinds.NONFINITE_GRADIENTS)
# A finding drops out of sight for a moment if the state directory is deleted.
_REMEMBERED_SECONDS = 600.0


class Change(NamedTuple):
    event: str
    finding: Finding
    time: float

    def lines(self) -> list[str]:
        """Return a headline and its indented details, without control characters."""
        finding = self.finding
        if self.event == ENDED:
            lines = [f"over{f' ({finding.outcome})' if finding.outcome else ''}: {finding.summary}"]
        else:
            label = {OPENED: finding.severity, ROSE: f"now {finding.severity}", REVISED: "correction"}[self.event]
            summary, *details = lines_of(finding)
            lines = [f"{label}: {summary}", *details]
        return [for_terminal(line) for line in lines]

    @property
    def is_for_receivers(self) -> bool:
        """Whether to send this. A correction is only for the terminal, and so is what another node has sent."""
        return self.event != REVISED and not self.finding.judged_by

    @property
    def text(self) -> str:
        return "otel-train: " + "\n".join(self.lines())


@dataclass
class _Known:
    since: float
    last_seen: float
    told: Finding | None = None
    held_since: float | None = None


class Changes:
    def __init__(self) -> None:
        self._known: dict[tuple[str, str, str, int], _Known] = {}
        self._last_update = 0.0

    def is_due(self, now: float) -> bool:
        """Whether a finding that was held back has stood long enough, so that another scan would tell it."""
        return any(
            known.held_since is not None and known.last_seen == self._last_update and _has_settled(known, now)
            for known in self._known.values()
        )

    def held_back(self) -> set[tuple[str, str, str, int]]:
        """Return the identities of the findings that wait to be told for the first time."""
        return {identity for identity, known in self._known.items() if not known.told}

    def update(self, findings: list[Finding], now: float, *, is_last: bool = False) -> list[Change]:
        """Return what has changed since the last call. The last call holds nothing back."""
        changes: list[Change] = []
        for finding in findings:
            known = self._known.get(finding.identity)
            # A run that has expired and starts again numbers its findings anew.
            if not known or (known.last_seen != self._last_update and known.since != finding.since):
                known = self._known[finding.identity] = _Known(finding.since, now)
            known.since, known.last_seen = finding.since, now
            changes += (Change(event, finding, now) for event in _events(known, finding, now, is_last))
        self._known = {key: known for key, known in self._known.items() if now - known.last_seen < _REMEMBERED_SECONDS}
        self._last_update = now
        return changes


def _events(known: _Known, finding: Finding, now: float, is_last: bool) -> Iterator[str]:
    told = known.told
    if told and told.ended is not None:
        return
    event = None
    if not told:
        event = OPENED
    elif not told.reaches(finding.severity):
        event = ROSE
    elif told.ranks != finding.ranks and finding.ended is None:
        event = REVISED
    # An effect waits too, or it would be told before its cause.
    must_settle = finding.kind in _SETTLING_KINDS or finding.follows in _SETTLING_KINDS
    if not is_last and (event == REVISED or (event == OPENED and must_settle)):
        known.held_since = now if known.held_since is None else known.held_since
        if not _has_settled(known, now):
            return
    known.held_since = None
    if event:
        yield event
    if finding.ended is not None:
        yield ENDED
    if event or finding.ended is not None:
        known.told = finding._replace(severity=told.severity) if told and event != ROSE else finding


def _has_settled(known: _Known, now: float) -> bool:
    # The wall clock may have been set back.
    return known.held_since is not None and abs(now - known.held_since) >= SETTLING_SECONDS
