"""The alerts. None needs a recording rule, `up` or a `job` label, so Grafana can run them as they are."""

from grafana.generator.alerts import events, health, memory, stalls, stragglers, trends

ALERTS = (*events.ALERTS, *stalls.ALERTS, *stragglers.ALERTS, *memory.ALERTS, *trends.ALERTS, *health.ALERTS)
BY_GROUP = {alert.group: [other for other in ALERTS if other.group == alert.group] for alert in ALERTS}
