"""A JAX loop becomes a rank through each real logger, in an environment that has no torch."""

import sys

import pytest

from tests.frameworks.support import program

LOOP = """
import jax, jax.numpy as jnp
from tqdm import trange

@jax.jit
def update(weight):
    loss, gradient = jax.value_and_grad(lambda one: (one - 3.0) ** 2)(weight)
    return weight - 0.01 * gradient, loss

weight = jnp.float32(0)
for step in trange(1, 121):
    weight, loss = update(weight)
    log({"train/loss": loss * (math.nan if step == 7 else 1), "lr": 0.01}, step)
    if step % 10 == 0:
        log({"val/loss": 0.5, "val/accuracy": 0.875}, step)
        print(f"epoch {step // 10}, val_loss 0.6")
    if step == 30:
        break
open("loss", "w").write(repr(float(loss)))
"""
WANDB = "import wandb\nrun = wandb.init(mode='offline')\n"
MLFLOW = "import mlflow\nmlflow.set_tracking_uri('sqlite:///mlflow.db')\n"
TENSORBOARD = "import tensorboardX\nwriter = tensorboardX.SummaryWriter('events')\n"
LOGGERS = {
    "wandb.log": WANDB + "def log(data, step): wandb.log(data, step=step)",
    "wandb's Run.log": WANDB + "def log(data, step): run.log({**data, 'global_step': step, 'note': 'text'})",
    "log_metrics": MLFLOW + "def log(data, step): mlflow.log_metrics({k: float(v) for k, v in data.items()}, step)",
    "log_metric": MLFLOW + "def log(data, step): [mlflow.log_metric(k, float(v), step=step) for k, v in data.items()]",
    "add_scalar": TENSORBOARD + "def log(data, step): [writer.add_scalar(*pair, step) for pair in data.items()]",
    "add_scalars": TENSORBOARD + "def log(data, step): writer.add_scalars('metrics', data, step)",
    "two at once": WANDB
    + TENSORBOARD
    + "def log(data, step): wandb.log(data, step); [writer.add_scalar(*pair, step) for pair in data.items()]",
}


@pytest.fixture
def launch(processes, job, monkeypatch):
    for name, value in {"WANDB_MODE": "offline", "MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "1"}.items():
        monkeypatch.setenv(name, value)
    return lambda code: job(sys.executable, "-m", "otel_train", "run", program("loggers"), processes.unmodified(code))


@pytest.mark.parametrize("logger", LOGGERS.values(), ids=LOGGERS)
def test_a_jax_loop_is_recorded_through_its_logger(launch, scrape, tmp_path, logger):
    launch(logger + LOOP)

    expected = {
        "step": 30,
        "steps_total": 30,
        "loss phase=train": float((tmp_path / "loss").read_text()),
        "nonfinite_losses_total": 1,
        "first_nonfinite_step": 7,
        "learning_rate": 0.01,
        "loss phase=eval": 0.5,
        "value phase=eval name=accuracy": 0.875,
        "epoch": 3,
        "progress_ratio": 0.25,
    }
    assert scrape().summary(*expected) == expected


def test_a_script_that_prepares_data_is_no_rank(launch, scanner):
    launch(WANDB + "from tqdm import trange\nfor shard in trange(5): wandb.log({'rows': 9, 'cost': 2, 'val/loss': 1})")

    assert [rank.attempt.from_log for rank in scanner.scan().ranks] == [True]


def test_a_driver_that_logs_its_trials_results_is_no_rank(launch, scrape):
    trial = TENSORBOARD + "for step in range(5): writer.add_scalar('loss', 1.0, step)"
    driver = f"import subprocess\nsubprocess.run([sys.executable, '-c', {trial!r}])\nwriter.add_scalar('loss', 2.0)"
    launch(TENSORBOARD + driver)

    assert scrape().summary("loss", "steps_total") == {"loss": 1, "steps_total": 5}
