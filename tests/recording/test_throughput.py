import random

import numpy as np
import pytest
import torch


@pytest.fixture
def train(clock):
    def train(run, steps, seconds, **values):
        for _ in range(steps):
            clock.advance(seconds)
            run.step(1.0, **values)

    return train


def token_rate(metrics, phase="train"):
    return metrics.value("training_tokens_per_second", phase=phase)


@pytest.mark.parametrize("wrap", [lambda number: number, np.array, torch.tensor], ids=["python", "numpy", "torch"])
def test_the_summary_agrees_with_opennmt_training_stats(start_run, clock, wrap):
    run = start_run(rate_warmup_steps=2)

    def step(source, target, number, loss):
        clock.advance(2)
        run.step(wrap(loss), step=wrap(number), lr=wrap(1.0), tokens={"source": wrap(source), "target": wrap(target)})

    def fields(*names):
        return [run.summary()[name] for name in names]

    step(24, 23, 5, 9.8)
    step(10, 8, 10, 9.6)
    assert fields("learning_rate", "step", "loss") == pytest.approx([1.0, 10, 9.6])
    assert fields("steps_per_second", "tokens_per_second") == [0, {"source": 0, "target": 0}]

    step(14, 21, 15, 9.4)
    assert fields("steps_per_second", "tokens_per_second") == [2.5, {"source": 7, "target": 10.5}]

    run.reset_throughput()
    assert fields("steps_per_second", "tokens_per_second") == [0, {"source": 0, "target": 0}]
    assert fields("step", "loss", "average_loss", "num_steps") == pytest.approx([15, 9.4, 9.6, 3])


def test_warm_up_has_no_exported_rate_and_stays_out_of_later_ones(run, train, scrape):
    train(run, 2, 10, tokens=100)
    assert token_rate(scrape()) is None

    train(run, 4, 0.5, tokens=100, samples=3)
    metrics = scrape()
    assert token_rate(metrics) == 200
    assert metrics.value("training_samples_per_second", phase="train") == 6
    assert metrics.value("training_steps_per_second", phase="train") == 2
    assert metrics.value("training_tokens_total", phase="train") == 600


def test_a_reset_restarts_the_summarys_clock_and_spares_the_exported_metrics(run, train, clock, scrape):
    train(run, 5, 1, tokens=10)
    clock.advance(0.5)
    run.reset_throughput()
    train(run, 1, 0.5, tokens=10)

    assert (run.summary()["tokens_per_second"], token_rate(scrape())) == (20, 10)
    assert scrape().value("training_step_duration_seconds_sum") == 5


@pytest.mark.parametrize("warmup", [0, 1, 2])
@pytest.mark.parametrize(
    "numbers",
    [range(500_000, 500_006), [1, 2, 3, 500_000, 500_001], [1, 2, 3, 40, 41], [0, 100_000, 100_001], [7, 8, 9, 1, 2]],
    ids=["resume", "resume after trial steps", "short leap", "resume after step 0", "rollback"],
)
def test_a_jump_in_the_step_number_is_not_work(start_run, train, scrape, warmup, numbers):
    run = start_run(rate_warmup_steps=warmup, total_steps=600_000)
    for number in numbers:
        train(run, 1, 0.5, step=number)

    assert run.summary()["steps_per_second"] == 2
    assert scrape().value("training_steps_per_second", phase="train") == 2
    assert scrape().value("training_eta_seconds") == (600_000 - numbers[-1]) / 2


def test_one_call_may_stand_for_many_steps(start_run, train, scrape):
    run = start_run()
    for number, seconds in [(1, 90), (500, 49.9), (1000, 50), (1500, 50)]:
        train(run, 1, seconds, step=number)

    metrics = scrape()
    assert metrics.value("training_steps_per_second", phase="train") == pytest.approx(10)
    assert metrics.value("training_step_duration_seconds_sum") == pytest.approx(0.2)


def test_micro_batches_that_share_a_step_number_count_as_one_step(run, train, scrape):
    for number in range(1, 6):
        train(run, 4, 0.25, step=number, tokens=10)

    assert scrape().value("training_steps_per_second", phase="train") == pytest.approx(1, rel=0.15)
    assert token_rate(scrape()) == 40


