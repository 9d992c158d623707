import math

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from otel_train.export import TrainingMetricProducer
from tests.support.metrics import Metrics


def test_our_metrics_join_the_users_own_and_reading_leaves_the_rank_alive(start_run, processes):
    start_run().step(math.nan)
    reader = InMemoryMetricReader(metric_producers=[TrainingMetricProducer()])
    provider = MeterProvider([reader])
    provider.get_meter("mine").create_counter("requests").add(3)

    (resource,) = reader.get_metrics_data().resource_metrics
    points = {metric.name: metric.data.data_points for scope in resource.scope_metrics for metric in scope.metrics}
    assert points["requests"][0].value == 3
    assert math.isnan(points["training.loss"][0].value)
    assert [point.attributes["state"] for point in points["training.rank.state"] if point.value] == ["running"]
    assert Metrics(processes.otel_train("dump").finish()).state() == "running"
    provider.shutdown()


def test_a_forked_worker_produces_no_copy(processes):
    job = processes.python("""
        from otel_train.export import TrainingMetricProducer
        run, producer = Run(), TrainingMetricProducer()
        if os.fork():
            os.wait()
        print(len(producer.produce()), flush=True)
    """)

    assert job.finish().split() == ["0", "1"]
