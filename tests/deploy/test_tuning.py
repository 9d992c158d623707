"""The chart and `otel-train rules` make the same rules from the same values, and refuse the same mistakes."""

import json
import re
import subprocess

import pytest
import yaml
from click.testing import CliRunner

from otel_train.cli import main
from otel_train.rules import texts, thresholds
from tests.support.kubernetes import CHART, objects_in, only, run
from tests.support.servers import RULE_FILE
from tests.support.system import ROOT

DEFAULTS = thresholds.defaults()
MANUAL = (ROOT / "docs/tuning.md").read_text()
AWKWARD_LABELS = {
    "quotes": 'bob\'s "big" run: #1',
    "template": '{{ $labels.run }} {{{ "\\n" }}',
    "money": "{$HOME ${USER} $$5",
    "placeholder": "<<span 0 1*eventMemory>> docs/runbook.md",
    "number": "007",
    "lines": "größer\n{{ line",
    "switch": "on",
}
EVERY_THRESHOLD = {
    name: f"{thresholds.resolved({}, '15s')[name] * 2:g}s" if isinstance(default, str) else default * 0.95
    for name, default in DEFAULTS.items()
}
TUNINGS = {
    "the manual's example": yaml.safe_load(re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)[0]),
    "a 1 m scrape": {"podMonitor": {"interval": "1m"}},
    "every threshold": {"alerts": {"thresholds": EVERY_THRESHOLD}},
    "all else": {
        "podMonitor": {"interval": "5s"},
        "grafana": {"dataSourceUid": "007"},
        "alerts": {
            "disabled": ["TrainingLossSpike", "TrainingExporterDegraded", "TrainingGpuOomRisk"],
            "thresholds": {
                "idleSteps": 1_000_000,
                "scrapeInterval": None,
                "stallHold": 0,
                "sigtermTie": "5ms",
                "dropShare": "0.285",
                "eventMemory": "1h0.5m",
            },
            "severities": {"TrainingStalled": "warning", "TrainingRankLost": {"critical": "page", "warning": None}},
            "labels": AWKWARD_LABELS,
            "runbookUrl": "https://wiki.example.com/page?a=1&b=%20",
            "grafanaUrl": "https://example.com/grafana/",
        },
    },
}


def by_command(values, *options):
    return CliRunner().invoke(main, ["rules", "-", *options], input=yaml.safe_dump(values))


def by_chart(values, *options):
    return run("helm", "template", "x", CHART, "--values=-", *options, input=yaml.safe_dump(values), check=False)


def written(values, *options):
    result = by_command(values, *options)
    assert result.exit_code == 0, result.output
    return texts.from_yaml(result.stdout)


def rendered(values, *options):
    result = by_chart(values, *options)
    assert result.returncode == 0, result.stderr
    return objects_in(result.stdout)


def alerts_of(document, name=""):
    rules = (rule for group in document["groups"] for rule in group["rules"] if "record" not in rule)
    return [rule for rule in rules if rule.get("alert", rule.get("title")).startswith(name)]


def test_without_values_the_command_writes_the_shipped_files():
    for options, path in (([], RULE_FILE), (["--grafana"], ROOT / "grafana/provisioning/alerting/otel-train.yml")):
        printed = CliRunner().invoke(main, ["rules", *options]).stdout

        assert texts.from_yaml(printed) == texts.from_yaml(path.read_text())
        assert "<<" not in printed


def test_the_charts_own_values_and_the_listed_thresholds_change_nothing():
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    listing = CliRunner().invoke(main, ["rules", "--list-thresholds"]).stdout
    values["alerts"]["thresholds"] = yaml.safe_load(listing)

    assert re.search(r"# TrainingNotLearning.*\nidleSteps: 100\n", listing)
    assert written(values) == texts.from_yaml(RULE_FILE.read_text())


def test_each_threshold_that_makes_a_span_is_listed_as_a_duration():
    spans = " ".join(re.findall(r"<<span .*?>>", texts.template("prometheus") + texts.template("grafana")))

    assert [name for name in re.findall(r"\*(\w+)", spans) if not isinstance(DEFAULTS[name], str)] == []


@pytest.mark.parametrize("values", TUNINGS.values(), ids=TUNINGS)
def test_both_make_the_same_rules_for_prometheus_and_promtool_accepts_them(values, tmp_path):
    rules = written(values)
    (tmp_path / "rules.yml").write_text(texts.as_yaml(rules))

    assert only(rendered(values), "PrometheusRule")["spec"] == rules
    run("promtool", "check", "rules", "--lint=all", "--lint-fatal", tmp_path / "rules.yml")


