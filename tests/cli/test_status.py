import json
import math
import re
import signal

import pytest

from otel_train.export.judge import Judge
from otel_train.export.status import node_status
from otel_train.recording.run import session_of
from tests.support.fake_torch import GB, Device
from tests.support.system import wait_for


def status_of(scanner):
    return node_status(scanner.scan(), Judge(scanner.directory))


def reject(constant):
    raise AssertionError(f"{constant} is not JSON")


@pytest.fixture
def status(processes):
    return lambda *options: processes.otel_train("status", *options).finish()


def test_the_table_has_a_row_for_each_rank_with_problems_first(status, start_run):
    start_run("gpt", run_id="7", rank=0, total_steps=4).step(2.5)
    start_run("gpt", run_id="7", rank=1, total_steps=4).step(math.inf)

    finding, _, table = status().strip().partition("\n\n")
    assert finding.startswith("warning: gpt had a NaN or infinite loss at step 1 on rank 1\n")
    title, header, *lines = table.splitlines()
    assert (title.strip(), header.split()[:3]) == ("gpt (7)", ["Rank", "State", "Stage"])
    assert [line.split()[:6] for line in lines[:2]] == [
        ["1", "running", "training", "1", "25%", "Infinity"],
        ["0", "running", "training", "1", "25%", "2.5"],
    ]
    assert all(re.search(r" [\d.]+ [MG]iB +[\d.]+ m?s ago *$", line) for line in lines), lines


def test_the_rank_that_had_a_nan_first_comes_first(start_run, scanner):
    for rank, losses in enumerate([(1.0, 1.0), (1.0, math.nan), (math.nan, math.nan)]):
        run = start_run(run_id="7", rank=rank)
        run.step(losses[0], step=7)
        run.step(losses[1], phase="eval")
        run.step(math.nan)

    problems = [(rank["rank"], rank["problem"].partition("finite ")[2]) for rank in status_of(scanner)["ranks"]]
    assert problems == [(2, "at step 7"), (1, "after step 7"), (0, "at step 8")]


def test_json_is_strict_and_has_null_for_what_is_unknown(status, start_run):
    start_run("gpt", run_id="7").step(math.nan, step=12)

    (rank,) = json.loads(status("--json"), parse_constant=reject)["ranks"]
    assert [rank[name] for name in ("run", "rank", "step", "loss")] == ["gpt", 0, 12, "NaN"]
    assert [rank[name] for name in ("progress", "tokens_per_second", "gpu_peak_bytes")] == [None] * 3


def test_markup_and_terminal_codes_in_names_stay_text(status, start_run):
    run = start_run("[red]a[/] :smile: \x1b[2J")
    run.__exit__(ValueError, ValueError("[/bold] \x9b2J"), None)

    output = status()
    assert r"[red]a[/] :smile: \x1b[2J" in output
    assert r"rank 0 raised ValueError: [/bold] \x9b2J" in output


def test_watch_waits_for_the_directory_follows_a_run_and_ends_quietly(processes, start_run):
    watch = processes.otel_train("status", "--watch", "--json")
    assert json.loads(watch.line())["ranks"] == []
    start_run().step(1.0, step=5)
    wait_for(lambda: [rank["step"] for rank in json.loads(watch.line())["ranks"]] == [5])

    assert (watch.stop(signal.SIGINT), watch.log) == (0, "")


def test_a_missing_directory_is_named(processes, state):
    command = processes.otel_train("status", "--json")
    assert json.loads(command.finish(1))["findings"] == []
    assert str(state) in command.log


def test_a_rank_past_its_stall_limit_has_a_problem(run, clock, scanner):
    for _ in range(30):
        clock.advance(1)
        run.step(1.0)

    def problem_after(seconds):
        clock.advance(seconds)
        return status_of(scanner)["ranks"][0]["problem"]

    assert (problem_after(59), problem_after(2)) == (None, "no progress for 61 s")


def test_a_stuck_rank_shows_no_throughput_or_eta(start_run, clock, scanner):
    run = start_run(total_steps=100)
    for _ in range(30):
        clock.advance(1)
        run.step(1.0, tokens=10)
    clock.advance(50)

    (rank,) = status_of(scanner)["ranks"]
    assert [rank[name] for name in ("tokens_per_second", "eta_seconds", "silent_seconds")] == [None, None, 50]


def test_waiting_for_a_rank_that_evaluates_alone_is_no_problem(start_run, clock, scanner):
    runs = [start_run(run_id="7", rank=rank) for rank in range(2)]
    for run in runs * 30:
        run.step(1.0)
    runs[0].stage("evaluating")
    clock.advance(100)
    for run in runs:
        session_of(run).life.heartbeat.beat()

    assert [rank["problem"] for rank in status_of(scanner)["ranks"]] == [None, None]


def test_of_several_gpus_the_fullest_is_shown(start_run, scanner, use_fake_torch):
    torch = use_fake_torch(Device(80 * GB, "a"), Device(10 * GB, "b"))
    for index, used in enumerate((20, 9)):
        torch.cuda.set_device(index).use(used * GB)
    start_run().step(1.0)

    (rank,) = status_of(scanner)["ranks"]
    assert (rank["gpu_peak_bytes"], rank["gpu_limit_bytes"]) == (9 * GB, 10 * GB)
