"""What a script gives to its loggers, shows in a bar or prints is added to what the hooks know, and only once."""

import sys
import textwrap

import pytest

from tests.support.records import points, recorded

# The hooks see the same steps with this loop as with a real model.
LOOP = """
import torch
weight = torch.nn.Parameter(torch.ones(1))
optimizer = torch.optim.SGD([weight], lr=0.5)
def train(loss=2.0):
    optimizer.zero_grad()
    (weight.sum() * 0 + loss).backward()
    optimizer.step()
"""
WRITER = "from torch.utils.tensorboard import SummaryWriter\nwriter = SummaryWriter('events')\n"


@pytest.fixture
def check(processes, scrape):
    def check(expected, *parts, options=(), env=None):
        job = processes.launch("".join(map(textwrap.dedent, parts)), *options, env=env)
        job.finish()
        assert "otel_train:" not in job.log
        assert scrape().summary(*expected) == pytest.approx(expected)

    return check


def test_hooks_come_before_loggers_and_loggers_before_output(check):
    expected = {
        "steps_total phase=train": 6,
        "loss phase=train": 2,
        "learning_rate": 0.5,
        "gradient_norm": 4,
        "nonfinite_losses_total phase=train": 1,
        "nonfinite_losses_total phase=eval": 1,
        "nonfinite_losses_total phase=test": 1,
        "loss phase=eval": 0.25,
        "value phase=eval name=accuracy": 0.875,
        "value phase=eval name=Accuracy": None,
        "value phase=eval name=f1": 0.5,
        "epoch": 6,
        "progress_ratio": 0.5,
        "tokens_total": 600,
    }
    script = """
        for step in range(6):
            loss, result = (math.nan, math.nan) if step == 0 else (2.0, 0.25)
            writer.add_scalar("loss", loss, step)
            train(loss)
            writer.add_scalar("train/avg_loss", loss + 1, step)
            writer.add_scalar("lr", 9, step)
            writer.add_scalar("charts/grad_norm", torch.tensor(4.0), step)
            writer.add_scalars("Loss", {"val": result}, step)
            writer.add_scalar(tag="val/loss", scalar_value=result)
            writer.add_scalar("val/accuracy", 0.875)
            print(f"epoch {step + 1}/6: loss {loss + 2}, val_loss {result + 2}, val_Accuracy 0.9, val_f1 0.5")
        print("test loss nan", end="")
    """
    check(expected, LOOP, WRITER, script, options=("--total-steps=12", "--tokens-per-step=100"))


def test_printed_results_reach_the_record_up_to_the_last_line(check, tmp_path):
    script = """
        print("eval_interval = 10")
        for step in range(31):
            if step % 10 == 0:
                print(f"step {step}: train loss 1.96, val loss {4 - step / 10}")
            if step < 30:
                train()
                print(f"iter {step}: loss 3.1, time 20ms, mfu 1%")
        late = "sleep 1.5; echo '| end of epoch 1 | time: 3s | valid loss 0.5 | valid ppl 250'"
        os.execvp("sh", ["sh", "-c", late])
    """
    expected = {"loss phase=train": 2, "loss phase=eval": 0.5, "value name=ppl": 250, "value name=interval": None}
    check({**expected, "epoch": 1}, LOOP, script, options=("--records", tmp_path / "records"))

    assert points(recorded(tmp_path / "records"), "eval_loss") == [(0, 4), (10, 3), (20, 2), (30, 1), (30, 0.5)]


def test_a_result_amid_a_flood_and_one_after_it_are_read(check):
    script = """
        train()
        time.sleep(1.5)
        flood = "some words about nothing, 12345\\n" * 50_000
        print(flood, "val_acc: 0.5", flood, "val_loss: 0.25", sep="")
    """
    check({"value name=acc": 0.5, "loss phase=eval": 0.25}, LOOP, script)


def test_a_script_with_its_own_run_gets_nothing_added(check):
    script = """
        from otel_train import Run
        from tqdm import trange
        run = Run()
        for step in trange(5):
            run.step(1.0)
        print("epoch 1/2, val_loss: 0.5")
    """
    check({"step": 5, "loss phase=eval": None, "epoch": None, "progress_ratio": None}, script)


def test_a_jax_loop_gets_its_steps_from_its_logger(check):
    script = """
        import jax.numpy as jnp
        from tqdm import trange
        for step in trange(100):
            if step % 10 == 0:
                writer.add_scalar("train/loss", jnp.float32(math.nan if step == 20 else 1.5).item(), step)
                writer.add_scalar("lr", 0.125, step)
                print(f"step {step} loss {math.nan if step == 20 else 1.5}")
            if step == 50:
                break
    """
    expected = {"step": 50, "steps_total": 6, "loss": 1.5, "nonfinite_losses_total": 1, "first_nonfinite_step": 20}
    check({**expected, "learning_rate": 0.125, "progress_ratio": 50 / 99}, WRITER, script)


def test_adapters_can_be_left_out(check):
    script = """
        from tqdm import trange
        for step in trange(5):
            train()
        writer.add_scalar("val/loss", 0.5)
    """
    expected = {"step": 5, "loss phase=eval": None, "progress_ratio": None}
    check(expected, LOOP, WRITER, script, env={"OTEL_TRAIN_DISABLE": "tensorboard,tqdm"})


def test_the_users_figures_hold_for_a_job_that_is_read_from_its_output(check):
    expected = {"progress_ratio": 0.25, "tokens_per_second": 200}
    check(expected, "print('step 10/20 loss 2 step_time 0.5s')", options=("--total-steps=40", "--tokens-per-step=100"))


def test_the_users_figures_hold_in_an_injected_job(processes, scrape, tmp_path):
    processes.otel_train("inject", tmp_path / "copy").finish()
    env = {"PYTHONPATH": tmp_path / "copy", "OTEL_TRAIN_TOTAL_STEPS": "20", "OTEL_TRAIN_TOKENS_PER_STEP": "8"}
    script = processes.unmodified(LOOP + "from tqdm import trange\nfor _ in trange(5): train()")
    processes.start(sys.executable, script, env=env).finish()

    assert scrape().summary("progress_ratio", "tokens_total") == {"progress_ratio": 0.25, "tokens_total": 40}
