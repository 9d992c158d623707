"""Bars and logged names, with a run that stands in for the launcher's."""

import io
import math
import textwrap

import pytest
import tqdm.std

from otel_train.integrations.ambient import ambient
from otel_train.integrations.loggers import bars, reports
from otel_train.integrations.loggers.tags import tag_of
from otel_train.integrations.loop_adapter import LoopAdapter
from otel_train.recording.process import registry
from otel_train.recording.run import session_of


@pytest.fixture
def launched(run, monkeypatch):
    session_of(run).accept_additions()
    monkeypatch.setattr(ambient, "of_this_thread", lambda: run)
    return run


@pytest.fixture
def play(launched):
    """Runs a script as a module of its own."""
    bars.listen_to_tqdm(tqdm.std)

    class Bar(tqdm.std.tqdm):
        monitor_interval = 0

        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, file=io.StringIO(), **keywords)

    def train(steps=1):
        for _ in range(steps):
            launched.step(1.0)

    yield lambda code: exec(textwrap.dedent(code), {"tqdm": Bar, "train": train, "run": launched})
    registry.undo(registry.TQDM)


BARS = {
    "steps": ("for i in tqdm(range(120)):\n train()\n if i == 29: break", 0.25),
    "hidden": ("for i in tqdm(range(120), disable=True):\n train()\n if i == 29: break", 0.25),
    "enumerated": ("for i, _ in enumerate(tqdm(range(120))):\n train()\n if i == 29: break", 0.25),
    "updated": ("bar = tqdm(range(120))\nfor i in range(30):\n train()\n bar.update()", 0.25),
    "updated first": ("bar = tqdm(total=8)\nfor i in range(4):\n bar.update()\n train(5)", 0.5),
    "tokens": ("bar = tqdm(total=12000)\nfor i in range(30):\n train()\n bar.update(100)", 0.25),
    "accumulated": ("for i in tqdm(range(120)):\n train(i % 4 == 3)\n if i == 59: break", 0.5),
    "resumed": ("run.step(step=50)\nfor i in tqdm(range(50, 100)):\n train()\n if i == 24 + 50: break", 0.75),
    "epochs": ("for e in tqdm(range(12)):\n for i in tqdm(range(7)): train()\n if e == 2: break", 0.25),
    "one of the epochs": (
        "for e in range(9):\n for i in tqdm(range(20)):\n  train()\n  if i == 9: raise EOFError",
        None,
    ),
    "in a function": (
        "def epoch():\n with tqdm(total=9) as bar:\n  for i in range(5): train(); bar.update()\nfor e in (1,): epoch()",
        None,
    ),
    "reset": ("bar = tqdm(total=9)\nfor i in range(5): train(); bar.update()\nbar.reset()", None),
    "uneven files": ("for n in tqdm([3, 9, 4, 7, 7, 1]):\n if n == 1: break\n train(n)", None),
    "preparation": ("for i in tqdm(range(50)): pass\ntrain(10)", None),
    "outlived": ("for i in tqdm(range(10)): train()\ntrain(10)", None),
}


@pytest.mark.parametrize(("code", "progress"), BARS.values(), ids=BARS)
def test_a_bar_gives_the_right_progress_or_none(play, scrape, code, progress):
    play(f"try:\n{textwrap.indent(code, ' ')}\nexcept EOFError: pass")

    assert scrape().value("training_progress_ratio") == progress


def test_a_bar_yields_its_items_and_closes_as_before(play):
    play("""
        bar = tqdm("abcd")
        for letter in bar:
            if letter == "c":
                break
        assert (bar.n, bar.disable, list(tqdm("xy")), list(tqdm(iter("z")))) == (2, True, ["x", "y"], ["z"])
    """)


@pytest.mark.parametrize(
    ("key", "figure"),
    [
        ("Loss/train", ("loss", "train", "")),
        ("losses/loss", ("loss", "train", "")),
        ("metrics/val_loss", ("loss", "eval", "")),
        ("metrics/val/loss", ("loss", "eval", "")),
        ("Accuracy/test", ("value", "test", "Accuracy")),
        ("charts/learning_rate", ("lr", "train", "")),
        ("train/epoch", ("epoch", "train", "")),
        ("losses/value_loss", ("value", "train", "losses/value_loss")),
        ("val/best_loss", ("value", "eval", "best_loss")),
        ("cost", ("value", "train", "cost")),
    ],
)
def test_a_logged_name_has_the_meaning_that_it_has_in_a_log(key, figure):
    assert tag_of(key, "train").figure == figure


def test_a_logger_gives_the_loss_that_the_hooks_do_not_know(launched, scrape):
    for loss in (math.nan, 2.0):
        launched.step()
        for logger in ("wandb", "mlflow"):
            reports.report(logger, {"loss": loss, "avg_loss": 7.0}, None)

    expected = {"loss": 2, "nonfinite_losses_total": 1, "steps_total": 2}
    assert scrape().summary(*expected) == expected


def test_what_is_no_number_or_is_too_much_is_left_out_in_silence(launched, scrape, warnings):
    layers = {f"layer{number}": 1.0 for number in range(1000)}
    reports.report("wandb", {**layers, "text": "1", "list": [1], 5: 1, "big": 10**400, "val": {"f1": 0.5}}, None)

    assert len(scrape().select("training_value", phase="train")) == 100
    assert scrape().value("training_value", phase="eval", name="f1") == 0.5
    assert not warnings()


def test_nothing_is_added_to_a_frameworks_figures(launched, scrape):
    LoopAdapter(launched)._begin(None, with_hooks=False)
    reports.report("wandb", {"val/loss": 1.0}, None)

    assert scrape().value("training_loss", phase="eval") is None


def test_the_users_total_wins_over_a_frameworks(start_run, scrape, monkeypatch):
    monkeypatch.setenv("OTEL_TRAIN_TOTAL_STEPS", "4")
    run = start_run()
    session_of(run).learn(total_steps=100)
    run.step()

    assert scrape().value("training_progress_ratio") == 0.25


def test_a_bad_variable_costs_only_its_figure(start_run, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_TRAIN_TOKENS_PER_STEP", "many")
    start_run().step()

    assert "OTEL_TRAIN_TOKENS_PER_STEP is 'many'" in caplog.text
    caplog.clear()
