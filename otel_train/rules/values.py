"""Reads the chart's values that concern the rules, and refuses those that the chart refuses."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from otel_train import catalog
from otel_train.rules import thresholds
from otel_train.rules.placeholders import BadValueError
from otel_train.rules.texts import from_yaml, template

_SECTIONS = "alerts global grafana image injection networkPolicy operatorLabels podMonitor prometheusRule sidecar"
_KEYS = {
    "alerts": "disabled engine grafanaUrl labels runbookUrl severities thresholds",
    "grafana": "alertLabels dashboardLabels dashboards dataSourceUid",
    "podMonitor": "dropMetrics enabled interval namespaces podTargetLabels relabelings",
}
# Routes, inhibition and the runbook depend on these.
_OWN_LABELS = "alertname default_severity instance namespace node pod rank reason run run_id severity"
_URL = r"""(https?://[^\s#$'"{}\\]+)?"""


@dataclass(frozen=True, kw_only=True)
class Values:
    engine: str
    disabled: frozenset[str]
    thresholds: Mapping[str, float]
    severities: Mapping[tuple[str, str], str]  # by the alert's name and its rule's default severity
    labels: Mapping[str, str]
    runbook_url: str
    grafana_url: str
    data_source_uid: str


def read_values(document: object) -> Values:
    sections = _mapping("The values file", document, _SECTIONS.split())
    alerts, grafana, monitor = (_mapping(name, sections.get(name), keys.split()) for name, keys in _KEYS.items())
    known = _default_severities()
    given = _mapping("alerts.thresholds", alerts.get("thresholds"), thresholds.defaults())
    url = "an http or https URL without spaces, quotes, braces, $ or #"
    return Values(
        engine=_text("alerts.engine", alerts.get("engine", "prometheus"), "prometheus|grafana|none"),
        disabled=_disabled(alerts.get("disabled", []), known),
        thresholds=thresholds.resolved(given, monitor.get("interval", "15s")),
        severities=_severities(alerts.get("severities"), known),
        labels=_labels(alerts.get("labels"), _target_labels(monitor)),
        runbook_url=_text("alerts.runbookUrl", alerts.get("runbookUrl", ""), _URL, url),
        grafana_url=_text("alerts.grafanaUrl", alerts.get("grafanaUrl", ""), rf"(?!.*\?){_URL}", f"{url}, or a query"),
        data_source_uid=_text("grafana.dataSourceUid", grafana.get("dataSourceUid", "prometheus"), r"[\w-]+", "a uid"),
    )


def _default_severities() -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for group in from_yaml(template("prometheus"))["groups"]:
        for rule in filter(lambda rule: "alert" in rule, group["rules"]):
            found.setdefault(rule["alert"], []).append(rule["labels"]["severity"])
    return found


def _disabled(names: object, known: Collection[str]) -> frozenset[str]:
    if not isinstance(names, list):
        raise BadValueError("alerts.disabled must be a list of names, such as [TrainingLossSpike].")
    for name in names:
        _require_known("alerts.disabled", str(name), known)
    return frozenset(names)


def _severities(given: object, known: Mapping[str, list[str]]) -> dict[tuple[str, str], str]:
    severities = {}
    for name, change in _mapping("alerts.severities", given, known).items():
        place = f"alerts.severities.{name}"
        by_rule = change if isinstance(change, dict) else dict.fromkeys(known[name], change)
        for default, severity in _mapping(place, by_rule, known[name]).items():
            severities[name, default] = _text(place, severity, r"[\w-]+", "one word, such as warning")
    return severities


def _target_labels(monitor: Mapping[str, Any]) -> set[str]:
    pod_labels, relabelings = monitor.get("podTargetLabels", []), monitor.get("relabelings", [])
    if not isinstance(pod_labels, list):
        raise BadValueError("podMonitor.podTargetLabels must be a list of pod labels, such as [team].")
    if not isinstance(relabelings, list):
        raise BadValueError("podMonitor.relabelings must be a list of relabelings.")
    relabeled = (_mapping("Each of podMonitor.relabelings", one).get("targetLabel", "") for one in relabelings)
    names = {re.sub(r"\W", "_", str(name)) for name in (*pod_labels, *relabeled)}
    if taken := sorted(names & set(catalog.RANK_LABELS)):
        raise BadValueError(
            f"podMonitor cannot give targets the label {taken[0]}, which would replace the ranks' own. "
            "Copy it to another name with podMonitor.relabelings."
        )
    return names


def _labels(given: object, of_targets: Collection[str]) -> dict[str, str]:
    labels = _mapping("alerts.labels", given)
    for name, value in labels.items():
        _text("A name in alerts.labels", name, r"(?!__)[A-Za-z_]\w*", "a label name of Prometheus, such as cost_center")
        if name in _OWN_LABELS.split():
            raise BadValueError(f"alerts.labels cannot set {name}, which the alerts set themselves.")
        if name in of_targets:
            raise BadValueError(f"alerts.labels cannot set {name}, which podMonitor gives to each target.")
        _text(f"alerts.labels.{name}", value, r"(?s).*", "text in quotes")
    return labels


def _mapping(place: str, given: object, known: Collection[str] | None = None) -> dict[str, Any]:
    """Return `given` without its null entries, which mean the default."""
    if not isinstance(given, dict | None):
        raise BadValueError(f"{place} must be a mapping of names to values.")
    if known is not None:
        for name in given or {}:
            _require_known(place, str(name), known)
    return {name: value for name, value in (given or {}).items() if value is not None}


def _require_known(place: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
        hint = f"Did you mean {close[0]}?" if close else f"The names are {', '.join(sorted(known))}."
        raise BadValueError(f"{place} has the unknown name {name}. {hint}")


def _text(place: str, given: object, pattern: str, wanted: str = "") -> str:
    if not (isinstance(given, str) and re.fullmatch(pattern, given, re.ASCII)):
        raise BadValueError(f"{place} must be {wanted or pattern.replace('|', ' or ')}, not {given}.")
    return given
