import math
import os
import random
import shutil
from pathlib import Path

import pytest

from otel_train.logs.record import LogError

SAMPLES = Path(__file__).parent / "samples/captured"
WEEK = 7 * 86400
TOTALS = ("step", "steps_total", "nonfinite_losses_total")


def lines(first, last):
    """Each tenth loss is NaN."""
    return "".join(f"step={step} loss={1 / step if step % 10 else math.nan:.5f}\n" for step in range(first, last + 1))


def assert_read_once_up_to(metrics, step):
    assert metrics.summary(*TOTALS) == dict(zip(TOTALS, (step, step, step // 10), strict=True))


def test_a_file_that_appears_later_is_read_and_a_half_line_waits(following, clock):
    following.start()
    following.write("step=1 loss=nan\nstep=2 loss=0.2")
    metrics = following.after()
    assert metrics.summary("step", "nonfinite_losses_total") == {"step": 1, "nonfinite_losses_total": 1}
    assert metrics.value("training_last_nonfinite_timestamp_seconds", run="job") == clock.wall() - 2

    following.write("5\n")
    assert following.after().value("training_loss") == 0.25


def shift(path):
    for number in range(8, 0, -1):
        if os.path.exists(f"{path}.{number}"):
            os.rename(f"{path}.{number}", f"{path}.{number + 1}")


def rename(path):
    shift(path)
    os.rename(path, f"{path}.1")
    path.touch()


def copy_and_truncate(path):
    shift(path)
    shutil.copy2(path, f"{path}.1")
    os.truncate(path, 0)


def replace_with_a_copy(path):
    shutil.copy2(path, path.parent.parent / "copy")
    os.replace(path.parent.parent / "copy", path)


@pytest.mark.parametrize("pattern", ["job.log", "job.log*"])
@pytest.mark.parametrize("rotate", [rename, copy_and_truncate, replace_with_a_copy])
@pytest.mark.parametrize("seed", range(4))
def test_any_order_of_writes_rotations_and_restarts_counts_each_line_once(following, clock, pattern, rotate, seed):
    chance, text, rotations = random.Random(seed), lines(1, 300), 0
    path = following.write(text[:100])
    following.start(pattern)
    at = 100
    while at < len(text):
        end = at + chance.randrange(1, 200)
        action = chance.choice(["poll", "poll", "nothing", "restart", "rotate"])
        if action == "rotate":
            end = text.find("\n", end) + 1 or len(text)
        following.write(text[at:end])
        at = end
        clock.advance(1)
        if action == "rotate" and rotations < 8:
            rotations += 1
            rotate(path)
        elif action == "restart":
            following.start(pattern)
        elif action == "poll":
            following.after()

    assert_read_once_up_to(following.after(), 300)


@pytest.mark.parametrize("new_name", ["job.2026-01-02.log", "../elsewhere", None], ids=["matching", "away", "deleted"])
def test_a_file_that_is_moved_or_deleted_is_read_to_its_end(following, new_name):
    path = following.write(lines(1, 10))
    following.start()
    with path.open("a", buffering=1) as writer:
        path.rename(path.parent / new_name) if new_name else path.unlink()
        path.touch()
        following.after()
        writer.write(lines(11, 20))
        assert_read_once_up_to(following.after(), 20)
    following.write(lines(21, 30))

    assert_read_once_up_to(following.after(), 30)


@pytest.mark.parametrize("keeps_offset", [False, True], ids=["appending", "leaving a hole"])
def test_a_truncated_file_is_read_anew_though_it_has_grown_past_our_place(following, keeps_offset):
    path = following.folder / "job.log"
    with path.open("w" if keeps_offset else "a", buffering=1) as writer:
        writer.write(lines(1, 1000))
        following.start()
        os.truncate(path, 0)
        writer.write(lines(1001, 3000))

    assert_read_once_up_to(following.after(), 3000)


def test_rotated_files_that_match_are_read_oldest_first(following, dump):
    paths = [
        following.write(lines(n * 10 + 1, n * 10 + 10), name, 9 - n)
        for n, name in enumerate(["a.log.2", "a.log.1", "a.log"])
    ]

    assert_read_once_up_to(following.start(), 30)
    assert_read_once_up_to(dump(*paths), 30)


def test_nothing_is_served_of_a_long_log_until_all_of_it_is_read(following, scrape, monkeypatch):
    monkeypatch.setattr("otel_train.logs.readers.lines.LineReader.chunk_size", 256)
    following.start()
    following.write(lines(1, 500))
    following._clock.advance(2)
    while following._follower.poll():
        assert scrape().select("training_step") == []

    assert_read_once_up_to(scrape(), 500)


def test_a_damaged_checkpoint_costs_a_second_reading_and_a_second_follower_is_refused(following, state, warnings):
    following.write(lines(1, 20))
    following.start()
    with pytest.raises(LogError, match="Another exporter"):
        type(following)(following.folder, following._clock, None).start()
    (checkpoint,) = state.glob("logs-*.json")
    checkpoint.write_text('{"version": 1, "jobs": {"a": 1}}')

    assert_read_once_up_to(following.start(), 20)
    assert "read from their start" in warnings()[0]


def test_last_weeks_log_is_not_served_until_it_grows(following):
    following.write(lines(1, 10) + "MemoryError\n", "failed.log", age=WEEK)
    following.write(lines(1, 10), "quiet.log", age=WEEK)
    following.start()
    assert following.after(5).select("training_rank_info") == []

    following.write(lines(11, 11), "quiet.log")
    metrics = following.after()
    assert metrics.by("run", "training_step") == {"quiet": 11}
    assert (
        metrics.value("training_last_nonfinite_timestamp_seconds")
        < metrics.value("training_heartbeat_timestamp_seconds") - WEEK
    )


@pytest.mark.parametrize(
    ("text", "age"),
    [
        ("2020-01-01 10:00:00 step=1 loss=nan\n2020-01-08 10:00:00 step=2 loss=1\n", WEEK),
        ("2020-01-08 09:59:00 step=1 loss=nan\n2020-01-08 10:00:00 step=2 loss=1\n", 60),
        ("step=1 loss=nan\nstep=2 loss=1\n", None),
        ("step=1 loss=1\nstep=2 loss=nan\n", 0),
    ],
)
def test_a_nan_from_before_the_start_has_its_own_time_or_none(following, clock, text, age):
    following.write(text)
    metrics = following.start()

    assert metrics.summary("nonfinite_losses_total") == {"nonfinite_losses_total": 1}
    assert metrics.value("training_last_nonfinite_timestamp_seconds") == (age if age is None else clock.wall() - age)


def test_a_nan_that_came_while_the_exporter_was_down_is_news(following, clock, scrape):
    following.write(lines(1, 5))
    following.start()
    following.stop()
    assert scrape().select("training_rank_state") == []
    clock.advance(30)
    following.write(lines(6, 15))

    assert following.start().value("training_last_nonfinite_timestamp_seconds") == clock.wall()


def test_a_quiet_job_passes_its_stall_limit_and_a_finished_one_ends(following, clock):
    following.start()
    for step in range(1, 9):
        for name in ("quiet.log", "done.log"):
            following.write(f"step={step * 10} loss=1\n", name)
        following.after(5)
    following.write("Training finished\n", "done.log")
    assert following.after().value("training_steps_per_second", run="quiet") == pytest.approx(2, rel=0.2)
    metrics = following.after(400)

    silence = clock.wall() - metrics.value("training_last_progress_timestamp_seconds", run="quiet")
    assert (silence, metrics.value("training_stall_limit_seconds", run="quiet")) == (402, 300)
    assert (metrics.state(run="quiet"), metrics.state(run="done")) == ("running", "complete")
    assert following.after(WEEK).by("run", "training_step") == {"quiet": 80}


def test_an_outage_of_the_exporter_or_the_job_teaches_no_stall_limit(following, clock):
    following.start()
    for step in (*range(1, 9), "exporter down", 9, "job down", 3):
        if isinstance(step, str):
            clock.advance(7200)
            following.start() if step == "exporter down" else None
        else:
            following.write(f"step={step} loss=1\n")
            metrics = following.after(5)

    assert metrics.value("training_stall_limit_seconds") == 300


def test_each_attempt_that_fails_before_its_first_step_counts(following):
    following.start()
    for text in (lines(1, 3) + "KeyboardInterrupt\n", "MemoryError\n", "MemoryError\n"):
        following.after(200)
        following.write(text)
        following.after()

    expected = {"failures_total reason=oom": 2, "restarts_total": 2}
    assert following.after(3).summary(*expected) == expected


def test_a_failure_is_confirmed_after_a_moment_and_takes_the_silent_ranks_with_it(following):
    following.start()
    following.write("[rank0]: step=1 loss=1\n[rank1]: step=1 loss=1\n[rank1]: MemoryError\n[rank0]: step=1 lr=1\n")
    assert following.after().state(rank=1) == "running"
    assert [following.after(3).state(rank=rank) for rank in (1, 0)] == ["failed", "running"]
    assert following.after(130).state(rank=0) == "terminated"

    following.write("[rank0]: step=2 loss=1\n[rank1]: step=2 loss=1\n")
    assert following.after().by("rank", "training_restarts_total") == {"0": 1, "1": 1}


@pytest.mark.parametrize(("error_age", "outcome"), [(0, "failed"), (300, "running")])
def test_errors_in_a_file_of_their_own_belong_to_the_same_job(following, error_age, outcome):
    following.write("MemoryError\n", "slurm-9.err", age=error_age)
    following.write(lines(1, 5), "slurm-9.out")
    following.start()

    assert following.after(5).state(run="slurm-9") == outcome


@pytest.mark.parametrize("first", ["console.log", "exp/worker_0.log"])
def test_paddlespeechs_console_and_worker_logs_are_one_run_and_count_once(following, first):
    files = {"console.log": "ernie_nan.log", "exp/worker_0.log": "ernie_nan/worker_0.log"}
    following.start("**")
    following.write(" iter: 1/20, Rank: 1, loss: 1.5, avg_batch_cost: 0.1 sec\n", "exp/worker_1.log")
    for name in sorted(files, key=first.__ne__):
        following.write((SAMPLES / "paddlespeech" / files[name]).read_bytes(), name)
        metrics = following.after()

    assert metrics.summary("nonfinite_losses_total", "steps_total rank=0 phase=train", "restarts_total") == {
        "nonfinite_losses_total": 10,
        "steps_total rank=0 phase=train": 20,
        "restarts_total": 0,
    }
    assert (len(metrics.by("run_id", "training_rank_info")), len(metrics.select("training_rank_info"))) == (1, 2)


def test_files_are_runs_of_their_own_unless_a_run_id_joins_them(following):
    for name, rank in (("gpt/train.log", 0), ("node1.log", 8)):
        following.write(f"rank={rank} step=1 loss=1 gpu_peak=70GiB\n", name)
    assert following.start("**").by("run", "training_step") == {"gpt": 1, "node1": 1}

    metrics = following.start("**", name="big", run_id="7", gpu_memory_limit=80.0)
    assert metrics.by("rank", "training_gpu_memory_limit_bytes", run="big", run_id="7") == {"0": 80, "8": 80}


def test_a_deleted_log_is_dropped_and_a_deleted_state_directory_is_filled_again(following, state):
    kept, deleted = following.write(lines(1, 5), "kept.log"), following.write(lines(1, 5), "deleted.log")
    following.start()
    deleted.unlink()
    shutil.rmtree(state)

    assert following.after(1000).by("run", "training_step") == {kept.stem: 5}


def test_a_binary_file_and_a_fifo_are_skipped_with_one_message_each(following, warnings):
    following.write(lines(1, 10))
    following.write(random.Random(1).randbytes(5000), "model.pt")
    following.write("nothing to see here\n", "notes.txt")
    os.mkfifo(following.folder / "pipe")
    following.start()
    following.write(b"more", "model.pt")
    for _ in range(5):
        metrics = following.after()

    assert_read_once_up_to(metrics, 10)
    causes = ["model.pt: it is a binary file", "pipe: Not a regular file", "notes.txt is recognised"]
    assert [cause in message for cause, message in zip(causes, warnings(), strict=True)] == [True] * 3
