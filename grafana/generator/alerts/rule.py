"""One alert rule, for either engine."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from grafana.generator import thresholds

WARNING, CRITICAL = "warning", "critical"


class Group(NamedTuple):
    name: str
    interval: int


EVENTS = Group("otel-train-events", thresholds.EVENT_INTERVAL)
STATES = Group("otel-train-states", thresholds.STATE_INTERVAL)
TRENDS = Group("otel-train-trends", thresholds.TREND_INTERVAL)


@dataclass(frozen=True, kw_only=True)
class Alert:
    """`query` gives at most one series for each run, labelled with the rank to look at, and its value is finite.

    The texts are Go templates, in Prometheus's dialect.
    """

    name: str
    severity: str
    query: str
    group: Group
    hold: int = 0
    summary: str
    description: str

    @property
    def annotations(self) -> dict[str, str]:
        runbook = f"{thresholds.RUNBOOK_URL}#{self.name.lower()}"
        return {"summary": self.summary, "description": self.description, "runbook_url": runbook}


WHO = "Rank {{ $labels.rank }} of {{ $labels.run }} ({{ $labels.run_id }})"
