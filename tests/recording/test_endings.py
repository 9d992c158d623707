import signal

import pytest
import torch

from otel_train.model.endings import ending_of
from tests.support.system import ROOT, wait_for


def failure(metrics):
    (sample,) = metrics.select("training_last_failure_info")
    return sample.labels["reason"], sample.labels["type"], sample.labels["message"]


def caused_by(cause):
    error = RuntimeError("the step failed")
    error.__cause__ = cause
    return error


class Unprintable(Exception):
    def __str__(self):
        raise ValueError


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (torch.OutOfMemoryError("Tried to allocate 2.00 GiB"), "oom"),
        (MemoryError(), "oom"),
        (RuntimeError("CUDA error: out of memory"), "oom"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), "oom"),
        (RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes"), "oom"),
        (OSError(12, "Cannot allocate memory"), "oom"),
        (caused_by(MemoryError()), "oom"),
        (ValueError("Loss is nan, stopping training"), "nonfinite"),
        (RuntimeError("Model diverged with loss = NaN."), "nonfinite"),
        (RuntimeError("Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5)"), "collective_timeout"),
        (RuntimeError("Timed out waiting 2000ms for recv operation to complete"), "collective_timeout"),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), "hardware"),
        (RuntimeError("CUDA error: uncorrectable NVLink error detected during the execution"), "hardware"),
        (RuntimeError("NCCL error: remote process exited or there was a network error, NCCL version 2.28"), "network"),
        (RuntimeError("NCCL error\nsocketStartConnect: Connect to 10.0.0.2 failed : Connection timed out"), "network"),
        (RuntimeError("[gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:2413"), "network"),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "exception"),
        (ConnectionResetError(104, "Connection reset by peer"), "exception"),
        (TimeoutError("reading the data set timed out"), "exception"),
        (KeyError("loss_info"), "exception"),
        (FileNotFoundError("/data/bloom/zoom"), "exception"),
        (Unprintable(), "exception"),
    ],
    ids=repr,
)
def test_the_reason_comes_from_the_type_or_the_message(error, reason):
    assert ending_of(error)[:2] == ("failed", reason)


def test_a_real_allocation_failure_leaves_the_rank_failed(run, clock, scrape):
    with pytest.raises(RuntimeError), run:
        torch.empty(2**60, dtype=torch.uint8)

    metrics = scrape()
    assert (metrics.state(), failure(metrics)[:2]) == ("failed", ("oom", "RuntimeError"))
    assert metrics.value("training_failures_total", reason="oom") == 1
    assert metrics.by("reason", "training_last_failure_timestamp_seconds") == {"oom": clock.wall()}
    assert run.summary()["failure"]["reason"] == "oom"


