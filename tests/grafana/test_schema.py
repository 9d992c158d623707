import copy
import itertools
import re

import pytest

from tests.support.dashboards import DASHBOARDS, panel, with_grafana_libraries

# A panel of the run dashboard, and the path to a field that is given the value "planted".
PLANTED = [
    (None, "graphTooltip"),
    (None, "templating", "list", 1, "type"),
    ("Step", "options", "reduceOptions", "calcs", 0),
    ("Step", "options", "planted"),
    ("Step", "type"),
    ("GPU memory", "fieldConfig", "defaults", "unit"),
    ("GPU memory", "fieldConfig", "defaults", "custom", "showPoints"),
    ("GPU memory", "fieldConfig", "overrides", 0, "matcher", "id"),
    ("GPU memory", "fieldConfig", "overrides", 0, "properties", 0, "id"),
    ("GPU memory", "fieldConfig", "overrides", 0, "properties", 1, "value"),
    ("Step time", "options", "yAxis", "unit"),
    ("Firing alerts", "transformations", 0, "id"),
]


def test_the_dashboards_pass_grafanas_schema_and_registries():
    assert with_grafana_libraries("check.cjs", list(DASHBOARDS.values())) == [[], [], []]


def test_the_check_finds_planted_errors():
    dashboards = [copy.deepcopy(DASHBOARDS["run"]) for _ in PLANTED]
    for dashboard, (title, *path, field) in zip(dashboards, PLANTED, strict=True):
        place = panel(dashboard, title) if title else dashboard
        for step in path:
            place = place[step]
        place[field] = "planted"

    errors = with_grafana_libraries("check.cjs", dashboards)
    assert [case for case, found in zip(PLANTED, errors, strict=True) if not found] == []


@pytest.mark.parametrize("name", DASHBOARDS)
def test_each_panel_has_a_unit_a_description_and_a_place_of_its_own(name):
    panels = DASHBOARDS[name]["panels"]
    for one in panels:
        assert one["description"].endswith(".")
        assert one["fieldConfig"]["defaults"]["unit"]
        assert one["fieldConfig"]["defaults"].get("custom", {}).get("spanNulls", False) is False
        assert {query["datasource"]["uid"] for query in (one, *one["targets"])} == {"${datasource}"}
    assert len({one["id"] for one in panels}) == len(panels)

    boxes = [one["gridPos"] for one in panels]
    cells = [(box["x"] + x, box["y"] + y) for box in boxes for x in range(box["w"]) for y in range(box["h"])]
    assert sorted(cells) == list(itertools.product(range(24), range(len(cells) // 24)))


def test_links_lead_to_a_dashboard_and_fill_all_its_variables():
    variables = {board["uid"]: {one["name"] for one in board["templating"]["list"]} for board in DASHBOARDS.values()}
    links = re.findall(r"'/d/([\w-]+)\?([^']*)'", str(DASHBOARDS))

    assert {uid for uid, _ in links} == {"otel-train-run", "otel-train-rank"}
    for uid, query in links:
        assert set(re.findall(r"var-(\w+)=", query)) == variables[uid]
