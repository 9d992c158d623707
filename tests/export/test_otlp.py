import math
import signal
import socket
import sysconfig
from pathlib import Path

import pytest
import rotel

from otel_train import catalog
from tests.support.metrics import Metrics
from tests.support.otlp import OtlpReceiver, attributes, points
from tests.support.system import free_port, wait_for

PROTOCOLS = ["http/protobuf", "grpc"]
OFTEN = {"OTEL_METRIC_EXPORT_INTERVAL": 200}


@pytest.fixture(params=PROTOCOLS)
def receiver(request):
    receiver = OtlpReceiver(request.param)
    yield receiver
    receiver.close()


@pytest.fixture
def diverged(start_run):
    run = start_run("job", run_id="a", rank=2)
    for loss in run.batches([3.0, 2.0, math.nan]):
        run.step(loss, lr=0.1, tokens=8, values={"F1": math.inf})
    return run


def series(name, labels):
    return name, tuple(sorted((key, text) for key, text in labels.items() if key != "le"))


def pushed_series(pushed):
    return {
        series(catalog.METRICS[name].prometheus_name, attributes(point))
        for name, metric in pushed.items()
        for point in points(metric)
    }


def scraped_series(scraped):
    return {
        series(sample.name.removesuffix("_count"), sample.labels)
        for sample in scraped.samples
        if not sample.name.endswith(("_bucket", "_sum", "target_info"))
    }


def test_a_push_carries_what_a_scrape_does(processes, receiver, diverged):
    settings = {"OTEL_EXPORTER_OTLP_HEADERS": "x-team=asr", "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip"}
    exporter = processes.serve(env={**receiver.environment, **OFTEN, **settings})
    # This waits, because a probe's first result adds a series and can fall between a push and a scrape.
    wait_for(lambda: pushed_series(receiver.metrics()) == scraped_series(Metrics.fetch(exporter.url)))
    scraped, pushed = Metrics.fetch(exporter.url), receiver.metrics()

    (loss,) = pushed["training.loss"].gauge.data_points
    assert math.isnan(loss.as_double)
    assert attributes(loss) == {"run": "job", "run_id": "a", "rank": "2", "phase": "train"}
    assert pushed["training.value"].gauge.data_points[0].as_double == math.inf
    nonfinite = pushed["training.nonfinite_losses"].sum
    assert (nonfinite.is_monotonic, nonfinite.aggregation_temporality) == (True, 2)
    assert {attributes(point)["phase"]: point.as_double for point in nonfinite.data_points} == {"train": 1, "eval": 0}
    (durations,) = pushed["training.step.duration"].histogram.data_points
    assert (durations.count, sum(durations.bucket_counts)) == (3, 3)
    assert durations.sum == scraped.value("training_step_duration_seconds_sum")
    assert tuple(durations.explicit_bounds) == catalog.STEP_DURATION.bounds
    assert receiver.headers["x-team"] == "asr"
    assert receiver.paths <= {"/v1/metrics"}


def test_pushes_and_scrapes_reset_nothing(processes, receiver, diverged):
    exporter = processes.serve(env={**receiver.environment, **OFTEN})
    for pushes in range(1, 4):
        wait_for(lambda pushes=pushes: len(receiver.requests) >= pushes)
        metrics = Metrics.fetch(exporter.url)

        assert metrics.value("training_loss_max", phase="train") == 3
        assert points(receiver.metrics()["training.loss.max"])[0].as_double == 3
        assert metrics.value("training_step_duration_seconds_count") == 3
        assert points(receiver.metrics()["training.step.duration"])[0].count == 3


@pytest.mark.parametrize("interval", ["3600000", "inf"])
def test_the_final_state_is_flushed_on_exit(processes, receiver, interval):
    exporter = processes.serve("--linger=0", env={**receiver.environment, "OTEL_METRIC_EXPORT_INTERVAL": interval})
    processes.python("with Run(): raise MemoryError").finish(1)

    assert exporter.stop(signal.SIGTERM) == 0
    failures = points(receiver.metrics()["training.failures"])
    assert [attributes(point)["reason"] for point in failures if point.as_double] == ["oom"]