def test_evaluation_and_checkpoints_do_not_distort_rates(run, train, clock, scrape):
    train(run, 10, 0.5, tokens=100)
    clock.advance(0.25)
    with run.stage("evaluating"):
        train(run, 10, 0.125, tokens=1000)
    with run.stage("checkpointing"):
        clock.advance(10)
        assert token_rate(scrape()) == run.summary()["tokens_per_second"] == 200
    train(run, 1, 0.25, tokens=100)

    metrics = scrape()
    assert (token_rate(metrics), token_rate(metrics, "eval")) == (200, 8000)
    assert run.summary()["tokens_per_second"] == 200
    assert metrics.value("training_step_duration_seconds_sum") == 5


def test_rates_fall_when_steps_stop_and_reach_zero(start_run, train, clock, scrape):
    run = start_run(total_steps=100)
    train(run, 12, 1, tokens=10)
    clock.advance(11)
    assert token_rate(scrape()) == 5

    clock.advance(60)
    assert token_rate(scrape()) == 0
    assert scrape().value("training_eta_seconds") is None


def test_slow_steps_give_a_level_rate(run, train, clock, scrape):
    train(run, 4, 200, tokens=1000)
    for _ in range(4):
        clock.advance(50)
        assert token_rate(scrape()) == 5


def test_a_rank_that_ended_in_another_stage_does_not_keep_its_rate(run, train, clock, scrape):
    train(run, 5, 1, tokens=10)
    run.stage("checkpointing")
    run.close()
    clock.advance(120)

    assert token_rate(scrape()) == 0


@pytest.mark.parametrize("seed", range(10))
def test_a_steady_rate_is_exact_whatever_interrupts_it(start_run, train, clock, scrape, seed):
    rng = random.Random(seed)
    run = start_run()
    train(run, 3, 1, tokens=100)
    for _ in range(100):
        seconds = rng.choice([0.01, 1, 20, 100])
        if rng.random() < 0.3:
            with run.stage(rng.choice(["evaluating", "checkpointing", "sampling"])):
                clock.advance(seconds)
        else:
            train(run, 1, seconds, tokens=100 * seconds)

    assert token_rate(scrape()) == pytest.approx(100)
    assert run.summary()["tokens_per_second"] == pytest.approx(100)


def test_model_parallel_ranks_count_each_token_once_and_give_mfu(start_run, train, scrape):
    options = {"run_id": "a", "model_parallel_size": 2, "flops_per_token": 6e9, "peak_flops": 1e13}
    for rank in range(2):
        train(start_run(rank=rank, **options), 4, 1, tokens={"source": 400, "target": 600}, samples=8)

    metrics = scrape()
    assert sum(sample.value for sample in metrics.select("training_tokens_total")) == 4000
    assert sum(sample.value for sample in metrics.select("training_samples_total")) == 32
    assert metrics.value("training_mfu_ratio", rank=1) == pytest.approx(500 * 6e9 / 1e13)


def test_histograms_hold_training_steps_and_their_waits_without_start_up(run, clock, scrape):
    def loader():
        for batch in "abc":
            clock.advance(0.25)
            yield batch

    clock.advance(300)
    for _ in run.batches(loader()):
        clock.advance(1)
        run.step(1.0)
    with run.stage("evaluating"):
        for _ in run.batches(loader()):
            run.step(1.0)

    metrics = scrape()
    durations = metrics.by("le", "training_step_duration_seconds_bucket")
    assert (durations["1.0"], durations["1.5"], durations["+Inf"]) == (0, 3, 3)
    assert metrics.value("training_step_duration_seconds_sum") == 3.75
    waits = metrics.by("le", "training_data_wait_seconds_bucket")
    assert (waits["0.1"], waits["0.25"], waits["+Inf"]) == (0, 3, 3)


def test_batches_behave_like_their_loader(run):
    batches = run.batches([1, 2, 3])

    assert (len(batches), list(batches), list(batches)) == (3, [1, 2, 3], [1, 2, 3])
    assert (next(batches), list(batches)) == (1, [2, 3])
    with pytest.raises(ZeroDivisionError):
        list(run.batches(1 / 0 for _ in "a"))
