"""What `helm template` gives. test_kubernetes.py puts it to an API server."""

import json
import os

import pytest
import yaml

from otel_train.version import __version__
from tests.support.dashboards import DASHBOARDS, GRAFANA_ALERTS
from tests.support.kubernetes import CHART, IMAGE, kustomize, objects_in, only, run
from tests.support.servers import RULE_FILE
from tests.support.system import ROOT

GROUPS = yaml.safe_load(RULE_FILE.read_text())["groups"]


def template(*values, chart=CHART, api="v1beta1", check=True):
    policy = f"--api-versions=admissionregistration.k8s.io/{api}/MutatingAdmissionPolicy"
    settings = (f"--set={value}" for value in values)
    return run("helm", "template", "otel-train", chart, "--namespace=monitoring", policy, *settings, check=check)


def render(*values, **options):
    return objects_in(template(IMAGE, *values, **options).stdout)


def loaded_by_grafana(objects, label):
    maps = [one for one in objects if one["kind"] == "ConfigMap" and one["metadata"]["labels"].get(label) == "1"]
    return {name: text for one in maps for name, text in one["data"].items()}


def test_the_packaged_chart_holds_the_rules_and_dashboards_for_kube_prometheus_stack(tmp_path):
    run("helm", "lint", "--strict", CHART)
    run("helm", "package", CHART, "--destination", tmp_path)
    objects = render(chart=tmp_path / f"otel-train-{__version__}.tgz")

    assert only(objects, "PrometheusRule")["spec"]["groups"] == GROUPS
    dashboards = {name: json.loads(text) for name, text in loaded_by_grafana(objects, "grafana_dashboard").items()}
    assert dashboards == {f"otel-train-{name}.json": board for name, board in DASHBOARDS.items()}
    for kind in ("PodMonitor", "PrometheusRule"):
        assert only(objects, kind)["metadata"]["labels"]["release"] == "kube-prometheus-stack"
    assert loaded_by_grafana(objects, "grafana_alert") == {}
    assert f"/otel-train:{__version__}" in str(only(objects, "MutatingAdmissionPolicy"))


def test_the_pod_monitor_selects_the_sidecars_port():
    monitor = only(render(), "PodMonitor")["spec"]
    pod = only(kustomize(ROOT / "examples/kubernetes/indexed-job"), "Job")["spec"]["template"]

    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    (port,) = pod["spec"]["initContainers"][0]["ports"]
    assert monitor["podMetricsEndpoints"] == [{"port": port["name"], "interval": "15s"}]
    assert monitor["namespaceSelector"] == {"any": True}


def test_the_pod_monitor_drops_the_metrics_that_are_named():
    monitor = only(render("podMonitor.dropMetrics=training_.*_bucket"), "PodMonitor")["spec"]

    drop = {"action": "drop", "sourceLabels": ["__name__"], "regex": "training_.*_bucket"}
    assert monitor["podMetricsEndpoints"][0]["metricRelabelings"] == [drop]


def test_the_component_keeps_a_jobs_own_containers_and_comes_last(tmp_path):
    spec = {"containers": [{"name": "main"}, {"name": "board"}], "initContainers": [{"name": "proxy"}]}
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "a"}, "spec": {"template": {"spec": spec}}}
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    component = os.path.relpath(ROOT / "deploy/kustomize", tmp_path)
    (tmp_path / "kustomization.yaml").write_text(json.dumps({"resources": ["job.yaml"], "components": [component]}))

    pod = only(kustomize(tmp_path), "Job")["spec"]["template"]["spec"]
    assert [(one["name"], "env" in one) for one in pod["containers"]] == [("main", True), ("board", False)]
    assert [one["name"] for one in pod["initContainers"]] == ["proxy", "otel-train"]


def test_with_grafana_as_the_engine_prometheus_only_records():
    objects = render("alerts.engine=grafana", "grafana.dataSourceUid=mimir", "alerts.runbookUrl=https://example.com/r")

    recording = [group for group in GROUPS if any(rule.get("record", "").startswith("run:") for rule in group["rules"])]
    assert only(objects, "PrometheusRule")["spec"]["groups"] == recording != []
    (text,) = loaded_by_grafana(objects, "grafana_alert").values()
    rules = [rule for group in yaml.safe_load(text)["groups"] for rule in group["rules"]]
    assert [rule["data"][0]["model"] for rule in rules] == [rule["data"][0]["model"] for rule in GRAFANA_ALERTS]
    assert {rule["data"][0]["datasourceUid"] for rule in rules} == {"mimir"}
    assert {rule["annotations"]["runbook_url"].partition("#")[0] for rule in rules} == {"https://example.com/r"}


def test_the_network_policy_lets_in_prometheus_and_the_other_ranks():
    policy = only(render("networkPolicy.enabled=true", "networkPolicy.namespaces={team}"), "NetworkPolicy")

    prometheus = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}
    assert policy["metadata"]["namespace"] == "team"
    assert policy["spec"]["ingress"] == [
        {"from": [prometheus], "ports": [{"port": 9464}]},
        {"from": [{"podSelector": {}}]},
    ]


def test_a_cluster_without_admission_policies_gets_the_rest_and_needs_no_image():
    kinds = {one["kind"] for one in objects_in(template(api="none").stdout)}

    assert kinds == {"ConfigMap", "PodMonitor", "PrometheusRule"}


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("image.repository=", "Set image.repository"),
        ("alerts.engine=both", "engine"),
        ("sidecar.lingr=5", "lingr"),
        ("sidecar.memory=32Mi", "memory"),
        ("sidecar.runAsUser=0", "runAsUser"),
        ("podMonitor.interval=60s", "interval"),
        ("networkPolicy.enabled=true", "Set networkPolicy.namespaces"),
    ],
)
def test_a_bad_value_is_refused_by_name(value, cause):
    result = template(IMAGE, value, check=False)

    assert result.returncode == 1
    assert cause in result.stderr
