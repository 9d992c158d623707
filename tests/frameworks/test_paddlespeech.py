"""PaddleSpeech's punctuation recipe: followed through its logs, and with the extension."""

import json
import math
import re
from statistics import mean

import pytest

from tests.frameworks.support import PROGRAMS, eventually, failures, printed, program, total, truth

PYTHON, RECIPE = program("paddlespeech"), PROGRAMS / "train_paddlespeech.py"


@pytest.fixture
def reported(tmp_path):
    return lambda name, rank=0: [record["value"] for record in truth(tmp_path, rank, name=name)]


def test_two_ranks_logs_give_what_the_recipe_reported(follow, job, reported, tmp_path):
    exporter = follow("exp/worker_*.log", "console.log")
    job(PYTHON, "-m", "paddle.distributed.launch", "--nproc_per_node=2", RECIPE)

    def check(metrics):
        for rank in (0, 1):
            assert metrics.state(rank=rank) == "complete"
            assert metrics.value("training_step", rank=rank) == len(reported("train/loss", rank)) == 15
            loss = metrics.value("training_loss", rank=rank, phase="train")
            assert loss == printed(reported("train/loss", rank)[-1], 6)
            values = metrics.by("name", "training_value", rank=rank, phase="train")
            assert values.get("F1_score") == printed(reported("train/F1_score", rank)[-1], 6)
            log = (tmp_path / f"exp/worker_{rank}.log").read_text()
            costs = {name: float(number) for name, number in re.findall(r"(avg_\w+): ([\d.]+)", log)}
            assert values.get("avg_reader_cost") == costs["avg_reader_cost"]
            assert values.get("avg_batch_cost") == costs["avg_batch_cost"]
            assert metrics.value("training_samples_per_second", rank=rank, phase="train") == costs["avg_ips"]
        assert metrics.by("rank", "training_loss", phase="eval") == {"0": printed(reported("eval/loss")[-1], 6)}
        score = metrics.value("training_value", phase="eval", name="F1_score")
        assert score == printed(reported("eval/F1_score")[-1], 6)
        assert total(metrics, "training_nonfinite_losses_total") == total(metrics, "training_failures_total") == 0

    eventually(exporter, check)


def test_a_nan_in_both_the_workers_log_and_the_console_counts_once(follow, job, reported):
    exporter = follow("exp/worker_*.log", "console.log")
    job(PYTHON, RECIPE, "--fault=nan")
    nans = {phase: sum(map(math.isnan, reported(f"{phase}/loss"))) for phase in ("train", "eval")}
    assert nans["train"]

    def check(metrics):
        assert metrics.value("training_step") == 15
        assert metrics.by("phase", "training_nonfinite_losses_total") == nans
        assert metrics.value("training_first_nonfinite_step") == 7

    eventually(exporter, check)


def test_a_crash_on_the_console_fails_the_rank_once(follow, job):
    exporter = follow("exp/worker_*.log", "console.log")
    job(PYTHON, RECIPE, "--fault=error", fails=True)

    def check(metrics):
        assert (metrics.value("training_step"), metrics.state(), failures(metrics)) == (6, "failed", {"oom": 1})

    eventually(exporter, check)


def test_the_extension_forwards_whatever_is_reported(job, scrape, reported, tmp_path):
    job(PYTHON, RECIPE, '--extension={"name": "punctuation"}')

    metrics = scrape()
    assert metrics.state(run="punctuation") == "complete"
    assert [metrics.value(f"training_{name}") for name in ("step", "epoch", "samples_total")] == [15, 3, 60]
    assert metrics.by("phase", "training_steps_total") == {"train": 15, "eval": 3}
    losses = {"train": reported("train/loss")[-1], "eval": mean(reported("eval/loss")[-3:])}
    assert metrics.by("phase", "training_loss") == pytest.approx(losses)
    assert metrics.value("training_learning_rate") == pytest.approx(0.05 * 0.99**15)
    values = metrics.by("name", "training_value", phase="train")
    assert 0 < values.pop("avg_reader_cost") < values.pop("avg_batch_cost")
    assert values == {"F1_score": reported("train/F1_score")[-1], "a tensor": 2.5, "weighted": 0.25}
    score = mean(reported("eval/F1_score")[-3:])
    assert metrics.by("name", "training_value", phase="eval") == {"F1_score": pytest.approx(score)}
    assert metrics.dropped() > 0
    assert metrics.value("training_stage_time_seconds_total", stage="evaluating") > 0
    assert metrics.value("training_last_checkpoint_timestamp_seconds")
    assert (tmp_path / "exp/checkpoints/snapshot_iter_15.pdz").exists()


def test_the_extension_takes_another_name_for_the_loss(job, scrape, reported):
    job(PYTHON, RECIPE, '--extension={"loss_name": "F1_score"}')

    assert scrape().value("training_loss", phase="train") == reported("train/F1_score")[-1]


def test_the_extension_says_when_it_finds_no_loss(job, scrape):
    console = job(PYTHON, RECIPE, '--extension={"loss_name": "absent"}')

    assert console.count("reported no loss") == 1
    assert not scrape().select("training_loss")


@pytest.mark.parametrize(
    ("fault", "step", "ending", "reasons"),
    [
        ("nan", 7, "failed", {"nonfinite": 1}),
        ("error", 6, "failed", {"oom": 1}),
        ("eval_error", 5, "failed", {"exception": 1}),
        ("interrupt", 6, "terminated", {}),
    ],
)
def test_what_ends_training_ends_the_rank_even_if_the_script_catches_it(job, scrape, fault, step, ending, reasons):
    job(PYTHON, RECIPE, f"--fault={fault}", "--catch", "--extension", json.dumps({"on_nonfinite": "raise"}))

    metrics = scrape()
    assert (metrics.value("training_step"), metrics.state(), failures(metrics)) == (step, ending, reasons)