@pytest.mark.parametrize("tuning", ["every threshold", "all else"])
def test_both_make_the_same_alerts_for_grafana(tuning):
    values = {**TUNINGS[tuning], "alerts": {**TUNINGS[tuning]["alerts"], "engine": "grafana"}}
    objects = rendered(values)
    maps = [one for one in objects if "grafana_alert" in one["metadata"]["labels"]]
    files = [texts.from_yaml(text) for one in maps for text in one["data"].values()]
    expected = written(values, "--grafana")

    groups = {group["name"]: group for file in files for group in file.get("groups", [])}
    assert groups == {group["name"]: group for group in expected["groups"]}
    assert [rule for file in files for rule in file.get("deleteRules", [])] == expected.get("deleteRules", [])
    assert only(objects, "PrometheusRule")["spec"] == written(values)


@pytest.mark.parametrize(
    ("values", "hold"),
    [
        ("alerts: {thresholds: {degradedHold: 1h30m}}", "90m"),
        ("alerts: {thresholds: {degradedHold: 45}}", "45s"),
        ("podMonitor: {interval: 5s}", "2m"),
        ("podMonitor: {interval: 30s}", "135s"),
        ("{podMonitor: {interval: 20s}, alerts: {thresholds: {scrapeInterval: 30s}}}", "135s"),
    ],
)
def test_a_hold_follows_its_threshold_and_a_longer_scrape_interval(values, hold):
    (alert,) = alerts_of(written(yaml.safe_load(values)), "TrainingExporterDegraded")

    assert alert["for"] == hold


def test_every_alert_links_to_the_operators_grafana_and_runbook():
    for alert in alerts_of(written(TUNINGS["all else"])):
        links = alert["annotations"]

        assert links["dashboard_url"].startswith("https://example.com/grafana/d/otel-train-")
        assert links["runbook_url"] == f"https://wiki.example.com/page?a=1&b=%20#{alert['alert'].lower()}"


def test_no_group_need_run_more_often_than_every_30_seconds():
    slower = dict.fromkeys(("eventInterval", "stateInterval", "scrapeInterval"), "30s")
    intervals = {group["interval"] for group in written({"alerts": {"thresholds": slower}})["groups"]}

    assert intervals <= {"30s", "1m", "2m"}


def test_a_disabled_alert_loses_all_its_rules_and_grafana_is_told_to_delete_them():
    values = {"alerts": {"disabled": ["TrainingGpuOomRisk"]}}
    shipped, grafana = written({}, "--grafana"), written(values, "--grafana")

    assert alerts_of(written(values)) == [one for one in alerts_of(written({})) if one["alert"] != "TrainingGpuOomRisk"]
    assert alerts_of(grafana, "TrainingGpuOomRisk") == []
    deleted = [{"orgId": 1, "uid": rule["uid"]} for rule in alerts_of(shipped, "TrainingGpuOomRisk")]
    assert grafana["deleteRules"] == deleted != []


def test_two_rules_that_get_one_severity_still_differ_in_a_label():
    rules = written({"alerts": {"severities": {"TrainingLossNotFinite": "critical"}}})

    assert [rule["labels"] for rule in alerts_of(rules, "TrainingLossNotFinite")] == [
        {"severity": "critical", "default_severity": "warning"},
        {"severity": "critical"},
    ]


def test_prometheus_fires_with_the_labels_as_they_were_written(tmp_path):
    labels = alerts_of(written({"alerts": {"labels": AWKWARD_LABELS}}), "TrainingNotLearning")[0]["labels"]
    rules = {"groups": [{"name": "a", "rules": [{"alert": "A", "expr": "vector(1)", "labels": labels}]}]}
    fired = {
        "eval_time": "0s",
        "alertname": "A",
        "exp_alerts": [{"exp_labels": {**AWKWARD_LABELS, "severity": "warning"}}],
    }
    (tmp_path / "rules.yml").write_text(texts.as_yaml(rules))
    test = {"rule_files": ["rules.yml"], "tests": [{"interval": "1m", "alert_rule_test": [fired]}]}
    (tmp_path / "test.yml").write_text(texts.as_yaml(test))

    run("promtool", "test", "rules", tmp_path / "test.yml")
    # Grafana would take a dollar for an environment variable.
    assert "$" not in json.dumps(labels)