@pytest.mark.parametrize("receiver", ["http/protobuf"], indirect=True)
def test_the_resource_names_the_host_and_follows_the_standard_variables(processes, receiver):
    resources = []
    named = {"OTEL_SERVICE_NAME": "trainers", "OTEL_RESOURCE_ATTRIBUTES": "k8s.pod.name=p1", "SLURM_JOB_ID": "4711"}
    for env in ({}, {**named, "SLURM_JOB_USER": "ada"}):
        processes.serve(env={**receiver.environment, **env}).stop(signal.SIGTERM)
        resources.append(receiver.resource())

    assert [resource["service.name"] for resource in resources] == ["otel-train", "trainers"]
    assert [one["service.instance.id"] for one in resources] == [socket.gethostname(), f"{socket.gethostname()}/4711"]
    assert (resources[1]["k8s.pod.name"], resources[1]["user"]) == ("p1", "ada")


@pytest.mark.parametrize("receiver", ["http/protobuf"], indirect=True)
@pytest.mark.parametrize("env", [{"OTEL_METRICS_EXPORTER": "none"}, {"OTEL_SDK_DISABLED": "true"}], ids=str)
def test_the_standard_off_switches_stop_the_push(processes, receiver, diverged, env):
    assert processes.serve("--linger=0", env={**receiver.environment, **env}).stop(signal.SIGTERM) == 0
    assert receiver.requests == []


@pytest.mark.parametrize("receiver", ["http/protobuf"], indirect=True)
def test_a_started_exporter_pushes_too(processes, receiver, autostart_url):
    processes.python("Run().step(2.5)", {**receiver.environment, **OFTEN}).finish()

    assert points(wait_for(lambda: receiver.metrics().get("training.loss")))[0].as_double == 2.5


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("collector", ["dead", "silent"])
def test_a_useless_collector_holds_up_neither_scrapes_nor_exit(processes, diverged, protocol, collector):
    with socket.socket() as endpoint:
        endpoint.bind(("127.0.0.1", 0))
        if collector == "silent":
            endpoint.listen()
        env = {
            "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": f"http://127.0.0.1:{endpoint.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_METRICS_PROTOCOL": protocol,
            # Anything that waited for the collector would wait past this test's deadlines.
            "OTEL_EXPORTER_OTLP_TIMEOUT": 200_000,
            "OTEL_METRIC_EXPORT_INTERVAL": 1,
        }
        exporter = processes.serve("--linger=0", env=env)

        assert {Metrics.fetch(exporter.url).value("training_step") for _ in range(10)} == {3}
        assert exporter.stop(signal.SIGTERM) == 0
    assert "did not take the final state within 4 s" in exporter.log


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_rotel_accepts_the_push_with_its_nan(processes, diverged, tmp_path, protocol):
    ports = {name: free_port() for name in PROTOCOLS}
    agent = processes.start(
        *("sh", "-c", 'exec "$@" >&2', "sh", Path(rotel.__file__).with_name("rotel-agent"), "start"),
        *("--exporter=blackhole", "--debug-log=metrics", "--debug-log-verbosity=detailed"),
        f"--otlp-http-endpoint=127.0.0.1:{ports['http/protobuf']}",
        f"--otlp-grpc-endpoint=127.0.0.1:{ports['grpc']}",
        env={"LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR")},  # it links to libpython
    )
    wait_for(lambda: socket.create_connection(("127.0.0.1", ports[protocol])).close() is None)
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{ports[protocol]}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
    }
    exporter = processes.serve(env={**env, **OFTEN})

    wait_for(lambda: "training.data_wait" in agent.log)
    assert "NaN" in agent.log.partition("training.loss\n")[2].partition("training.loss.average")[0]
    assert len(exporter.log.splitlines()) == 1
