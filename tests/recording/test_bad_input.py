import decimal
import fractions
import math
import random

import numpy as np
import pytest
import torch

from otel_train import Run
from tests.support.servers import assert_promtool_accepts


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        *[("print_every", value) for value in (-1, 1.5, 10.0, "10", None, True)],
        *[("name", value) for value in ("", " ", 7, "x" * 201)],
        *[("rank", value) for value in (-1, "0", 10**400)],
        *[("flops_per_token", value) for value in (0, math.nan, "6e9", 10**400)],
        *[("directory", value) for value in (7, "", "a\0b")],
        ("run_id", 7),
        ("total_steps", 0),
        ("rate_warmup_steps", -1),
        ("on_nonfinite", "stop"),
        ("serve", "no"),
        ("model_parallel_size", 0),
        ("peak_flops", math.inf),
        ("labels", ["a"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_argument_raises_with_the_remedy_and_leaves_nothing(state, argument, value):
    with pytest.raises(ValueError, match=f"(?s){argument}.*(Pass|must be)"):
        Run(**{argument: value})

    assert not state.exists()


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"job": "a"}, "set by Prometheus. Rename it"),
        ({"namespace": "a"}, "set by Prometheus. Rename it"),
        ({"rank": "a"}, "set by otel_train. Rename it"),
        ({"my-team": "a"}, "Use ASCII letters"),
        ({"team\n": "a"}, "Use ASCII letters"),
        ({"__name__": "a"}, "Use ASCII letters"),
        ({"team": None}, "Pass a number, or text"),
    ],
)
def test_a_label_that_would_clash_or_break_is_refused(labels, message):
    with pytest.raises(ValueError, match=message):
        Run(labels=labels)


class Hostile:
    def __float__(self):
        raise RuntimeError("no")


BAD_VALUES = {
    "text": "1.5",
    "bytes": b"1",
    "numpy text": np.array("1.5"),
    "list": [1.0],
    "many elements": torch.ones(3),
    "no elements": np.ones(0),
    "complex": 1j,
    "complex tensor": torch.tensor(1j),
    "meta tensor": torch.ones((), device="meta"),
    "huge": 10**400,
    "hostile": Hostile(),
}


@pytest.mark.parametrize("bad", BAD_VALUES.values(), ids=BAD_VALUES)
def test_a_bad_value_is_dropped_with_one_warning_and_the_rest_is_kept(run, scrape, warnings, bad):
    for _ in range(3):
        run.step(bad, lr=0.1, tokens=5)

    metrics = scrape()
    assert metrics.value("training_loss", phase="train") is None
    assert (metrics.value("training_learning_rate"), metrics.value("training_tokens_total")) == (0.1, 15)
    assert metrics.dropped() == 3
    (warning,) = warnings()
    assert "Dropped loss" in warning


@pytest.mark.parametrize(
    "good",
    [
        *(np.float16(2), np.float32(2), np.float64(2), np.int64(2), np.array(2.0), np.array([[2]])),
        *(torch.tensor([2.0], requires_grad=True), torch.tensor(2, dtype=torch.bfloat16), torch.tensor(2)),
        *(decimal.Decimal(2), fractions.Fraction(2), 2),
    ],
    ids=repr,
)
@pytest.mark.filterwarnings("error")
def test_any_kind_of_scalar_is_taken(run, scrape, good):
    run.step(good, tokens=good, values={"x": good})

    assert [scrape().value(f"training_{name}") for name in ("loss", "tokens_total", "value")] == [2, 2, 2]


def test_bad_named_values_cost_only_themselves(run, scrape, warnings):
    run.step(1.0, values={"none": None, "text": "good", None: 1, "": 1, "fine": 3, 7: 4})
    run.log([1, 2])

    assert scrape().by("name", "training_value") == {"fine": 3, "7": 4}
    assert scrape().dropped() == 5
    assert any("values['none']: it is None" in warning for warning in warnings())


@pytest.mark.parametrize("bad", [-1, math.nan, math.inf])
def test_counters_take_only_counts(run, scrape, bad):
    run.step(tokens=5, samples=1)
    run.step(tokens=bad, samples=bad, step=bad)

    assert [scrape().value(f"training_{name}") for name in ("tokens_total", "samples_total", "step")] == [5, 1, 2]
    assert scrape().dropped() == 3


def test_too_many_names_cost_one_warning_each_and_never_the_nan(run, scrape, warnings):
    for number in range(600):
        with run.stage(f"stage {number}"):
            run.step(1.0, values={f"value {number}": number}, tokens={f"stream {number}": 1})
            run.log({}, phase=f"phase {number}")
    with run.stage("evaluating"):
        run.step(math.nan)
    run.log({"value 0": -1})

    metrics = scrape()
    assert len(metrics.select("training_value")) == 500
    assert len(metrics.select("training_tokens_total")) == 64
    assert metrics.value("training_value", name="value 0") == -1
    assert metrics.value("training_nonfinite_losses_total", phase="eval") == 1
    assert metrics.dropped("limit") == 100 + (600 - 64) + (600 - 30) + (600 - 6)
    assert len(warnings()) == 4


AWKWARD_TEXT = [
    'a "quoted" name',
    "two\nlines\r",
    "back\\slash\\n",
    "损失 потеря 🔥",
    '"} 1\nfake_metric{a="b',
    "%s {x}",
]


@pytest.mark.parametrize("text", [*AWKWARD_TEXT, "../../etc"])
def test_names_stay_text(start_run, scrape, text):
    def fail():
        with start_run(text, run_id=text, labels={"note": text}) as run:
            run.stage(text)
            run.step(1.0, values={text: 2}, tokens={text: 3})
            raise RuntimeError(text)

    with pytest.raises(RuntimeError):
        fail()

    metrics = scrape()
    assert metrics.value("training_value", run=text, run_id=text, name=text) == 2
    assert metrics.value("training_tokens_total", stream=text) == 3
    assert (
        metrics.value("training_rank_info", note=text) == metrics.value("training_last_failure_info", message=text) == 1
    )
    assert metrics.stage() == text
    assert_promtool_accepts(metrics.text)


def test_what_no_format_can_carry_is_spelled_out(start_run, scrape):
    start_run("caf\udce9\0").step(1.0)

    assert scrape().value("training_step", run="caf\\udce9\\x00") == 1


@pytest.mark.parametrize("seed", range(5))
def test_no_sequence_of_calls_raises_or_spoils_the_scrape(run, clock, scrape, seed):
    rng = random.Random(seed)
    things = [*BAD_VALUES.values(), *AWKWARD_TEXT, None, 0, 1, -1, 1e308, 5e-324, math.nan, True, {}, {"a": 1}]
    arguments = ["loss", "step", "epoch", "lr", "tokens", "samples", "grad_norm", "values", "phase"]
    calls = [
        lambda: run.step(**{name: rng.choice(things) for name in rng.sample(arguments, 3)}),
        lambda: run.log(rng.choice(things), phase=rng.choice(things)),
        lambda: run.stage(rng.choice(things)),
        lambda: run.progress(rng.choice(things), rng.choice(things)),
        lambda: clock.advance(rng.choice([0, 0.001, 45])),
        run.reset_throughput,
        run.summary,
    ]
    for _ in range(1500):
        rng.choice(calls)()

    assert scrape().state() == "running"
    assert_promtool_accepts(scrape().text)