BOOM = ("exception", "ValueError", "boom")
GENERATOR = "def train():\n with Run(): yield\n"
ENDINGS = {
    "with": ("with Run(): pass", 0, "complete", None),
    "with, exit 0": ("with Run(): sys.exit(0)", 0, "complete", None),
    "with, exit 3": ("with Run(): raise SystemExit(3)", 3, "failed", ("exception", "SystemExit", "3")),
    "with, exception": ("with Run(): raise ValueError('boom')", 1, "failed", BOOM),
    "with, Ctrl-C": ("with Run(): signal.raise_signal(2)", -2, "terminated", None),
    "bare": ("Run().step(1.0)", 0, "complete", None),
    "bare, exception": ("Run()\nraise ValueError('boom')", 1, "failed", BOOM),
    "bare, own excepthook": ("Run()\nsys.excepthook = print\nraise ValueError('boom')", 1, "failed", BOOM),
    "bare, excepthook that exits": (
        "sys.excepthook = lambda *_: os._exit(1)\nRun()\nraise ValueError('boom')",
        *(1, "failed", BOOM),
    ),
    "bare, exit 0": ("Run()\nsys.exit()", 0, "complete", None),
    "bare, exit 3": ("Run()\nsys.exit(3)", 3, "failed", ("exception", "SystemExit", "3")),
    "bare, exit kept in a class": (
        "import inspect, pickle\n"
        "def describe(): return [inspect.getfullargspec(one) for one in (sys.exit, os.execv)]\n"
        "before = describe()\nRun()\nclass Job: stop, restart = sys.exit, os.execv\n"
        "assert describe() == before and Job().restart is os.execv is pickle.loads(pickle.dumps(os.execv))\n"
        "Job().stop(3)",
        *(3, "failed", ("exception", "SystemExit", "3")),
    ),
    "bare, builtin exit": ("Run()\nexit(3)", 3, "failed", ("exception", "SystemExit", "3")),
    "bare, exit in except": ("Run()\ntry: raise ValueError('boom')\nexcept Exception: sys.exit(1)", 1, "failed", BOOM),
    "bare, caught exit": ("r = Run()\ntry: sys.exit(2)\nexcept SystemExit: r.step()", 0, "complete", None),
    "bare, exit caught last": ("Run().step()\ntry: sys.exit(2)\nexcept SystemExit: pass", 0, "complete", None),
    "bare, exit in except, caught last": (
        "Run()\ntry:\n try: raise ValueError('boom')\n except Exception: sys.exit(1)\nexcept SystemExit: pass",
        *(0, "complete", None),
    ),
    "bare, exit through finally": (
        "Run()\ntry: sys.exit(3)\nfinally: print()",
        *(3, "failed", ("exception", "SystemExit", "3")),
    ),
    "generator, left early": (GENERATOR + "for _ in train(): break", 0, "complete", None),
    "generator, whose consumer fails": (GENERATOR + "for _ in train(): raise ValueError('boom')", 1, "failed", BOOM),
    "exec": ("Run().step(1.0)\nos.execvp('true', ['true'])", 0, "terminated", None),
    "exec that fails, then a kill": (
        "Run()\ntry: os.execvp('no-such-program', ['x'])\nexcept OSError: signal.raise_signal(9)",
        *(-9, "killed", None),
    ),
    "bare, Ctrl-C": ("Run()\nsignal.raise_signal(2)", -2, "terminated", None),
    "close in finally": ("r = Run()\ntry: raise ValueError('boom')\nfinally: r.close()", 1, "failed", BOOM),
    "all in except": ("try: import nothing\nexcept ImportError: Run().close()", 0, "complete", None),
    "training thread": (
        "import threading\nr = Run()\ndef train(): r.step(); raise ValueError('boom')\n"
        "threading.Thread(target=train).start()",
        *(0, "failed", BOOM),
    ),
    "other thread": ("import threading\nRun()\nthreading.Thread(target=lambda: 1 / 0).start()", 0, "complete", None),
    "SIGTERM": ("with Run(): signal.raise_signal(15)", -15, "terminated", None),
    "SIGKILL": ("with Run(): signal.raise_signal(9)", -9, "killed", None),
    "os._exit": ("with Run(): os._exit(1)", 1, "killed", None),
}


@pytest.mark.parametrize(("script", "status", "state_name", "details"), ENDINGS.values(), ids=ENDINGS)
def test_every_way_to_end_is_told_apart(processes, scrape, script, status, state_name, details):
    processes.python(script).finish(status)

    metrics = scrape()
    assert metrics.state() == state_name
    assert sum(metrics.by("reason", "training_failures_total").values()) == (state_name in ("failed", "killed"))
    assert (failure(metrics) if metrics.select("training_last_failure_info") else None) == details


def test_an_exception_shows_at_once_though_a_thread_keeps_the_process_alive(processes, scrape):
    job = processes.python("""
        import threading
        Run()
        threading.Thread(target=time.sleep, args=(100,)).start()
        raise ValueError("boom")
    """)

    wait_for(lambda: scrape().value("training_rank_state", state="failed"))
    assert job.poll() is None
    assert "ValueError: boom" in job.log


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_ranks_in_multiprocessing_children_end_truthfully_without_with(processes, scrape, method):
    processes.python(f"""
        import multiprocessing
        def train(rank):
            Run(rank=rank).step(1.0)
            if rank:
                raise ValueError("boom")
        if __name__ == "__main__":
            for rank in range(2):
                multiprocessing.get_context("{method}").Process(target=train, args=(rank,)).start()
    """).finish()

    assert (scrape().state(rank=0), scrape().state(rank=1)) == ("complete", "failed")
    assert failure(scrape()) == BOOM
    assert len(scrape().by("run_id", "training_rank_info")) == 1


