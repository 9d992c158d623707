"""The evidence that real processes leave of hangs, failures and signals, and the variables that tune a job."""

import contextlib
import os
import signal

import pytest

from otel_train.model import tuning
from otel_train.model.places import own_frame
from otel_train.model.warnings import Warnings
from otel_train.recording.identity.launchers import local_ranks
from tests.support.system import wait_for
from tests.support.torch_features import GLOO_HAS_A_RECORDER


def function_of(stack):
    return own_frame(stack).function if own_frame(stack) else None


@pytest.mark.skipif(not GLOO_HAS_A_RECORDER, reason="this torch has no flight recorder for gloo")
def test_a_hang_that_a_timeout_ends_leaves_each_ranks_part_in_it(processes, scanner, tmp_path):
    script = """
        import datetime, threading, torch, torch.distributed as dist
        class Items:
            def __len__(self): return 4
            def __getitem__(self, index): threading.Event().wait()
        def wait(group):
            try:
                dist.all_reduce(torch.zeros(3, 5), group=group)
            finally:
                time.sleep(2.5)
        def load():
            loader = torch.utils.data.DataLoader(Items(), num_workers=1, multiprocessing_context="spawn")
            next(iter(loader))
        def fail():
            try:
                raise ValueError("bad sample")
            finally:
                dist.recv(torch.zeros(1), 0)
        if __name__ == "__main__":
            dist.init_process_group("gloo")
            group = dist.new_group([0, 1], timeout=datetime.timedelta(seconds=60))
            if dist.get_rank() == 0:
                while not os.path.exists("go"):
                    time.sleep(0.1)
                group._get_backend(torch.device("cpu"))._set_default_timeout(datetime.timedelta(seconds=6))
            [lambda: wait(group), load, fail][dist.get_rank()]()
    """
    job = processes.launch(script, "--linger", "0", ranks=3)

    def silences():
        return [rank.evidence.silence for rank in scanner.scan().ranks]

    wait_for(lambda: len(found := silences()) == 3 and all(found) and found[1].workers and found[2].handling, 120)
    assert (silences()[0].can_tell_waits, silences()[0].collective) == (True, None)
    (tmp_path / "go").touch()
    job.finish(1)

    waiter, loader, failing = silences()
    assert waiter.collective[1:6] == ("all_reduce", "1@0", 1, "[3, 5]", 6)
    assert (function_of(waiter.collective.stack), waiter.handling, waiter.local_ranks) == ("wait", None, (0, 1, 2))
    assert (loader.can_tell_waits, loader.collective, loader.is_loading, loader.is_launched) == (True, None, True, True)
    assert [(one.name, function_of(one.frames)) for one in loader.workers] == [("data worker 0", "__getitem__")]
    assert (failing.handling.message, failing.collective.operation) == ("bad sample", "recv")
    assert function_of(scanner.scan().ranks[1].evidence.sigterm_stack) == "load"


def test_the_rendezvous_and_a_thread_that_outlives_the_script_are_shown(processes, scanner, tmp_path):
    joining = f"""
        import datetime, torch.distributed as dist
        timeout = datetime.timedelta(seconds=500)
        dist.init_process_group("gloo", "file://{tmp_path}/store", timeout, world_size=3, rank=1)
    """
    processes.launch(joining)
    processes.python("""
        import threading
        def upload():
            threading.Event().wait()
        Run("exiting").step(1.0)
        threading.Thread(target=upload, name="uploader").start()
    """)

    def silence(number):
        return next((one.evidence.silence for one in scanner.scan().ranks if one.attempt.key.rank == number), None)

    collective = wait_for(lambda: silence(1) and silence(1).collective, 90)
    assert (collective.operation, collective.timeout) == ("init_process_group", 500)
    exiting = wait_for(lambda: silence(0))
    assert (exiting.is_exiting, exiting.can_tell_waits) == (True, False)
    assert [(one.name, function_of(one.frames)) for one in exiting.threads] == [("uploader", "upload")]


def test_torchs_signs_of_work_are_heard_only_in_a_silence_and_disturb_no_compiler(processes):
    processes.python("""
        import threading, torch
        from otel_train.recording.silence.activity import Activity, stop_listening
        from torch._dynamo.testing import CompileCounter
        def evaluate(x):
            with torch.no_grad():
                return x + 1
        def shows_work(action):
            action()
            return activity.is_shown({threading.get_ident(): ()}, (), 0)
        def elsewhere():
            thread = threading.Thread(target=evaluate, args=(x,))
            thread.start(), thread.join()
        activity, x, counter = Activity(0), torch.ones(1), CompileCounter()
        iterator = torch.utils.data.dataloader._BaseDataLoaderIter
        before, batches = vars(iterator)["__next__"], iter(torch.utils.data.DataLoader(range(9)))
        assert not shows_work(list) and not shows_work(elsewhere)
        assert shows_work(lambda: evaluate(x)) and shows_work(torch.inference_mode()(lambda: x))
        assert shows_work(lambda: next(batches)) and not shows_work(list)
        compiled = torch.compile(evaluate, backend=counter, fullgraph=True)
        assert torch.jit.script(evaluate)(x) == compiled(x) == 2
        stop_listening()
        assert (compiled(x), counter.frame_count) == (2, 1)
        assert vars(iterator)["__next__"] is before and not hasattr(torch.no_grad, "__del__")
    """).finish()


