"""Hands OpenTelemetry metrics to prometheus-client, which does the wire formats.

The stock PrometheusMetricReader takes no producers, hence this reader.
"""

from __future__ import annotations

import itertools
import re
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics import export as otel
from opentelemetry.sdk.resources import Resource
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample
from prometheus_client.utils import floatToGoString

from otel_train import catalog
from otel_train.export.producer import to_otel
from otel_train.store.scanner import Scan


class Exposition(Collector):
    """One scan's metrics, as something that prometheus-client can encode."""

    def __init__(self, families: list[Family]) -> None:
        self._families = families

    def collect(self) -> Iterable[Family]:
        return self._families


class PrometheusReader(otel.MetricReader):
    def __init__(self, resource: Resource) -> None:
        self._producer = _Given()
        self._received: otel.MetricsData | None = None
        self._lock = threading.Lock()
        super().__init__(metric_producers=[self._producer])
        self._provider = MeterProvider([self], resource, shutdown_on_exit=False)

    def expose(self, scan: Scan) -> Exposition:
        # Scanning happens before the SDK is involved, which would turn a failure into an empty, healthy scrape.
        with self._lock:
            self._producer.metrics = to_otel(scan)
            self.collect()
            received, self._received, self._producer.metrics = self._received, None, []
        return Exposition(list(_families(received)) if received else [])

    def _receive_metrics(self, metrics_data: otel.MetricsData, timeout_millis: float = 10_000, **kwargs: Any) -> None:
        self._received = metrics_data

    def shutdown(self, timeout_millis: float = 30_000, **kwargs: Any) -> None:
        """There is nothing to flush."""


class _Given(otel.MetricProducer):
    def __init__(self) -> None:
        self.metrics: list[otel.ScopeMetrics] = []

    def produce(self, timeout_millis: float = 10_000) -> Iterable[otel.ScopeMetrics]:
        return self.metrics


def _families(data: otel.MetricsData) -> Iterator[Family]:
    for resource_metrics in data.resource_metrics:
        yield _target_info(resource_metrics.resource)
        for scope in resource_metrics.scope_metrics:
            yield from map(_family, scope.metrics)


def _target_info(resource: Resource) -> Family:
    family = Family("target", "The exporter's OpenTelemetry resource.", "info")
    labels = {re.sub(r"^\d|\W", "_", name, flags=re.ASCII): str(v) for name, v in resource.attributes.items()}
    family.add_sample("target_info", labels, 1)
    return family


def _family(metric: otel.Metric) -> Family:
    kinds = {otel.Sum: catalog.COUNTER, otel.Histogram: catalog.HISTOGRAM}
    kind = kinds.get(type(metric.data), catalog.GAUGE)
    name = catalog.prometheus_name(metric.name, metric.unit or "", kind)
    family = Family(name.removesuffix("_total") if kind == catalog.COUNTER else name, metric.description or "", kind)
    points: Iterable[Any] = metric.data.data_points
    if kind == catalog.HISTOGRAM:
        family.samples = [sample for point in points for sample in _histogram_samples(name, point)]
    else:
        family.samples = [Sample(name, point.attributes, point.value) for point in points]
    return family


def _histogram_samples(name: str, point: Any) -> Iterator[Sample]:
    bounds = (*map(floatToGoString, point.explicit_bounds), "+Inf")
    for bound, count in zip(bounds, itertools.accumulate(point.bucket_counts), strict=True):
        yield Sample(f"{name}_bucket", {**point.attributes, "le": bound}, count)
    yield Sample(f"{name}_count", point.attributes, point.count)
    yield Sample(f"{name}_sum", point.attributes, point.sum)
