import os
import time

import pytest

from otel_train.store.clock import Clock
from otel_train.store.scanner import Scanner

KILLED_AFTER_NAN = """
    run = Run("job", run_id="a")
    run.step(1.0, tokens=10)
    run.step(math.nan, tokens=10, lr=0.1)
    signal.raise_signal(signal.SIGKILL)
"""


def test_a_restart_continues_counters_and_events_and_empties_gauges(processes, start_run, scrape):
    processes.python(KILLED_AFTER_NAN).finish(-9)
    before = scrape()
    run = start_run("job", run_id="a")
    after = scrape()

    assert (before.state(), after.state(), after.stage()) == ("killed", "running", "starting")
    kill_time = before.value("training_last_failure_timestamp_seconds", reason="killed")
    assert kill_time == before.value("training_heartbeat_timestamp_seconds")
    gauges = ("training_loss", "training_loss_nonfinite", "training_step", "training_learning_rate")
    for sample in before.samples:
        is_event = ("nonfinite" in sample.name or "failure" in sample.name) and sample.name not in gauges
        if is_event or sample.name.endswith(("_total", "_bucket")):
            expected = sample.value + (sample.name == "training_restarts_total")
            assert after.value(sample.name, **sample.labels) == pytest.approx(expected, abs=0.5)
    assert after.value("training_failures_total", reason="killed") == 1
    assert [(len(before.select(name)), after.select(name)) for name in gauges] == [(1, [])] * len(gauges)

    run.step(2.0, tokens=5)
    assert (scrape().value("training_tokens_total"), run.summary()["tokens"]) == (25, 5)


def test_the_last_failure_is_kept_until_another_replaces_it(processes, scrape):
    def attempt(script, status):
        processes.python(f"with Run('job', run_id='a'): {script}").finish(status)
        return scrape().by("message", "training_last_failure_info")

    assert attempt("raise ValueError('first')", 1) == {"first": 1}
    assert attempt("signal.raise_signal(15)", -15) == {"first": 1}
    assert attempt("raise ValueError('second')", 1) == {"second": 1}
    assert attempt("signal.raise_signal(9)", -9) == {}
    assert scrape().value("training_failures_total", reason="exception") == 2


def test_no_counter_goes_back_and_no_kill_is_invented_across_restarts(processes, scrape):
    job = processes.python("""
        for attempt in range(150):
            if not os.fork():
                with Run("job", run_id="a") as run:
                    for _ in range(20):
                        run.step(2.0, tokens=3)
                    if attempt % 3:
                        signal.raise_signal(9 if attempt % 3 == 1 else 15)
                os._exit(0)
            os.wait()
    """)
    highest = {}
    while job.poll() is None:
        metrics = scrape()
        assert metrics.value("training_loss_average", phase="train") in (None, 2)
        assert not any(metrics.by("reason", "otel_train_files_skipped").values())
        for sample in metrics.samples:
            if sample.name.endswith("_total"):
                key = (sample.name, str(sample.labels))
                assert sample.value >= highest.get(key, 0), key
                highest[key] = sample.value

    assert scrape().value("training_failures_total", reason="killed") == 50
    assert scrape().value("training_tokens_total") == 9000


def test_a_reader_never_sees_a_torn_value(processes, scrape):
    job = processes.paused("""
        run = Run()
        run.step(1 / 3)
        print(flush=True)
        while True:
            run.step(-1e300)
            run.step(1 / 3)
    """)

    assert {scrape().value("training_loss", phase="train") for _ in range(200)} == {1 / 3, -1e300}
    assert job.poll() is None


def test_an_ended_rank_is_served_for_the_retention_time_and_then_removed(start_run, clock, scanner, state):
    start_run("ended").close()
    start_run("running")

    clock.advance(899)
    assert len(scanner.scan(remove_expired=True).ranks) == 2
    clock.advance(2)
    assert [rank.attempt.key.run for rank in scanner.scan().ranks] == ["running"]
    assert len(list(state.iterdir())) == 8
    scanner.scan(remove_expired=True)
    assert len(list(state.iterdir())) == 4


def test_a_rank_that_froze_long_before_it_was_killed_is_still_reported(processes, scanner):
    job = processes.paused("Run(); pause()")
    later = Scanner(scanner.directory, clock=Clock(wall=lambda: time.time() + 3600))
    later.scan()
    job.stop()

    assert [rank.state for rank in later.scan(remove_expired=True).ranks] == ["killed"]


def test_a_sigterm_that_was_ignored_long_ago_does_not_excuse_a_kill(processes, state, scrape):
    job = processes.paused("signal.signal(15, lambda *_: None); Run(); signal.raise_signal(15); pause()")
    (evidence,) = state.glob("*.sigterm")
    os.utime(evidence, (time.time() - 3600,) * 2)
    job.stop()

    assert scrape().state() == "killed"


def test_passing_the_limit_of_processes_for_one_rank_is_explained(start_run, scrape, warnings, monkeypatch):
    monkeypatch.setattr("otel_train.recording.background.rank_file._MAX_CLAIMANTS", 2)
    for _ in range(3):
        start_run(run_id="a")

    assert list(scrape().by("run_id", "training_rank_info")) == ["a", "a~2"]
    assert "which is the limit, so this one is not exported" in warnings()[-1]
