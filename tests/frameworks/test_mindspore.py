"""MindSpore's `Model`: followed through its own monitors, and with the callback."""

import json
import math
import re
import textwrap
from statistics import mean

import pytest

from tests.frameworks.support import eventually, failures, program, total, truth

PRELUDE = """
import json, mindspore
from mindspore.train import LossMonitor, TimeMonitor
from otel_train.integrations.mindspore import RunCallback
from tiny_mindspore import Truth, data, model
"""


@pytest.fixture
def train(job, processes):
    return lambda code, **options: job(
        program("mindspore"), processes.script(PRELUDE + textwrap.dedent(code)), **options
    )


@pytest.fixture
def losses(tmp_path):
    return lambda: [record["loss"] for record in truth(tmp_path, phase="train")]


def test_the_monitors_lines_give_mindspores_own_numbers(follow, train, losses, tmp_path):
    exporter = follow("console.log")
    console = train("model().fit(3, data(), data(2), callbacks=[Truth(), LossMonitor(), TimeMonitor()])")
    step_milliseconds = float(re.findall(r"Train epoch time: .* per step time: (\S+) ms", console)[-1])
    evaluation = truth(tmp_path, phase="eval")[-1]

    def check(metrics):
        assert metrics.value("training_epoch") == 3
        assert metrics.value("training_steps_per_second", phase="train") == pytest.approx(1000 / step_milliseconds)
        assert metrics.by("phase", "training_loss") == pytest.approx(
            {"train": losses()[-1], "eval": evaluation["loss"]}
        )
        assert metrics.value("training_value", phase="eval", name="accuracy") == evaluation["accuracy"]
        assert total(metrics, "training_nonfinite_losses_total") == total(metrics, "training_failures_total") == 0

    eventually(exporter, check)


def test_the_abort_on_nan_is_a_nan_and_a_failure(follow, train):
    exporter = follow("console.log")
    train("model().train(2, data(nan_at_step=4), callbacks=[LossMonitor(), TimeMonitor()])", fails=True)

    def check(metrics):
        assert (metrics.state(), failures(metrics)) == ("failed", {"nonfinite": 1})
        assert total(metrics, "training_nonfinite_losses_total") == 1

    eventually(exporter, check)


def test_the_callback_records_training_and_evaluation(train, scrape, losses, tmp_path):
    console = train("model().fit(3, data(), data(2), callbacks=[Truth(), RunCallback(name='tiny', print_every=5)])")

    metrics, evaluation = scrape(), truth(tmp_path, phase="eval")[-1]
    assert metrics.state(run="tiny") == "complete"
    assert [metrics.value(f"training_{name}") for name in ("step", "epoch", "learning_rate")] == [15, 3, 0.125]
    assert metrics.by("phase", "training_steps_total") == {"train": 15, "eval": 3}
    assert metrics.by("phase", "training_loss") == pytest.approx({"train": losses()[-1], "eval": evaluation["loss"]})
    assert metrics.by("name", "training_value", phase="eval") == {"accuracy": evaluation["accuracy"]}
    assert metrics.value("training_stage_time_seconds_total", stage="evaluating") > 0
    assert metrics.value("training_step_duration_seconds_count") == 14
    assert metrics.dropped() == metrics.value("training_restarts_total") == 0
    lines = re.findall(r"step=(\d+) loss=(\S+) .*step_time=[\d.]+ms", console)
    averages = {step: mean(losses()[step - 5 : step]) for step in (5, 10, 15)}
    assert {int(step): float(loss) for step, loss in lines} == pytest.approx(averages, rel=1e-5)


def test_the_callback_prints_nothing_at_interval_0_and_counts_nans_without_stopping(train, scrape, losses):
    console = train("model().train(2, data(nan_at_step=4), callbacks=[Truth(), RunCallback(print_every=0)])")

    metrics = scrape()
    assert "loss=" not in console
    assert (metrics.state(), metrics.value("training_first_nonfinite_step")) == ("complete", 4)
    assert total(metrics, "training_nonfinite_losses_total") == sum(map(math.isnan, losses()))


def test_bad_arguments_are_refused(train):
    console = train("""
        for options in [*({"print_every": bad} for bad in (-1, 1.5, "10", True)), {"run": 10},
                        {"run": Run(), "print_every": 1}]:
            try:
                RunCallback(**options)
            except ValueError as error:
                print("refused:", error)
    """)

    assert console.count("refused: print_every is") == 4
    assert console.count("refused:") == 6


def test_tuples_unreduced_losses_schedules_and_resumes(train, tmp_path):
    train("""
        cases = {
            "tuple": dict(tuple_outputs=True),
            "unreduced": dict(reduction="none"),
            "schedule": dict(learning_rate=[0.1] * 10),
        }
        for name, options in cases.items():
            with Run(name) as run:
                model(**options).train(3, data(), callbacks=[Truth(), RunCallback(run)], initial_epoch=1)
            json.dump(run.summary(), open(f"{name}.json", "w"))
    """)

    for number, name in enumerate(("tuple", "unreduced", "schedule")):
        summary = json.loads((tmp_path / f"{name}.json").read_text())
        assert (summary["step"], summary["num_steps"], summary["values_dropped"]) == (15, 10, 0)
        assert summary["loss"] == pytest.approx(truth(tmp_path)[10 * number + 9]["loss"])
        assert summary["learning_rate"] == (0.125 if name == "unreduced" else None)


def test_one_callback_serves_several_calls(train, scrape, tmp_path):
    train("""
        classifier, callbacks = model(), [Truth(), RunCallback()]
        for epoch in range(2):
            classifier.train(epoch + 1, data(), callbacks=callbacks, initial_epoch=epoch)
            classifier.eval(data(2), callbacks=callbacks)
    """)

    metrics = scrape()
    assert (metrics.state(), metrics.value("training_restarts_total")) == ("complete", 0)
    assert metrics.by("phase", "training_steps_total") == {"train": 10, "eval": 2}
    assert metrics.value("training_loss", phase="eval") == pytest.approx(truth(tmp_path)[-1]["loss"])


@pytest.mark.parametrize(
    "callbacks", ["[RunCallback(on_nonfinite='raise')]", "[RunCallback(), LossMonitor()]"], ids=["ours", "LossMonitor"]
)
def test_a_stop_on_nan_fails_the_rank_even_if_the_script_catches_it(train, scrape, callbacks):
    train(f"""
        try:
            model().train(2, data(nan_at_step=4), callbacks={callbacks})
        except (FloatingPointError, ValueError):
            pass
    """)

    metrics = scrape()
    assert (metrics.value("training_step"), metrics.state(), failures(metrics)) == (4, "failed", {"nonfinite": 1})
    assert total(metrics, "training_nonfinite_losses_total") == 1


def test_training_again_after_a_failure_is_a_restart(train, scrape):
    train("""
        callback = RunCallback(on_nonfinite="raise")
        try:
            model().train(1, data(nan_at_step=4), callbacks=callback)
        except FloatingPointError:
            model().train(1, data(), callbacks=callback)
    """)

    metrics = scrape()
    assert (metrics.value("training_step"), metrics.state(), failures(metrics)) == (5, "complete", {"nonfinite": 1})
    assert metrics.value("training_restarts_total") == 1


def test_an_exception_fails_the_callers_run(train, scrape):
    code = """
        with Run() as run:
            model().fit(2, data(), data(2).map(lambda x: x[:, :2].copy(), "x"), callbacks=[RunCallback(run)])
    """
    train(code, fails=True)

    metrics = scrape()
    assert (metrics.value("training_step"), metrics.state(), failures(metrics)) == (5, "failed", {"exception": 1})
