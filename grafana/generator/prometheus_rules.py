"""The rule file for Prometheus."""

from __future__ import annotations

from typing import Any

from grafana.generator import recording_rules
from grafana.generator.alerts import BY_GROUP
from grafana.generator.alerts.rule import Alert, Part
from grafana.generator.promql import duration


def rule_file() -> dict[str, Any]:
    groups = {group: list(map(_rule, rules)) for group, rules in BY_GROUP.items()}
    for group, queries in recording_rules.BY_GROUP.items():
        groups[group] = [{"record": name, "expr": query} for name, query in queries.items()]
    return {
        "groups": [
            {"name": group.name, "interval": duration(group.interval), "rules": rules}
            for group, rules in groups.items()
        ]
    }


def _rule(rule: Alert | Part) -> dict[str, Any]:
    return {"record": rule.name, "expr": rule.query} if isinstance(rule, Part) else _alert_rule(rule)


def _alert_rule(alert: Alert) -> dict[str, Any]:
    return {
        "alert": alert.name,
        "expr": alert.query,
        **({"for": duration(alert.hold)} if alert.hold else {}),
        "labels": {"severity": alert.severity},
        "annotations": alert.annotations,
    }