FAILURES = {
    "an exception": "fail()",
    "an exit": "def fail(): sys.exit(3)\nfail()",
    "an exit in a handler": "try: fail()\nexcept ValueError: sys.exit(1)",
    "a named cause": "try: fail()\nexcept ValueError as error: raise RuntimeError('no luck') from error",
    "after a caught one": "try: {}[0]\nexcept KeyError: fail()",
    "a worker's": "import traceback\ntry: fail()\nexcept ValueError: text = traceback.format_exc()\n"
    "raise ValueError('Caught ValueError in DataLoader worker process 0.\\nOriginal ' + text)",
    "an uncaught pruning": "class TrialPruned(Exception): pass\ndef fail(): raise TrialPruned\nwith run: fail()",
}


@pytest.mark.parametrize("code", FAILURES.values(), ids=FAILURES)
def test_a_failure_keeps_the_users_line(processes, scanner, code):
    processes.python(f"def fail(): raise ValueError('bad')\nrun = Run()\n{code}").wait(60)

    (rank,) = scanner.scan().ranks
    assert (rank.state, function_of(rank.evidence.failure_stack)) == ("failed", "fail")


def test_a_failures_stack_outlives_a_restart_but_not_a_kill(processes, scanner, start_run):
    def stack():
        return function_of(scanner.scan().ranks[0].evidence.failure_stack)

    processes.python("def fail(): raise ValueError\nwith Run('test', run_id='a'): fail()").finish(1)
    job = processes.paused("Run('test', run_id='a'); pause()")
    assert stack() == "fail"

    job.stop()
    assert stack() is None
    start_run(run_id="a")
    assert stack() is None


def test_the_first_sigterm_is_dated_and_placed(processes, scanner, state):
    job = processes.paused("""
        signal.signal(signal.SIGTERM, lambda *_: print("handled", flush=True))
        def first(): pause()
        def second(): pause()
        with Run():
            first(), second()
    """)
    job.terminate()
    job.line()
    first = os.stat(next(state.glob("*.sigterm"))).st_mtime
    wait_for(lambda: list(state.glob("*.evidence")))
    job.go_on()
    job.line()
    job.terminate()
    job.line()
    job.stop(signal.SIGKILL)

    evidence = scanner.scan().ranks[0].evidence
    assert (evidence.sigterm_time, evidence.sigterm_stack[1].function) == (first, "first")


def test_a_transcript_has_the_jobs_tuning_and_the_printed_traceback(processes, scanner, scrape):
    script = "def fail(): raise ValueError('bad')\nprint('step 1 loss 2.0', flush=True)\nfail()"
    env = {"OTEL_TRAIN_STALL_LIMIT": 7, "OTEL_TRAIN_MUTE": "stall"}
    processes.launch(script, "--linger", "0", env=env).finish(1)

    evidence = scanner.scan().ranks[0].evidence
    assert [frame.function for frame in evidence.failure_stack] == ["fail", "<module>"]
    assert (evidence.muted, evidence.has_own_stall_limit) == (("stall",), True)
    assert scrape().value("training_stall_limit_seconds") == 7


@pytest.mark.parametrize(("limit", "expected"), [("20", 20), ("soon", 1800), ("nan", 1800), ("0", 1800)])
def test_a_job_tunes_itself_and_bad_values_only_warn(
    monkeypatch, start_run, clock, scanner, scrape, warnings, limit, expected
):
    monkeypatch.setattr(tuning, "_warnings", Warnings())
    monkeypatch.setenv("OTEL_TRAIN_STALL_LIMIT", limit)
    monkeypatch.setenv("OTEL_TRAIN_MUTE", "stal, Straggler")
    run = start_run()
    for _ in range(9):
        clock.advance(100)
        run.step(1.0)
    assert scrape().value("training_stall_limit_seconds") == min(expected, 400)
    run.stage("evaluating")

    evidence = scanner.scan().ranks[0].evidence
    assert scrape().value("training_stall_limit_seconds") == expected
    assert (evidence.muted, evidence.has_own_stall_limit) == (("straggler",), expected == 20)
    assert len(warnings()) == (1 if expected == 20 else 2)
    assert "'stal'" in "".join(warnings())


class TrialPruned(Exception):
    pass


class TooSlow(TrialPruned):
    pass


@pytest.mark.parametrize(
    ("error", "cause", "expected"),
    [(TooSlow(), None, "complete"), (TrialPruned(), MemoryError(), "failed"), (MemoryError(), None, "failed")],
)
def test_a_pruned_trial_is_no_failure_unless_an_oom_is_behind_it(run, start_run, scrape, error, cause, expected):
    with contextlib.suppress(Exception), run:
        raise error from cause
    start_run("next")

    assert scrape().state(run="test") == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("TORCHELASTIC_RUN_ID=a RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2", (2, 3)),
        ("TORCHELASTIC_RUN_ID=a RANK=0 WORLD_SIZE=1 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1", ()),
        ("SLURM_PROCID=3 SLURM_NTASKS=4 SLURM_GTIDS=1,3", (1, 3)),
        ("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=4", (0, 1, 2, 3)),
        ("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2", ()),
        ("RANK=3 WORLD_SIZE=4", ()),
    ],
)
def test_a_nodes_ranks_are_given_only_where_the_variables_prove_them(monkeypatch, variables, expected):
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("="))

    assert local_ranks(3, 4) == expected
