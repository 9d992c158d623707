"""Real jobs, scraped by a real Prometheus."""

import json
import math

from tests.support.metrics import Metrics
from tests.support.servers import Prometheus, assert_promtool_accepts
from tests.support.system import ROOT, free_port, wait_for

QUERIES = {
    "step": "training_step",
    "loss": 'training_loss{phase="train"}',
    "lr": "training_learning_rate",
    "grad_norm": "training_gradient_norm",
    "tokens": 'training_tokens_total{phase="train"}',
    "eval_loss": 'training_loss{phase="eval"}',
    "accuracy": 'training_value{name="accuracy", phase="eval"}',
}


def test_promql_returns_what_each_rank_of_the_demo_computed(processes, tmp_path):
    port = free_port()
    prometheus = Prometheus.scraping(processes, tmp_path, port)
    output = processes.otel_train("demo", "--steps=120", "--port", port, "--linger=100", "--results=out").finish()

    assert f"http://127.0.0.1:{port}/metrics" in output
    assert output.count("120/120 complete") == 2

    def last(selector):
        return prometheus.by_rank(f"last_over_time({selector}[5m])")

    wait_for(lambda: last('training_rank_state{state="complete"}') == {0: 1, 1: 1})
    computed = {rank: json.loads((tmp_path / f"out/rank{rank}.json").read_text()) for rank in range(2)}
    assert computed[0]["loss"] != computed[1]["loss"] < 3
    for name, selector in QUERIES.items():
        assert last(selector) == {rank: values[name] for rank, values in computed.items()}, name
    assert last("training_step_duration_seconds_count") == last("training_data_wait_seconds_count") == {0: 120, 1: 120}
    assert last('training_stage{stage="training"}') == last('training_rank_info{world_size="2"}') == {0: 1, 1: 1}
    for rank, seconds in last("training_step_duration_seconds_sum").items():
        # The best recent rate cannot be far below the whole run's, which includes warm-up.
        best = prometheus.by_rank('max_over_time(training_tokens_per_second{phase="train"}[5m])')[rank]
        assert 0.5 < best / (computed[rank]["tokens"] / seconds) < 10


def test_one_nan_and_a_kill_between_two_scrapes_stay_visible_through_a_restart(processes, tmp_path):
    exporter = processes.serve()
    prometheus = Prometheus.scraping(processes, tmp_path, exporter.url.rpartition(":")[2])
    script = """
        run = Run("job", run_id="a")
        for _ in range(6):
            run.step(2.0)
        pause()
        run.step(math.nan)
        signal.raise_signal(signal.SIGKILL)
    """
    jobs = [processes.paused(script, {"RANK": rank, "WORLD_SIZE": 3}) for rank in range(3)]
    wait_for(lambda: prometheus.by_rank('training_nonfinite_losses_total{phase="train"}') == {0: 0, 1: 0, 2: 0})

    def assert_the_nan_and_kill_are_visible():
        assert prometheus.by_rank("training_nonfinite_losses_total > 0") == {2: 1}
        assert prometheus.by_rank("training_first_nonfinite_step") == {2: 7}
        assert prometheus.by_rank('training_failures_total{reason="killed"} > 0') == {2: 1}

    jobs[2].finish(-9)
    assert wait_for(lambda: prometheus.by_rank('training_rank_state{state="killed"} == 1')) == {2: 1}
    assert_the_nan_and_kill_are_visible()
    assert math.isnan(prometheus.by_rank("training_loss * 0 != 0")[2])

    processes.paused(script, {"RANK": 2, "WORLD_SIZE": 3})
    wait_for(lambda: prometheus.by_rank("training_restarts_total > 0") == {2: 1})
    assert_the_nan_and_kill_are_visible()
    assert prometheus.by_rank("training_loss * 0 != 0") == {}
    assert prometheus.by_rank('training_rank_state{state="running"}') == {0: 1, 1: 1, 2: 1}


def test_gpu_memory_and_awkward_names_reach_prometheus_with_no_label_renamed(processes, tmp_path):
    name = 'a "run"\nwith\\ 损失'
    script = f"""
        from tests.support.fake_torch import GB, Device, FakeTorch
        rank = int(os.environ["RANK"])
        cuda = FakeTorch(Device(80 * GB, "a"), Device(80 * GB, "b")).install().cuda
        cuda.set_device(rank).use((rank + 1) * GB)
        Run({name!r}, labels={{"team": "asr"}}).step(1.0)
    """
    exporter = processes.serve()
    prometheus = Prometheus.scraping(processes, tmp_path, exporter.url.rpartition(":")[2])
    processes.torchrun(script, "--nproc-per-node=2", env={"PYTHONPATH": ROOT}).finish()

    query = f"training_gpu_memory_allocated_bytes{{run={json.dumps(name)}}}"
    wait_for(lambda: prometheus.by_rank(query) == {0: 1e9, 1: 2e9})
    labels = {label for series in prometheus.query('{job="training"}') for label in series["metric"]}
    assert "team" in labels
    assert not [label for label in labels if label.startswith("exported_")]
    assert_promtool_accepts(Metrics.fetch(exporter.url).text)