def test_sigterm_ends_a_rank_that_is_blocked_in_c(processes, scrape):
    job = processes.paused("""
        import ctypes
        first, second = Run("first"), Run("second")
        library = ctypes.PyDLL(None)
        mutex = ctypes.create_string_buffer(64)
        library.pthread_mutex_lock(mutex)
        print(flush=True)
        library.pthread_mutex_lock(mutex)
    """)

    assert job.stop(signal.SIGTERM) == -signal.SIGTERM
    assert (scrape().state(run="first"), scrape().state(run="second")) == ("terminated", "terminated")


@pytest.mark.parametrize("lines", [("handle()", "run = Run()"), ("run = Run()", "handle()")], ids=["before", "after"])
def test_a_scripts_own_sigterm_handler_still_runs(processes, scrape, lines):
    job = processes.paused(f"""
        def handle():
            signal.signal(signal.SIGTERM, lambda *_: (print("saved"), sys.exit(143)))
        {lines[0]}
        {lines[1]}
        with run:
            run.step(1.0)
            print(flush=True)
            os.read(os.pipe()[0], 1)
    """)
    job.terminate()

    assert job.finish(143) == "saved\n"
    assert scrape().state() == "terminated"


def test_a_handler_set_during_the_run_survives_close(processes):
    job = processes.python("""
        with Run():
            signal.signal(signal.SIGTERM, lambda *_: print("handled"))
        signal.raise_signal(signal.SIGTERM)
    """)

    assert job.finish() == "handled\n"


@pytest.mark.parametrize(
    ("start_method", "is_waiting_for_data", "ranks_too", "workers_signal", "expected"),
    [
        ("fork", False, True, "TERM", "terminated"),
        ("fork", True, True, "TERM", "terminated"),
        ("forkserver", True, True, "TERM", "terminated"),
        ("fork", False, False, "TERM", "failed"),
        ("forkserver", True, False, "TERM", "failed"),
        ("fork", True, True, "KILL", "failed"),
    ],
)
def test_a_data_worker_that_the_ranks_own_sigterm_ends_is_no_failure(
    processes, scrape, start_method, is_waiting_for_data, ranks_too, workers_signal, expected
):
    job = processes.python(f"""
        import subprocess, torch
        class Slow(torch.utils.data.IterableDataset):
            def __iter__(self):
                yield os.getpid()
                time.sleep(300)
        if __name__ == "__main__":
            torch.multiprocessing.set_start_method("{start_method}")
            signal.signal(signal.SIGTERM, lambda *_: None)
            with Run() as run:
                batches = iter(torch.utils.data.DataLoader(Slow(), batch_size=None, num_workers=1))
                worker = next(batches)
                run.step(1.0)
                if {ranks_too}:
                    signal.raise_signal(signal.SIGTERM)
                # A worker ends quietly if the signal is from its parent, so another process must send it.
                subprocess.Popen(["sh", "-c", f"sleep 0.3; kill -{workers_signal} {{worker}}"])
                next(batches) if {is_waiting_for_data} else time.sleep(300)
    """)
    job.finish(1)

    assert "RuntimeError: DataLoader worker (pid" in job.log
    assert scrape().state() == expected


def test_sigterm_is_still_noticed_after_a_script_restores_the_default(processes, scrape):
    processes.python("""
        run = Run()
        signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, print))
        time.sleep(1.1)
        run.step(1.0)
        signal.raise_signal(signal.SIGTERM)
    """).finish(-signal.SIGTERM)

    assert scrape().state() == "terminated"


def test_a_signal_handler_may_call_the_run_during_a_step(processes, scrape):
    processes.python("""
        run = Run()
        def checkpoint(*_):
            with run.stage("checkpointing"):
                run.summary()
        signal.signal(signal.SIGALRM, checkpoint)
        signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
        for _ in range(30_000):
            run.step(1.0)
        signal.setitimer(signal.ITIMER_REAL, 0)
    """).finish()

    assert scrape().value("training_steps_total", phase="train") == 30_000


def test_a_real_collective_timeout_is_named_and_the_peer_is_terminated(processes, scrape):
    script = """
        import datetime, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        group = dist.new_group(timeout=datetime.timedelta(seconds=2))
        with Run():
            if dist.get_rank() == 1:
                time.sleep(100)
            dist.all_reduce(torch.ones(1), group=group)
    """
    processes.torchrun(script, "--nproc-per-node=2").finish(1)

    assert (failure(scrape())[0], scrape().state(rank=1)) == ("collective_timeout", "terminated")


