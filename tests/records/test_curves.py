"""What a record's curves keep. Time stands still, and each `scan()` is one look by an exporter."""

import math
import random

import pytest

from otel_train.export.judge import Judge
from otel_train.export.status_curves import MAX_POINTS, MAX_RANKS, status_curves
from otel_train.records.keeper import Keeper
from otel_train.store.viewing import views_of
from tests.support.records import points, recorded


class Watcher:
    def __init__(self, scanner, records):
        self._scanner, self._records = scanner, records
        self.keeper, self._judge = Keeper(scanner.directory, str(records)), Judge(scanner.directory)

    def scan(self):
        scan = self._scanner.scan()
        self._judge.update(views := views_of(scan), scan.time)
        self.keeper.note(scan.ranks, views, scan.time, self._judge.verdicts())

    def finish(self):
        self.scan()
        assert self.keeper.close()
        return recorded(self._records)


@pytest.fixture
def watcher(scanner, records, clock, state):
    state.mkdir(exist_ok=True)
    watcher = Watcher(scanner, records)
    yield watcher
    watcher.keeper.close()


@pytest.fixture
def train(run, clock, watcher):
    def train(losses, seconds=1.0, scan_every=100, **figures):
        for number, loss in enumerate(losses, 1):
            clock.advance(seconds)
            run.step(loss, **figures)
            if number % scan_every == 0:
                watcher.scan()

    return train


def noisy(count, **planted):
    noise = random.Random(7)
    return [planted.get(f"at_{step}", round(noise.gauss(2, 0.1), 4)) for step in range(1, count + 1)]


def test_a_long_run_is_thinned_to_real_steps_and_keeps_every_spike_and_nan(train, watcher):
    planted = {20_000: 500.0, 20_007: 9.0, 20_020: 4.0, 31_000: math.nan, 31_005: math.inf, 35_000: -3.0}
    losses = noisy(40_000, **{f"at_{step}": loss for step, loss in planted.items()})
    train(losses, scan_every=250)

    kept = dict(points(watcher.finish(), "loss"))
    assert len(kept) < 4000
    assert [kept[step] for step in planted] == [500, 9, 4, "NaN", "Infinity", -3]
    assert {1, 19_999, 20_001, 40_000} <= kept.keys()
    assert all(loss == losses[step - 1] for step, loss in kept.items() if step not in planted)


def test_steps_that_outrun_the_journal_still_show_their_spikes_and_their_nan(train, watcher):
    train(noisy(10_000, at_1234=500.0, at_1500=40.0, at_2000=math.nan), seconds=1e-4, scan_every=10_000)

    kept = dict(points(watcher.finish(), "loss"))
    assert (kept[1234], kept[1500], kept[2000]) == (500, 40, "NaN")


def test_the_steps_before_a_nan_stay_in_full(train, watcher):
    train(noisy(20_000, at_15000=math.nan), lr=0.1, grad_norm=1.5)

    account = watcher.finish()
    for name in ("loss", "learning_rate", "gradient_norm"):
        assert set(range(14_750, 15_000)) <= dict(points(account, name)).keys()


def test_a_hang_is_a_gap_and_the_steps_before_it_stay_in_full(train, watcher, clock):
    train(noisy(10_000), tokens=10)
    clock.advance(300)
    watcher.scan()
    train(noisy(2000), tokens=10)

    account = watcher.finish()
    assert [(one["kind"], one["severity"]) for one in account["findings"]] == [("stall", "warning")]
    for name in ("loss", "tokens_per_second"):
        assert [step for step, value in points(account, name) if value is None] == [10_000]
    assert set(range(9750, 10_001)) <= dict(points(account, "loss")).keys()


def test_a_loss_that_is_nan_at_every_other_step_cannot_fill_the_disk(train, watcher):
    train([math.nan, 2.0] * 15_000, seconds=0.1, scan_every=250)

    account = watcher.finish()
    assert len(points(account, "loss")) < 9000
    assert account["ranks"][0]["nonfinite_losses"] == 15_000


def test_each_evaluation_has_its_own_step_however_many_come_between_two_scans(run, train, watcher):
    for number in range(1, 6):
        train([2.0] * 10, values={"accuracy": number / 10})
        with run.stage("evaluating"):
            run.step(9.0)
            if number == 2:
                watcher.scan()
            run.step(1 / number, values={"bleu": number})
    train([2.0] * 3)

    account = watcher.finish()
    assert points(account, "eval_loss") == [(10 * number, pytest.approx(1 / number)) for number in range(1, 6)]
    assert points(account, "value:eval:bleu") == [(50, 5)]
    assert [curve["title"] for curve in account["curves"][-2:]] == ["bleu (eval)", "accuracy"]


def test_a_restart_continues_the_record_and_breaks_the_line(start_run, clock, watcher):
    for first in (1, 3):
        with start_run("gpt", run_id="7") as run:
            for step in range(first, first + 4):
                clock.advance(1)
                run.step(float(first), step=step)
        watcher.scan()

    account = watcher.finish()
    assert points(account, "loss") == [(1, 1), (2, 1), (3, 1), (4, 1), (4, None), (3, 3), (4, 3), (5, 3), (6, 3)]
    assert sum(account["stage_seconds"].values()) == 8


def test_many_ranks_make_a_band_that_has_the_spike_and_a_line_for_the_rank_at_fault(start_run, clock, watcher):
    runs = [start_run("gpt", run_id="7", rank=rank) for rank in range(6)]
    for step in range(1, 11):
        clock.advance(1)
        for rank, run in enumerate(runs):
            run.step({(4, 3): 500.0, (2, 9): math.nan}.get((rank, step), float(rank)))

    loss = watcher.finish()["curves"][0]
    assert [line["rank"] for line in loss["lines"]] == [2]
    assert [(mark["rank"], mark["step"]) for mark in loss["nonfinite"]] == [(2, 9)]
    third = {name: column[2] for name, column in loss["band"].items() if name != "time"}
    assert third == {"step": 3, "low": 0, "middle": 2, "high": 500, "high_rank": 4, "high_step": 3}


def test_the_curves_of_status_json_keep_their_start_their_end_and_their_one_nan(train, watcher, clock):
    start = clock.wall()
    train([math.nan if step == 701 else float(step) for step in range(1500)], seconds=5, scan_every=1)

    (curves,) = status_curves(watcher.keeper)
    assert MAX_POINTS / 2 <= len(curves["time"]) <= MAX_POINTS
    assert (curves["time"][0], curves["loss"][0], curves["loss"][-1]) == (start + 5, 0, 1499)
    assert abs(curves["loss"][curves["nonfinite_losses"].index(1) - 1] - 701) < 10


def test_in_status_json_running_ranks_get_curves_before_ended_ones(start_run, clock, watcher):
    for rank in range(MAX_RANKS):
        start_run(run_id="a", rank=rank).close()
    start_run(run_id="b")
    clock.advance(1)
    watcher.scan()

    run_ids = [curves["run_id"] for curves in status_curves(watcher.keeper)]
    assert (len(run_ids), run_ids[-1]) == (MAX_RANKS, "b")
