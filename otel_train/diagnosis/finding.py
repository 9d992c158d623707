"""`Finding`: one incident of one run. Its fields are public, as the JSON of `status` and of notifications."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from otel_train.model.kinds import NOTICE, SEVERITIES, STALL, WARNING
from otel_train.store import strict_json

MOVED_ON, JOB_ENDED, RESTARTED = "the job has moved on", "the job ended", "the job was started again"


class Finding(NamedTuple):
    kind: str
    severity: str
    run: str
    run_id: str
    ranks: tuple[int, ...]  # those at fault. It is empty if the evidence singles out none.
    summary: str  # one sentence without its full stop, which names the run, the rank, the step and the cause
    since: float
    where: str | None = None
    evidence: tuple[str, ...] = ()
    advice: str = ""
    step: float | None = None
    ended: float | None = None
    outcome: str | None = None  # how it ended, in a few words
    stacks: Mapping[str, tuple[str, ...]] = {}  # by whose they are, such as "rank 5", with the innermost line first
    follows: str | None = None  # the kind of the finding that explains this one
    muted: bool = False
    number: int = 1  # This counts the run's findings of one kind.
    judged_by: str | None = None  # the other node that has found and notified it

    @property
    def identity(self) -> tuple[str, str, str, int]:
        """What stays the same from the incident's start to its end."""
        return self.run, self.run_id, self.kind, self.number

    @property
    def was_only_a_pause(self) -> bool:
        """Whether this is a silence that the job came out of before it warned, and so is of no interest later."""
        return self.kind == STALL and self.severity == NOTICE and self.outcome == MOVED_ON

    def reaches(self, severity: str = WARNING) -> bool:
        return SEVERITIES.index(self.severity) >= SEVERITIES.index(severity)

    def to_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = strict_json.encode(self)
        return fields
