"""Whose failure a command's bad status is, and how failures add up over launches."""

import json
import sys

import pytest

from otel_train.launcher.parser import OutputParser
from otel_train.launcher.transcript import Transcript
from otel_train.logs.logbook import LogOptions
from otel_train.model.endings import Ending
from otel_train.store.directory import StateDirectory
from otel_train.store.layout import RankKey

TRAIN = "with Run() as run: run.step(1.0)"


def test_four_crashes_at_start_up_are_four_failures_and_three_restarts(processes, scrape):
    for error in ("ImportError", "MemoryError", "ImportError", "KeyError"):
        processes.launch(f"raise {error}", "--run-id=7").finish(1)

    metrics, expected = scrape(), {"failures_total": 4, "failures_total reason=oom": 1, "restarts_total": 3}
    assert metrics.summary(*expected) == expected
    assert metrics.active("type", "training_last_failure_info") == "KeyError"


@pytest.fixture
def transcript(state):
    return lambda: Transcript(RankKey("test", "7", 0), StateDirectory(state), LogOptions())


def test_crashes_at_start_up_and_a_ranks_own_attempts_share_one_count(transcript, start_run, scrape):
    crash = Ending("failed", "exception", "", "Exit status 1")
    transcript().end(crash)
    with pytest.raises(MemoryError), start_run(run_id="7") as run:  # noqa: PT012
        run.step(float("nan"))
        raise MemoryError
    withdrawn = transcript()
    OutputParser((), withdrawn.add).feed(1, b"step=1 loss=nan\n")
    withdrawn.publish()
    withdrawn.withdraw()
    transcript().end(crash)
    start_run(run_id="7")

    expected = {"failures_total": 3, "restarts_total": 3, "nonfinite_losses_total": 1}
    assert scrape().summary(*expected) == expected


@pytest.mark.parametrize("job", [TRAIN, "print('step=1 loss=2'); print('Training finished')"], ids=["Run", "log"])
def test_a_command_that_fails_after_its_ranks_is_the_one_to_fail(processes, scrape, job):
    def launch(status):
        command = f"{sys.executable} {processes.script(job)}; exit {status}"
        process = processes.otel_train("run", "--name=gpt", "--run-id=7", "sh", "-c", command)
        process.finish(status)
        return process.log

    summary, metrics = launch(3), scrape()
    assert "gpt completed on every rank, but its command failed (exit status 3)" in summary
    assert "first to fail" not in summary
    assert (metrics.state(rank=0), metrics.state(rank=-1, run="gpt", run_id=7)) == ("complete", "failed")
    assert metrics.by("rank", "training_failures_total", reason="exception") == {"0": 0, "-1": 1}
    worst = json.loads(processes.otel_train("status", "--json").finish())["ranks"][0]
    assert worst["problem"] == "exception: CommandFailed: Exit status 3"

    launch(0)
    assert (scrape().state(rank=-1), scrape().summary("failures_total")) == ("complete", {"failures_total": 1})


@pytest.mark.parametrize(("end", "status"), [("os._exit(3)", 3), ("os.kill(os.getpid(), 9)", -9)])
def test_a_rank_whose_own_process_fails_after_its_run_has_failed(processes, scrape, end, status):
    processes.otel_train("run", sys.executable, processes.script(f"{TRAIN}\n{end}")).finish(status)

    assert (scrape().state(), scrape().by("rank", "training_failures_total", reason="exception")) == (
        "failed",
        {"0": 1},
    )


OOM = "raise MemoryError('no room')"
AS_OOM = ("oom", "MemoryError", "no room")
CANCEL = (
    "import asyncio\nasync def main():\n task = asyncio.current_task()\n"
    " task.get_loop().add_signal_handler(15, task.cancel)\n"
    " with Run(): {}; await asyncio.sleep(30)\nasyncio.run(main())"
)
AFTER_SIGTERM = "signal.signal(15, lambda *_: {})\nrun = Run()\nsignal.raise_signal(15)\n"
HOOK = "sys.excepthook = lambda *_: os._exit(1)\n"
ENDS = {
    "stray cancellation": (CANCEL.format("task.cancel()"), 1, "failed", ("exception", "CancelledError", "")),
    "cancelled for SIGTERM": (CANCEL.format("signal.raise_signal(15)"), 1, "terminated", None),
    "exec that fails": (
        "Run()\nos.execlp('sh', 'sh', '-c', 'exit 5')",
        5,
        "failed",
        ("exception", "", "Exit status 5"),
    ),
    "failure after SIGTERM": (
        AFTER_SIGTERM.format(None) + "sys.exit('could not save')",
        *(1, "failed", ("exception", "SystemExit", "could not save")),
    ),
    "143 after SIGTERM": (AFTER_SIGTERM.format(None) + "sys.exit(143)", 143, "terminated", None),
    "exit in SIGTERM's handler": (AFTER_SIGTERM.format("sys.exit(1)"), 1, "terminated", None),
    "130": ("Run()\nraise SystemExit(130)", 130, "terminated", None),
    "exit for Ctrl-C": (
        "Run()\ntry: raise KeyboardInterrupt\nexcept BaseException: sys.exit(1)",
        1,
        "terminated",
        None,
    ),
    "hook from before the Run": (f"{HOOK}Run()\n{OOM}", 1, "failed", AS_OOM),
    "hook from after the Run": (f"Run()\n{HOOK}{OOM}", 1, "failed", AS_OOM),
    "hook that closes the Run": (f"sys.excepthook = lambda *_: run.close()\nrun = Run()\n{OOM}", 1, "failed", AS_OOM),
    "OOM after the Run": (f"{TRAIN}\n{OOM}", 1, "failed", AS_OOM),
    "exit for an OOM": (
        f"with Run():\n try: {OOM}\n except MemoryError as error: raise SystemExit(1) from error",
        *(1, "failed", AS_OOM),
    ),
    "no exit watch": ("os.environ['OTEL_TRAIN_DISABLE'] = 'exits'\nRun()", 0, "complete", None),
}


@pytest.mark.parametrize(("script", "status", "state_name", "failure"), ENDS.values(), ids=ENDS)
def test_the_summary_and_the_metrics_agree_on_how_a_rank_ended(processes, scrape, script, status, state_name, failure):
    launch = processes.otel_train("run", sys.executable, processes.script(script))
    launch.finish(status)

    metrics = scrape()
    assert metrics.state() == state_name
    assert metrics.summary("failures_total") == {"failures_total": int(bool(failure))}
    details = [one.labels for one in metrics.select("training_last_failure_info")]
    assert [(one["reason"], one["type"], one["message"]) for one in details] == [failure] * bool(failure)
    outcome = {"complete": "finished", "terminated": "was stopped", "failed": "failed"}[state_name]
    assert f"otel-train: train {outcome} " in launch.log


def test_the_summary_tells_of_an_oom_in_a_thread_although_the_status_is_0(processes, scrape):
    script = f"import threading\ndef train():\n Run().step(1.0)\n {OOM}\nthreading.Thread(target=train).start()"
    launch = processes.otel_train("run", sys.executable, processes.script(script))
    launch.finish(0)

    assert scrape().value("training_failures_total", reason="oom") == 1
    assert "but a rank failed" in launch.log
