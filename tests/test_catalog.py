import re
import subprocess
import sys

import pytest
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from prometheus_client import CollectorRegistry, generate_latest

from otel_train import catalog
from tests.support.system import ROOT

METRICS = list(catalog.METRICS.values())


@pytest.mark.parametrize("metric", METRICS, ids=catalog.METRICS)
def test_the_prometheus_name_is_the_stock_exporters(metric):
    registry = CollectorRegistry()
    provider = MeterProvider([PrometheusMetricReader(disable_target_info=True, registry=registry)])
    instrument = getattr(provider.get_meter("test"), f"create_{metric.kind}")(metric.name, metric.unit)
    getattr(instrument, {"gauge": "set", "counter": "add", "histogram": "record"}[metric.kind])(1)

    assert f"# TYPE {metric.prometheus_name} {metric.kind}\n" in generate_latest(registry).decode()
    provider.shutdown()


@pytest.mark.parametrize("metric", METRICS, ids=catalog.METRICS)
def test_names_avoid_every_case_in_which_the_go_translator_differs(metric):
    # It adds _ratio for the unit 1 and _per_second for x/s, moves "total" to the end, and omits a unit that
    # the name holds anywhere (metric_namer.go in prometheus/otlptranslator).
    assert metric.unit in ("", "By", "s", "Cel", "W")
    assert not {"total", "bytes", "seconds", "celsius", "watts", ""} & set(re.split(r"[._]", metric.name))


def test_names_are_unique_and_labels_are_not_prometheus_own():
    declared = [value for value in vars(catalog).values() if isinstance(value, catalog.Metric)]
    labels = {label for metric in METRICS for label in metric.labels}

    assert len({metric.prometheus_name for metric in declared}) == len(declared)
    assert not labels & {"job", "instance", "namespace", "pod", "container", "endpoint", "service"}


def test_the_metrics_page_is_current():
    generated = subprocess.check_output([sys.executable, ROOT / "scripts/metrics_doc.py"], text=True)

    assert (ROOT / "docs/metrics.md").read_text() == generated, "run `make generate`"
