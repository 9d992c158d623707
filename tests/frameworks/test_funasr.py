"""FunASR's two trainers on two ranks, followed through the console that they share."""

import math
import sys

import pytest

from tests.frameworks.support import PROGRAMS, eventually, failures, printed, program, total, truth

SETTINGS = {
    "model": "Tiny",
    "model_conf.unused": 0,
    "device": "cpu",
    "backend": "gloo",
    "disable_update": "true",
    "ncpu": 1,
    "output_dir": "exp",
    "dataset_conf.dataloader": "Tiny",
    "train_conf.max_epoch": 2,
    "train_conf.log_interval": 1,
    "optim_conf.lr": 0.05,
    "scheduler_conf.warmup_steps": 5,
}
RANK_0_MEMORY_GIB = {"allocated": 1.5, "allocated_peak": 2.25, "reserved": 3.0, "reserved_peak": 4.125}


@pytest.fixture
def train(job):
    def run(entry, fault="none", launcher=(), **options):
        torchrun = (program("funasr"), "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")
        overrides = (f"++{name}={value}" for name, value in SETTINGS.items())
        return job(*launcher, *torchrun, PROGRAMS / "train_funasr.py", entry, fault, *overrides, **options)

    return run


@pytest.mark.parametrize("entry", ["train_ds", "train"])
def test_each_ranks_numbers_are_the_trainers_own(follow, train, tmp_path, entry):
    exporter = follow("console.log")
    train(entry)

    def check(metrics):
        for rank in (0, 1):
            last = truth(tmp_path, rank, tag="train")[-1]
            assert metrics.value("training_step", rank=rank, run="real") == last["step"] == 20
            assert metrics.state(rank=rank) == "complete"
            assert metrics.value("training_value", rank=rank, phase="train", name="data_slice") == 1
            assert metrics.value("training_epoch", rank=rank) == last["epoch"]
            assert metrics.value("training_learning_rate", rank=rank) == pytest.approx(last["lr"], rel=1e-3)
            for name, size in RANK_0_MEMORY_GIB.items():
                assert metrics.value(f"training_gpu_memory_{name}_bytes", rank=rank) == size * (rank + 1) * 2**30
            for tag, phase in (("train", "train"), ("val", "eval")):
                last = truth(tmp_path, rank, tag=tag)[-1]
                assert metrics.value("training_loss", rank=rank, phase=phase) == printed(last["loss"], 3)
                values = metrics.by("name", "training_value", rank=rank, phase=phase)
                expected = {**last["stats"], **{name: last[name] for name in ("loss_avg_slice", "acc_avg_slice")}}
                del expected["loss"]
                assert {name: values.get(name) for name in expected} == printed(expected, 3)
                assert values.get("ppl_avg_slice") == pytest.approx(math.exp(last["loss_avg_slice"]), rel=1e-3)
        assert total(metrics, "training_nonfinite_losses_total") == total(metrics, "training_failures_total") == 0

    eventually(exporter, check)


@pytest.mark.parametrize("entry", ["train_ds", "train"])
def test_the_launchers_hooks_give_the_trainers_own_numbers(train, scrape, tmp_path, entry):
    train(entry, launcher=(sys.executable, "-m", "otel_train", "run"))

    metrics = scrape()
    for rank in (0, 1):
        last = truth(tmp_path, rank, tag="train")[-1]
        assert metrics.value("training_steps_total", rank=rank, phase="train") == last["step"] == 20
        assert metrics.value("training_loss", rank=rank, phase="train") == pytest.approx(last["stats"]["loss"])
        assert metrics.value("training_gradient_norm", rank=rank) > 0
        assert metrics.value("training_stage_time_seconds_total", rank=rank, stage="evaluating") > 0
        assert metrics.value("training_section_time_seconds_total", rank=rank, section="compute") > 0
        assert metrics.state(rank=rank) == "complete"
    assert metrics.value("training_last_checkpoint_timestamp_seconds", rank=0)
    assert len(metrics.select("training_rank_info")) == 2


def test_one_ranks_single_nan_is_counted_once_and_on_that_rank(follow, train):
    exporter = follow("console.log")
    train("train_ds", "nan")

    def check(metrics):
        assert metrics.by("rank", "training_step") == {"0": 20, "1": 20}
        assert metrics.by("rank", "training_nonfinite_losses_total", phase="train") == {"0": 0, "1": 1}
        assert metrics.value("training_first_nonfinite_step", rank=1) == 7

    eventually(exporter, check)


def test_the_rank_that_runs_out_of_memory_has_failed(follow, train):
    exporter = follow("console.log")
    train("train_ds", "oom", fails=True)

    def check(metrics):
        assert (metrics.state(rank=1), failures(metrics, rank=1)) == ("failed", {"oom": 1})
        assert "oom" not in failures(metrics, rank=0)

    eventually(exporter, check)
