"""The rule file for Prometheus."""

from __future__ import annotations

from typing import Any

from grafana.generator import recording_rules
from grafana.generator.alerts import BY_GROUP
from grafana.generator.alerts.rule import Alert
from grafana.generator.promql import duration


def rule_file() -> dict[str, Any]:
    groups = [(group.name, group.interval, list(map(_alert_rule, alerts))) for group, alerts in BY_GROUP.items()]
    for name, interval, rules in (
        ("otel-train-runs", recording_rules.INTERVAL, recording_rules.RULES),
        ("otel-train-histograms", recording_rules.HISTOGRAM_INTERVAL, recording_rules.HISTOGRAM_RULES),
    ):
        groups.append((name, interval, [{"record": record, "expr": query} for record, query in rules.items()]))
    return {"groups": [{"name": name, "interval": duration(every), "rules": rules} for name, every, rules in groups]}


def _alert_rule(alert: Alert) -> dict[str, Any]:
    return {
        "alert": alert.name,
        "expr": alert.query,
        **({"for": duration(alert.hold)} if alert.hold else {}),
        "labels": {"severity": alert.severity},
        "annotations": alert.annotations,
    }
