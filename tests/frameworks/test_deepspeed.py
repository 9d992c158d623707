"""The real DeepSpeed on the CPU, under the launcher: alone, and driven by accelerate, Trainer and Lightning."""

import json
import shutil
import sys

import pytest

from tests.frameworks.support import PROGRAMS, program

ONE_RANK = (
    *("RANK=0", "LOCAL_RANK=0", "WORLD_SIZE=1", "MASTER_ADDR=127.0.0.1", "MASTER_PORT=29500"),
    *("GLOO_SOCKET_IFNAME=lo", "DS_ACCELERATOR=cpu", "HF_HUB_OFFLINE=1", "TORCHDYNAMO_DISABLE=1"),
)
LAUNCHER = (sys.executable, "-m", "otel_train", "run", "--")


def zero(stage, **others):
    return {"zero_optimization": {"stage": stage}, **others}


@pytest.fixture
def train(job, tmp_path):
    """Returns the script's own figures, how many updates it skipped, and a digest of its weights."""

    def run(kind="alone", launcher=LAUNCHER, fails=False, **options):
        script = (program("deepspeed"), PROGRAMS / "train_deepspeed.py", kind, json.dumps(options))
        job("env", *ONE_RANK, *launcher, *script, fails=fails)
        return fails or json.loads((tmp_path / "figures.json").read_text())

    return run


CASES = {
    "no ZeRO": ("alone", zero(0)),
    "ZeRO 2 with bf16": ("alone", zero(2, bf16={"enabled": True})),
    "ZeRO 3": ("alone", zero(3)),
    "accelerate": ("with_accelerate", zero(2)),
    "Trainer": ("with_trainer", zero(2)),
    "Lightning": ("with_lightning", zero(2)),
}


@pytest.mark.parametrize(("kind", "config"), CASES.values(), ids=CASES)
def test_the_engines_own_figures_are_exported_once(train, scrape, kind, config):
    figures, *_ = train(kind, config=config)

    metrics = scrape()
    expected = {**figures, "step": 6, "steps_total phase=train": 6, "samples_total phase=train": 48}
    assert metrics.summary(*expected) == pytest.approx(expected, rel=1e-5)
    assert metrics.value("training_last_checkpoint_timestamp_seconds")
    assert (metrics.state(), len(metrics.select("training_rank_info"))) == ("complete", 1)


def test_fp16_gives_the_unscaled_loss_and_the_same_weights_and_its_skipped_updates_are_steps(train, scrape, tmp_path):
    config = zero(1, fp16={"enabled": True, "initial_scale_power": 19, "hysteresis": 1})
    unobserved = train(launcher=(), config=config)
    shutil.rmtree(tmp_path / "saved")
    figures, skipped, _ = observed = train(config=config)

    expected = {**figures, "steps_total phase=train": 6, "nonfinite_losses_total phase=train": 0}
    assert scrape().summary(*expected) == pytest.approx(expected, rel=1e-5)
    assert scrape().value("training_nonfinite_gradients_total") == skipped > 0
    assert observed == unobserved


def test_fp16_without_zero_has_no_norm_and_setting_up_its_optimizer_is_no_step(train, scrape):
    figures, *_ = train(config={"fp16": {"enabled": True, "loss_scale": 128}})

    del figures["gradient_norm"]
    expected = {**figures, "steps_total phase=train": 6}
    assert scrape().value("training_gradient_norm") is None
    assert scrape().summary(*expected) == pytest.approx(expected, rel=1e-5)


def test_a_resume_goes_on_from_the_engines_step(train, scrape):
    train(launcher=(), config=zero(1))
    figures, *_ = train(config=zero(1))

    expected = {**figures, "step": 12, "steps_total phase=train": 6, "samples_total phase=eval": 20}
    assert scrape().summary(*expected) == pytest.approx(expected, rel=1e-5)


def test_a_nan_is_counted_although_the_script_ends_before_its_update(train, scrape):
    train(config=zero(1), nan_at=5, raise_at=5, fails=True)

    expected = {"step": 2, "nonfinite_losses_total phase=train": 1, "first_nonfinite_step": 3}
    assert scrape().summary(*expected) == expected


def test_an_engine_that_takes_turns_gives_a_value_and_a_later_one_gets_a_run(train, scrape):
    train(config=zero(1), critic=True, again=True)

    assert list(scrape().by("run_id", "training_steps_total", phase="train").values()) == [6, 6]
    assert scrape().value("training_value", name="optimizer_1_loss") == 7
