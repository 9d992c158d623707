"""The same rules, on what a follower makes of a log."""

import os
import time

import pytest

from otel_train.diagnosis.diagnose import diagnose
from otel_train.logs.follower import Follower
from otel_train.logs.logbook import LogOptions
from otel_train.store.directory import StateDirectory
from tests.support.cluster import MINUTE, alert


@pytest.fixture
def train(cluster, clock, tmp_path):
    """Prints `line(step)` every 5 s, after what the log holds already."""
    clock.epoch = float(int(time.time()))
    log, options = tmp_path / "job.log", LogOptions(name="gpt", run_id="7", gpu_memory_limit=80 * 2**30)
    follower = Follower([str(log)], StateDirectory(cluster.add_node("a")), options, 900, clock.wall)

    def train(seconds, line=lambda step: "", before=""):
        with log.open("a", buffering=1) as file:
            file.write(before)
            follower.poll()
            for _ in cluster.seconds(seconds, every=5):
                if text := line(cluster.now // 5):
                    file.write(text + "\n")
                    os.utime(log, (clock.wall(),) * 2)
                follower.poll()

    yield train
    follower.close()


def healthy(step):
    return f"step={step} loss=2.0 tokens/s=100"


def test_last_weeks_nan_and_failure_in_a_live_log_are_silent_and_so_is_its_end(cluster, train):
    train(MINUTE, healthy, before="step=5 loss=nan\nMemoryError\nstep=0 loss=2.0\n")
    train(20 * MINUTE, before="Training finished\n")

    cluster.assert_silent()


def test_a_nan_in_a_log_with_no_steps_warns(cluster, train):
    train(35, lambda step: "loss: nan" if step == 4 else "loss: 2.0")

    description = "No other rank had one at an earlier step. This alert ends 10m after the run's last such loss."
    expected = alert("warning", 0, "Rank 0 of gpt (7) had a NaN or infinite loss", f"{description} That rank is on a.")
    cluster.assert_fires("TrainingLossNotFinite", 30, expected)


def trainer(loss, norm):
    return f"{{'loss': {loss}, 'grad_norm': {norm}, 'learning_rate': 1e-05, 'epoch': 0.5}}"


def megatron(step, skipped_for_nan):
    return f" iteration {step * 10}/ 9000 | learning rate: 1E-4 | number of nan iterations: {skipped_for_nan} |"


CASES = {
    "Trainer hides a NaN": (
        lambda step: trainer(2.0, 1.0) if step < 9 else trainer(0.0, "nan"),
        "GradientsNotFinite critical",
    ),
    "Trainer's fp16 warm-up": (lambda step: trainer(2.0, "nan" if step < 20 else 1.0), None),
    "Megatron's fp16 warm-up": (lambda step: megatron(step, 0), None),
    "near the GPU's limit": (lambda step: healthy(step) + " gpu_peak=78GiB", "GpuOomRisk warning"),
    "an OOM": (lambda step: healthy(step) if step < 20 else "MemoryError" * (step == 20), "RankFailed critical"),
    "silence": (lambda step: healthy(step) * (step < 10), "Stalled warning"),
}


@pytest.mark.parametrize(("line", "fired"), CASES.values(), ids=CASES)
def test_a_followed_job_raises_its_alert_and_no_other(cluster, train, line, fired):
    train(7 * MINUTE, line)

    cluster.assert_fired(*[f"Training{fired} 7 0"] * bool(fired))


@pytest.mark.parametrize(
    ("line", "severities"),
    [("epoch: 1 step: {}, loss is 2.0", ["warning"]), ("step={}/9000 loss=2.0", ["warning", "critical"])],
    ids=["no end to show", "short of its total"],
)
def test_silence_is_critical_only_where_the_log_would_show_an_end(cluster, clock, train, line, severities):
    train(18 * MINUTE, lambda step: line.format(step) * (step < 10))

    cluster.assert_fired(*(f"TrainingStalled {severity} 7 0" for severity in severities))
    assert [(one.kind, one.severity) for one in diagnose(cluster.views(), clock.wall())] == [("stall", severities[-1])]


def test_the_nans_that_megatron_drops_from_its_loss_raise_both_alerts(cluster, train):
    train(7 * MINUTE, lambda step: megatron(step, 10))

    cluster.assert_fired("TrainingGradientsNotFinite critical 7 0", "TrainingLossNotFinite warning 7 0")
