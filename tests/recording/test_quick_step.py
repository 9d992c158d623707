import math
import random

import pytest

from otel_train.recording import rank as rank_module
from otel_train.recording.quick_step import declines


def random_call(chance, step):
    if chance.random() < 0.02:
        return chance.choice([("stage", name) for name in ("training", "evaluating", "training", "tuning")]), {}
    usual = {"loss": chance.gauss(0, 9), "lr": chance.random(), "tokens": 7, "samples": 3.0, "grad_norm": 0.5}
    usual |= {"epoch": step // 50, "values": {"a": chance.random()}, "step": step}
    arguments = {name: value for name, value in usual.items() if chance.random() < 0.9}
    if chance.random() < 0.1:
        odd = [math.nan, math.inf, -1, 10**400, True, "1", 2, {"b": 1.0}, {"a": 2}, {}, step + 9]
        arguments[chance.choice(list(usual))] = chance.choice(odd)
    return ("step",), arguments


@pytest.mark.parametrize("seed", range(8))
def test_quick_steps_give_exactly_what_general_ones_do(start_run, clock, scrape, monkeypatch, seed):
    chance, prepare, quick_steps = random.Random(seed), rank_module.quick_step, []
    options = {
        "model_parallel_size": chance.choice([1, 2]),
        "flops_per_token": chance.choice([None, 5]),
        "peak_flops": 9,
    }
    runs = {name: start_run(name, run_id="a", total_steps=900, **options) for name in ("quick", "general")}

    def only_for_one(rank, *arguments):
        record = prepare(rank, *arguments) if rank is runs["quick"]._rank else declines
        quick_steps.append(rank)
        return record

    monkeypatch.setattr(rank_module, "quick_step", only_for_one)
    for step in range(1, 600):
        clock.advance(chance.choice([0.01] * 30 + [0.2, 0.2, 20]))
        (method, *positional), arguments = random_call(chance, step)
        for run in runs.values():
            getattr(run, method)(*positional, **arguments)
        if step % 100 == 99:
            summaries = [{**run.summary(), "run": None, "memory": None} for run in runs.values()]
            samples = scrape().samples
            served = [
                sorted(
                    str((one.name, {**one.labels, "run": ""}, one.value))
                    for one in samples
                    if one.labels.get("run") == name and "host_memory" not in one.name
                )
                for name in runs
            ]
            assert (str(summaries[0]), served[0]) == (str(summaries[1]), served[1])

    general_steps = [quick_steps.count(run._rank) for run in runs.values()]
    assert general_steps[0] < 0.9 * general_steps[1], "the quick way was hardly taken"
