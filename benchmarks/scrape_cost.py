"""The CPU time of one scrape, beside the peers with as many series, and as ranks grow."""

import os
import statistics
import tempfile
import time
from pathlib import Path

ROUNDS = 15


def compare(scrape, other, others_in_a_row=1):
    """The seconds of `scrape`, and its ratio to `other` round by round, since a shared machine's speed drifts."""
    rounds = [(seconds_of(scrape, 1), seconds_of(other, others_in_a_row)) for _ in range(ROUNDS)]
    return statistics.median(mine for mine, _ in rounds), statistics.median(mine / its for mine, its in rounds)


def seconds_of(scrape, times):
    began = time.process_time()
    for _ in range(times):
        scrape()
    return (time.process_time() - began) / times


def ours(folder, ranks):
    from prometheus_client import generate_latest

    from otel_train import Run
    from otel_train.export.prometheus import PrometheusReader
    from otel_train.export.resource import exporter_resource
    from otel_train.store.directory import StateDirectory
    from otel_train.store.scanner import Scanner

    for rank in range(ranks):
        with Run("job", run_id="a", rank=rank, total_steps=99, directory=folder, serve=False) as run:
            for _ in range(5):
                run.step(2.0, lr=0.1, epoch=1, tokens=10, samples=1, grad_norm=1.0, values={"accuracy": 0.5})
    scanner = Scanner(StateDirectory(folder))
    reader = PrometheusReader(exporter_resource(scanner.directory))
    return lambda: generate_latest(reader.expose(scanner.scan()))


def multiprocess_mode(folder, ranks, series):
    from prometheus_client import CollectorRegistry, Gauge, generate_latest, multiprocess, values

    for rank in range(ranks):
        values.ValueClass = values.MultiProcessValue(lambda rank=rank: rank)
        for number in range(series):
            gauge = Gauge(f"gauge{number}", "Help", ["run", "run_id", "rank"], registry=None)
            gauge.labels("job", "a", rank).set(2.5)
    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry, folder)
    return lambda: generate_latest(registry)


def otel_sdk(ranks, series):
    from opentelemetry.exporter.prometheus import PrometheusMetricReader
    from opentelemetry.sdk.metrics import MeterProvider
    from prometheus_client import CollectorRegistry, generate_latest

    registry = CollectorRegistry()
    provider = MeterProvider([PrometheusMetricReader(registry=registry, scope_info_enabled=False)])
    for number in range(series):
        gauge = provider.get_meter("peer").create_gauge(f"gauge{number}")
        for rank in range(ranks):
            gauge.set(2.5, {"run": "job", "run_id": "a", "rank": str(rank)})
    return lambda provider=provider: generate_latest(registry)


def count_series(scrape):
    return sum(not line.startswith(b"#") for line in scrape().splitlines())


def main(folder):
    eight = ours(folder / "8", 8)
    series = count_series(eight) // 8
    peers = {"multiprocess mode": multiprocess_mode(str(folder), 8, series), "OTel SDK": otel_sdk(8, series)}
    assert all(count_series(scrape) // 8 == series for scrape in peers.values())
    for name, peer in peers.items():
        seconds, ratio = compare(eight, peer)
        print(f"8 ranks of {series} series: {seconds * 1000:.1f} ms, {ratio:.2f} of {name}")
    from otel_train.export.exporter import collect_garbage_rarely

    collect_garbage_rarely()
    scrapes = {ranks: ours(folder / str(ranks), ranks) for ranks in (10, 100, 1024)}
    for few, many in ((10, 100), (100, 1024)):
        seconds, ratio = compare(scrapes[many], scrapes[few], others_in_a_row=10)
        growth = ratio * 10 * few / many
        print(f"{many} ranks: {seconds * 1000:.0f} ms, {growth:.1f} times the cost for 10 times the ranks")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        # prometheus-client reads this when it is imported.
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = temporary
        main(Path(temporary))
