"""The committed Grafana files, and Grafana's own libraries."""

import json
import subprocess

import yaml

from tests.support.system import ROOT

DASHBOARDS = {path.stem: json.loads(path.read_text()) for path in sorted(ROOT.glob("grafana/dashboards/*.json"))}
ALERT_GROUPS = yaml.safe_load((ROOT / "grafana/provisioning/alerting/otel-train.yml").read_text())["groups"]
GRAFANA_ALERTS = [rule for group in ALERT_GROUPS for rule in group["rules"]]


def panel(dashboard, title, kind=None):
    return next(one for one in dashboard["panels"] if one["title"] == title and kind in (None, one["type"]))


def with_grafana_libraries(script, document):
    command = ["node", ROOT / "tests/grafana/schema" / script]
    result = subprocess.run(command, input=json.dumps(document), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)
