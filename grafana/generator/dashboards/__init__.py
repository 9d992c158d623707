"""The dashboards: the fleet, one run and one rank."""

from grafana.generator.dashboards import fleet, rank, run

DASHBOARDS = {"fleet": fleet.dashboard, "run": run.dashboard, "rank": rank.dashboard}
