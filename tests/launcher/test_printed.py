"""Printed lines become the figures that a rank lacks, and parsing them stays within its budget."""

import os
import time

import pytest

from otel_train.launcher.backlog import CPU_SHARE, Backlog, Budget, Piece
from otel_train.launcher.parser import OutputParser
from otel_train.launcher.ranks import LaunchedRanks
from otel_train.launcher.supplement import Supplement
from otel_train.recording.run import session_of


@pytest.fixture
def launch(tmp_path, start_run):
    """Returns a function that starts a rank, and one that prints."""
    os.mkdir(folder := tmp_path / "launch")
    ranks = LaunchedRanks(str(folder))
    supplement = Supplement(ranks)
    parser = OutputParser((), lambda _, record: supplement.add(record, (time.time(), time.time()), parser.heading))

    def start(**options):
        run = start_run(**options)
        session_of(run).accept_additions()
        life = session_of(run).life
        ranks.add(life.rank_file.directory.file(life.requested_key.stem))
        return run

    def say(line):
        parser.feed(1, line.encode() + b"\n")
        supplement.add_heading(parser.heading, (time.time(), time.time()))
        supplement.publish(is_last=True)

    return start, say


# Each line follows ten steps.
PROGRESS = {
    "steps": (["step 10/120 loss 1", "step 20/120 loss 1", ""], 0.25),
    "accumulated batches": (["step 40/400 loss 1", "step 80/400 loss 1"], 0.2),
    "epochs": (["epoch 1/8 loss 1", "epoch 2/8 loss 1"], 0.25),
    "epochs from 0": (["epoch 0/8, val_loss 1", "epoch 1/8, val_loss 1"], 0.25),
    "headings": (["Epoch 1/4", "loss: 1", "Epoch 2/4", "loss: 1"], 0.25),
    "batches": ([f"Epoch [{e}/4], Step [{b}/20], Loss: 1" for e, b in ((1, 10), (1, 20), (2, 10))], 0.375),
    "steps over epochs": ([f"Epoch {e}, step {b}/120, loss: 1" for e, b in ((1, 10), (1, 20), (2, 30))], 0.25),
    "a first epoch": (["Epoch 1/4", "step 10/20 loss 1"], None),
    "steps that begin again": (["step 10/20 loss 1", "step 20/20 loss 1", "step 10/20 loss 1"], None),
    "a bar": ([" 50%|#####     | 5/10 [00:01<00:01, 3it/s, loss=0.3]"], None),
}


@pytest.mark.parametrize(("lines", "progress"), PROGRESS.values(), ids=PROGRESS)
def test_printed_totals_give_the_right_progress_or_none(launch, scrape, lines, progress):
    start, say = launch
    run = start()
    for line in lines:
        for _ in range(10):
            run.step(2.0)
        say(line)

    assert scrape().value("training_progress_ratio") == progress
    assert (scrape().value("training_eta_seconds") is None) == (progress is None or lines[0] == "Epoch 1/4")


def test_a_line_goes_to_the_rank_that_it_names_or_else_the_lowest(launch, scrape):
    start, say = launch
    for rank in (4, 5):
        start(rank=rank, run_id="7").step(2.0)
    say("val_loss: 1")
    say("[rank5]: val_loss: 3")

    assert scrape().by("rank", "training_loss", phase="eval") == {"4": 1, "5": 3}


def test_each_trial_gets_its_own_lines_and_concurrent_ones_get_none(launch, scrape):
    start, say = launch
    runs = []
    for number in (1, 2):
        runs.append(start(run_id=str(number)))
        runs[-1].step(2.0)
        say(f"val_loss: {number}")
    runs[0].step(2.0)
    say("val_loss: 9")

    assert scrape().by("run_id", "training_loss", phase="eval") == {"1": 1, "2": 2}


def test_a_nan_that_every_rank_prints_counts_once_and_outlasts_a_restart(launch, scrape):
    start, say = launch
    run = start(run_id="7")
    run.step(2.0)
    for _ in range(3):
        say("epoch 1, val_loss: nan")
    run.close()
    start(run_id="7")

    expected = {"nonfinite_losses_total": 1, "nonfinite_onset_step": 1.5, "loss phase=eval": None}
    assert scrape().summary(*expected) == expected


@pytest.mark.parametrize("content", ["", "[]", '{"attempt": 0}', "\xff"])
def test_a_damaged_file_costs_only_the_printed_figures(launch, scrape, state, content):
    start, say = launch
    start().step(2.0)
    say("val_loss: 1")
    next(state.glob("*.printed")).write_text(content)

    assert scrape().by("phase", "training_loss") == {"train": 2}


def test_a_flood_is_parsed_within_the_share_and_its_results_are_kept():
    used = now = 0.0
    backlog, parsed = Backlog(Budget(lambda: used, lambda: now)), []
    noise = b"step 1 loss 2\n" * 2000
    for tick in range(2000):
        now += 0.05
        backlog.add(Piece(1, noise + b"val_loss %d\n" % tick * (tick % 100 == 0) + noise, (now, now)))
        for piece in backlog.take():
            used += len(piece.data) * 1e-6
            parsed.append(piece.data)

    assert used < CPU_SHARE * now + 0.25
    assert b"".join(parsed).count(b"val_loss") == 20
