"""What the dashboards share: variables, links, annotations and the way to JSON."""

from __future__ import annotations

import json
from typing import Any

from grafana_foundation_sdk.builders import dashboard as build
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.common import DataSourceRef

DATA_SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
THIS_RUN = 'run="$run", run_id="$run_id"'
THIS_RANK = f'{THIS_RUN}, rank="$rank"'

_TAG = "otel-train"


def new_dashboard(name: str, description: str, *variables: str) -> build.Dashboard:
    others = build.DashboardLink("Training").type(model.DashboardLinkType.DASHBOARDS).tags([_TAG])
    board = (
        build.Dashboard(f"Training / {name.title()}")
        .uid(f"{_TAG}-{name}")
        .description(description)
        .tags([_TAG])
        .refresh("30s")
        .time("now-1h", "now")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(others.include_vars(True).keep_time(True))
        .with_variable(build.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    )
    for variable in variables:
        board.with_variable(_variable(variable))
    return board


def link_to(name: str, **variables: str) -> list[dict[str, str]]:
    """A link from a table's row or a series. `variables` name the Grafana variable that fills each of the target's."""
    values = {"datasource": "datasource", **variables}
    query = "&".join(f"var-{variable}=${{{source}:percentencode}}" for variable, source in values.items())
    return [{"title": f"Open this {name}", "url": f"/d/{_TAG}-{name}?{query}&${{__url_time_range}}"}]


def marks(name: str, colour: str, timestamp: str) -> build.AnnotationQuery:
    """Marks at the times that a metric holds, so that they are exact and include events before the first scrape."""
    return (
        build.AnnotationQuery()
        .name(name)
        .datasource(DATA_SOURCE)
        .enable(True)
        .icon_color(colour)
        .expr(f"1000 * max(last_over_time({timestamp}[$__rate_interval]))")
        .title_format(name)
        .use_value_for_time(True)
    )


def as_json(board: build.Dashboard) -> dict[str, Any]:
    """The SDK numbers no panels, and adds fields that Grafana's current schema does not have."""
    document: dict[str, Any] = json.loads(JSONEncoder().encode(board.build()))
    for number, panel in enumerate(document["panels"], 1):
        panel["id"] = number
        panel.get("options", {}).pop("footer", None)
    for variable in document["templating"]["list"]:
        for field in ("auto", "auto_count", "auto_min"):
            variable.pop(field, None)
    return document


def _variable(name: str) -> build.QueryVariable:
    label, series = {
        "run": ("Run", "run:training_rank_state:sum"),
        "run_id": ("Run id", 'run:training_rank_state:sum{run="$run"}'),
        "rank": ("Rank", f"training_rank_info{{{THIS_RUN}}}"),
    }[name]
    order = model.VariableSort.NUMERICAL_ASC if name == "rank" else model.VariableSort.ALPHABETICAL_ASC
    return (
        build.QueryVariable(name)
        .label(label)
        .datasource(DATA_SOURCE)
        .query(f"label_values({series}, {name})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(order)
    )