def test_an_exception_from_the_scripts_signal_handler_is_not_swallowed(processes):
    job = processes.python("""
        import numpy
        class Preempted(Exception): pass
        def preempt(*_): raise Preempted
        signal.signal(signal.SIGALRM, preempt)
        run, caught = Run(), 0
        for _ in range(100):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.002)
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    run.step(numpy.float32(1))
                    run.log({"a": 1})
                time.sleep(0.1)
            except Preempted:
                caught += 1
        print(caught)
    """)

    assert (job.finish(), job.log) == ("100\n", "")


def test_sigterm_is_noticed_when_a_native_thread_takes_it(processes, scrape):
    processes.python("""
        import ctypes
        run, library, thread = Run(), ctypes.CDLL(None), ctypes.c_ulong()
        library.pthread_create(ctypes.byref(thread), None, library.pause, None)
        library.pthread_kill(thread, signal.SIGTERM)
        time.sleep(30)
    """).finish(-signal.SIGTERM)

    assert scrape().state() == "terminated"


def test_a_task_that_is_cancelled_because_another_failed_has_that_failure(processes, scrape):
    processes.python("""
        import asyncio
        async def train():
            with Run():
                await asyncio.sleep(100)
        async def main():
            task = asyncio.create_task(train())
            await asyncio.sleep(0)
            raise MemoryError
        asyncio.run(main())
    """).finish(1)

    assert scrape().active("reason", "training_failures_total") == "oom"


@pytest.mark.parametrize(
    "script",
    [
        "try:\n with Run(): sys.exit(2)\nexcept SystemExit: pass",
        "Run()\ntry: sys.exit(2)\nexcept SystemExit: raise SystemExit(0)",
    ],
)
def test_under_the_launcher_a_real_status_of_0_takes_back_an_exit_that_was_caught(processes, scrape, script):
    processes.launch(f"from otel_train import Run\n{script}").finish()

    metrics = scrape()
    assert (metrics.state(), metrics.summary("failures_total")) == ("complete", {"failures_total": 0})
    assert (
        metrics.select("training_last_failure_timestamp_seconds") == metrics.select("training_last_failure_info") == []
    )


def test_os_exit_waits_neither_for_the_device_nor_for_a_thread_that_is_stuck(processes, scrape, tmp_path):
    script = """
        import threading
        from otel_train.recording import life
        from tests.support.fake_torch import GB, FakeTorch
        life.DRAIN_SECONDS = life.DRAIN_SECONDS_AFTER_FAILURE = 1000
        torch = FakeTorch().install()
        torch.cuda.set_device(0).use(GB)
        run, stuck = Run("free"), Run("stuck")
        run.step(torch.tensor(math.nan))
        torch.cuda.catch_up()
        run.step(torch.tensor(1.0))
        torch.cuda.allocator_lock.acquire()
        holder = threading.Thread(target=stuck._session.series.lock.acquire)
        holder.start()
        holder.join()
        os._exit(0)
    """
    processes.python(script, {"PYTHONPATH": ROOT, "_OTEL_TRAIN_LAUNCH": tmp_path}).finish()

    metrics = scrape()
    assert (metrics.state(run="free"), metrics.value("training_first_nonfinite_step")) == ("complete", 1)


def test_a_process_does_not_abort_if_it_ends_while_a_probe_is_inside_torch(processes):
    job = processes.python("""
        import contextlib, datetime, threading, torch.distributed
        is_inside = threading.Event()
        class SlowProbe:
            labels = {"probe": "slow"}
            def read(self):
                is_inside.set()
                with contextlib.suppress(RuntimeError):
                    torch.distributed.HashStore().wait(["key"], datetime.timedelta(seconds=0.15))
                yield from ()
        run = Run()
        run._session.life.probes.add(SlowProbe())
        is_inside.wait()
    """)

    job.finish()

    assert job.log == ""


def test_a_dropped_run_stays_open_until_the_next_and_then_frees_its_threads_and_files(processes, scrape):
    job = processes.paused("""
        import threading
        def count():
            return threading.active_count(), len(os.listdir("/proc/self/fd"))
        Run("first").step(1.0)
        at_first = count()
        for trial in range(30):
            Run(f"trial-{trial}").step(1.0)
        while any(now > then + 1 for now, then in zip(count(), at_first)):
            time.sleep(0.05)
        pause()
    """)

    assert (scrape().state(run="trial-28"), scrape().state(run="trial-29")) == ("complete", "running")
    job.finish()