MISTAKES = [
    ("alert: {}", "alert"),
    ("alerts: {disable: [TrainingStalled]}", "disable"),
    ("alerts: {disabled: TrainingStalled}", "disabled"),
    ("alerts: {disabled: [TrainingStall]}", "alerts.disabled has the unknown name TrainingStall\\..*TrainingStalled"),
    ("alerts: {thresholds: {idleStep: 5}}", "alerts.thresholds has the unknown name idleStep\\..*idleSteps"),
    ("alerts: {thresholds: {idleSteps: 0}}", "idleSteps must be a number from 1"),
    ("alerts: {thresholds: {idleSteps: 10m}}", "idleSteps must be a number"),
    ("alerts: {thresholds: {idleSteps: true}}", "idleSteps must be a number"),
    ("alerts: {thresholds: {gpuNearLimit: 90}}", "gpuNearLimit must be a share"),
    ("alerts: {thresholds: {stallHold: -5}}", "stallHold must be a duration"),
    ("alerts: {thresholds: {stallHold: 20 sec}}", "stallHold must be a duration"),
    ("alerts: {thresholds: {spikeWindow: 0}}", "a duration of 0 s from spikeWindow"),
    ("alerts: {thresholds: {scrapeInterval: 61}}", "scrapeInterval must be at most 60s"),
    ("alerts: {severities: {Stalled: info}}", "alerts.severities has the unknown name Stalled"),
    ("alerts: {severities: {TrainingStraggler: {critical: info}}}", "TrainingStraggler has the unknown name critical"),
    ("alerts: {severities: {TrainingStalled: {critical: '{{'}}}", "severities.TrainingStalled"),
    ("alerts: {labels: {cost-center: a}}", "label name of Prometheus.*cost-center"),
    ("alerts: {labels: {severity: a}}", "cannot set severity"),
    (
        "{alerts: {labels: {a_team: ml}}, podMonitor: {podTargetLabels: [a/team]}}",
        "cannot set a_team, which podMonitor",
    ),
    (
        "{alerts: {labels: {team: ml}}, podMonitor: {relabelings: [{targetLabel: team, sourceLabels: [a]}]}}",
        "cannot set team, which podMonitor",
    ),
    ("podMonitor: {podTargetLabels: [run]}", "the label run, which would replace"),
    ("podMonitor: {relabelings: [{targetLabel: rank}]}", "the label rank, which would replace"),
    ("podMonitor: {podTargetLabels: team}", "podTargetLabels"),
    ("alerts: {labels: {team: 7}}", "labels.team"),
    ("alerts: {grafanaUrl: grafana.example.com}", "grafanaUrl"),
    ("alerts: {grafanaUrl: 'https://example.com/?orgId=1'}", "grafanaUrl"),
    ("alerts: {runbookUrl: 'https://example.com/{{'}", "runbookUrl"),
    ("podMonitor: {interval: 1m1s}", "podMonitor.interval must be at most 60s"),
    ("podMonitor: {interval: '30'}", "podMonitor.interval must be a duration such as 30s"),
    ("podMonitor: {intervall: 30s}", "intervall"),
]


@pytest.mark.parametrize(("text", "cause"), MISTAKES)
def test_both_refuse_a_mistake_and_name_it(text, cause):
    command, chart = by_command(yaml.safe_load(text)), by_chart(yaml.safe_load(text))

    assert (command.exit_code, command.stdout, chart.returncode) == (1, "", 1)
    assert re.search(cause, command.stderr)
    assert re.search(cause, chart.stderr)


@pytest.mark.parametrize("monitor", [{"dropMetrics": "*_bucket"}, {"relabelings": [{"action": "drop", "regex": "("}]}])
def test_the_chart_refuses_a_pattern_that_would_stop_all_scraping(monitor):
    chart = by_chart({"podMonitor": monitor})

    assert chart.returncode == 1
    assert "error parsing regexp" in chart.stderr


@pytest.mark.parametrize("content", [b"alerts: [", b"\x80\x81", b"- alerts"])
def test_a_file_that_holds_no_values_gets_an_error_and_no_traceback(content):
    result = CliRunner().invoke(main, ["rules", "-"], input=content)

    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith("Error: The values file ")


def test_the_installed_package_has_the_templates(image, tmp_path):
    printed = subprocess.check_output([*image.entry_point, "rules"], cwd=tmp_path, env={}, text=True)

    assert texts.from_yaml(printed) == texts.from_yaml(RULE_FILE.read_text())
