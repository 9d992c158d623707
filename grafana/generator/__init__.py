"""Writes the Prometheus rules, Grafana's alert rules and the dashboards. Run `make generate`."""
