"""The way into OpenTelemetry. Instruments would drop NaN and cap the series; a producer does neither."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from typing import Any

from opentelemetry.sdk.metrics import export as otel
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from otel_train import catalog, settings
from otel_train.catalog import Metric
from otel_train.store.directory import StateDirectory
from otel_train.store.formulas import Buckets
from otel_train.store.scanner import Scan, Scanner
from otel_train.version import __version__

SCOPE = InstrumentationScope("otel_train", __version__)
_STARTED = time.time()
_CUMULATIVE = otel.AggregationTemporality.CUMULATIVE


class TrainingMetricProducer(otel.MetricProducer):
    """The metrics of every rank in a state directory, for a reader's `metric_producers`.

    Args:
        directory: By default the one that `Run` uses.
        retain: For how many seconds an ended rank is still reported.
    """

    def __init__(
        self, directory: str | os.PathLike[str] | None = None, *, retain: float = settings.DEFAULT_RETAIN
    ) -> None:
        self._scanner = Scanner(StateDirectory(directory), retain)
        self._pid = os.getpid()

    def produce(self, timeout_millis: float = 10_000) -> Iterable[otel.ScopeMetrics]:
        # The SDK restarts its periodic reader in every forked data worker, and each would push a copy.
        return to_otel(self._scanner.scan(remove_expired=True)) if os.getpid() == self._pid else []


class ScanProducer(otel.MetricProducer):
    """The metrics of every rank, from the scanner that an exporter shares between its readers."""

    def __init__(self, scanner: Scanner) -> None:
        self._scanner = scanner

    def produce(self, timeout_millis: float = 10_000) -> Iterable[otel.ScopeMetrics]:
        return to_otel(self._scanner.scan())


def to_otel(scan: Scan) -> list[otel.ScopeMetrics]:
    if settings.sdk_disabled():
        return []
    families = _Families(scan.time)
    families.add(catalog.BUILD_INFO, {"version": __version__}, 1.0, scan.time)
    for reason, count in scan.skipped.items():
        families.add(catalog.FILES_SKIPPED, {"reason": reason}, float(count), scan.time)
    for metric, own_labels, value in scan.own_samples:
        families.add(metric, own_labels, value, _STARTED)
    for rank in scan.ranks:
        rank_labels, since = rank.attempt.key.labels, rank.attempt.counting_since
        for (name, labels), sample in rank.samples.items():
            families.add(rank.metrics[name], {**rank_labels, **dict(labels)}, sample, since)
    return [otel.ScopeMetrics(SCOPE, families.metrics(), "")]


class _Families:
    def __init__(self, time: float) -> None:
        self._now = int(time * 1e9)
        self._metrics = dict(catalog.METRICS)
        self._points: dict[str, list[Any]] = {}

    def add(self, metric: Metric, labels: dict[str, str], sample: float | Buckets, since: float) -> None:
        # A file from a later release may hold metrics that we do not know. The first description counts.
        if self._metrics.setdefault(metric.name, metric).kind != metric.kind:
            return
        start = min(int(since * 1e9), self._now)
        point: otel.NumberDataPoint | otel.HistogramDataPoint
        if isinstance(sample, Buckets):
            count = sum(sample.counts)
            point = otel.HistogramDataPoint(
                labels, start, self._now, count, sample.sum, sample.counts, metric.bounds, None, None
            )
        else:
            point = otel.NumberDataPoint(labels, start, self._now, sample)
        self._points.setdefault(metric.name, []).append(point)

    def metrics(self) -> list[otel.Metric]:
        return [
            otel.Metric(name, metric.help, metric.unit, _data(metric.kind, self._points[name]))
            for name, metric in self._metrics.items()
            if name in self._points
        ]


def _data(kind: str, points: list[Any]) -> otel.Gauge | otel.Sum | otel.Histogram:
    if kind == catalog.HISTOGRAM:
        return otel.Histogram(points, _CUMULATIVE)
    return otel.Sum(points, _CUMULATIVE, is_monotonic=True) if kind == catalog.COUNTER else otel.Gauge(points)
