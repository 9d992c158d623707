"""How a logged job ends, and when an error is not its end."""

import json
import subprocess
import sys

import pytest

STEPS = "step=1 loss=2.0\nstep=2 loss=1.9\n"
TRACEBACK = (
    'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n    raise ValueError("loss: nan")\n'
)
PEER_GONE = f"{TRACEBACK}RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer"


def torchruns_account(rank, code):
    return (
        f"{TRACEBACK}torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n=====\ntrain.py FAILED\n"
        "Failures:\n[1]:\n  rank      : 7 (local_rank: 7)\n  exitcode  : -15 (pid: 8)\n-----\n"
        f"Root Cause (first observed failure):\n[0]:\n  rank      : {rank} (local_rank: 1)\n  exitcode  : {code} (pid: 9)\n"
    )


def failures(metrics):
    counted = [one for one in metrics.select("training_failures_total") if one.value]
    return [(int(one.labels["rank"]), one.labels["reason"], one.value) for one in counted]


ENDS = {
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB": "oom",
    "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`": "oom",
    "jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate": "oom",
    "RuntimeError: [enforce fail] DefaultCPUAllocator: can't allocate memory": "oom",
    "MemoryError": "oom",
    "terminate called after throwing an instance of 'std::bad_alloc'\n  what():  std::bad_alloc\nAborted": "oom",
    "slurmstepd: error: Detected 1 oom_kill event in StepId=9.0. Some of the step tasks have been OOM Killed.": "oom",
    "2026-01-02 03:04:05 - root - ERROR - RuntimeError: HIP out of memory": "oom",
    "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 1800000ms for recv": "collective_timeout",
    "Loss is nan, stopping training": "nonfinite",
    f"{TRACEBACK}FloatingPointError: Loss became infinite or NaN at iteration=3!": "nonfinite",
    f"{TRACEBACK}mypackage.BadSample": "exception",
    f"{TRACEBACK}MemoryError\n\nDuring handling of the above exception, another occurred:\n{TRACEBACK}OSError: x": "oom",
    "run.sh: line 3:  4242 Killed                  python train.py": "killed",
    "Killed": "killed",
    "run.sh: line 5: 123 Aborted                 (core dumped) python train.py": "killed",
    "[ERROR] [launch.py:322:sigkill_handler] ['python', 'train.py'] exits with return code = -9": "killed",
    "srun: error: node1: task 0: Exited with exit code 1": "exception",
    "[F ProcessGroupNCCL.cpp:1153] ProcessGroupNCCL's watchdog got stuck for 600 seconds": "collective_timeout",
    "Batch 3: Invalid loss, terminating training": "nonfinite",
    f"ERROR:tensorflow:Model diverged with loss = NaN.\n{TRACEBACK}a.NanLossDuringTrainingError: NaN loss": "nonfinite",
    f"{TRACEBACK}RuntimeError: \n-------\n- Memory not enough:": "oom",
    f"[WARNING] 3 allocator cache flushes since the last step\n{TRACEBACK}KeyError: 1": "exception",
    f"WARNING: failed to allocate, retrying\n{TRACEBACK}MemoryError": "oom",
    "Segmentation fault (core dumped)": "killed",
    f"{TRACEBACK}RuntimeError: CUDA error: uncorrectable ECC error encountered": "hardware",
    "[E904 ProcessGroupNCCL.cpp:1515] Process group watchdog thread terminated with exception: uncorrectable ECC error": "hardware",
    PEER_GONE: "network",
    f"{PEER_GONE}\n{TRACEBACK}MemoryError": "oom",
    f"{TRACEBACK}KeyError: 1\n{PEER_GONE}": "exception",
    f"{TRACEBACK}RuntimeError: {'a long story, ' * 300}and then CUDA out of memory": "oom",
    f"  + Exception Group {TRACEBACK}  | ExceptionGroup: tasks (1 sub-exception)\n    | MemoryError: no room": "oom",
}


@pytest.mark.parametrize(("text", "reason"), ENDS.items(), ids=range(len(ENDS)))
def test_a_fatal_error_is_one_failure_with_its_reason(dump, text, reason):
    metrics = dump(STEPS + text + "\n")

    assert failures(metrics) == [(0, reason, 1)]
    assert metrics.state() == ("killed" if reason == "killed" else "failed")
    assert metrics.summary("loss", "nonfinite_losses_total") == {
        "loss": 1.9,
        "nonfinite_losses_total": reason == "nonfinite",
    }


@pytest.mark.parametrize(
    "text",
    [
        f"{TRACEBACK}ConnectionError: the tracker is down\nstep=3 loss=1.8",
        f"Exception ignored in: <function __del__>\n{TRACEBACK}AssertionError: can only test a child process",
        f"Exception in thread Thread-2:\n{TRACEBACK}OSError: closed",
        f"WARNING:root:Retrying\n{TRACEBACK}TimeoutError",
        "WARNING: ran out of memory, skipping the batch: RuntimeError: CUDA out of memory",
        "lib.py:3: UserWarning: this may raise ValueError: see the manual",
        "Setting the NCCL timeout to 600 s. Out of memory? Lower the batch size.",
        "sample 12: the lion Killed",
        "Error: 0.25",
        f"WARNING:root:Retrying\n{PEER_GONE}",
    ],
    ids=range(10),
)
def test_an_error_that_the_job_outlives_is_no_failure(dump, text):
    metrics = dump(STEPS + text + "\n")

    assert (metrics.state(), failures(metrics)) == ("running", [])


@pytest.mark.parametrize(
    ("before", "code", "reason", "kind"),
    [
        ("", -9, "killed", ""),
        ("", 1, "exception", ""),
        (f"{TRACEBACK}MemoryError\n", 1, "oom", "MemoryError"),
        ("".join(f"[rank5]: {line}\n" for line in f"{TRACEBACK}KeyError: 1".split("\n")), 1, "exception", "KeyError"),
    ],
    ids=["killed", "silent", "unlabelled", "labelled"],
)
def test_torchruns_account_names_the_rank_and_is_no_second_failure(dump, before, code, reason, kind):
    metrics = dump(STEPS + before + torchruns_account(5, code))

    assert failures(metrics) == [(5, reason, 1)]
    assert metrics.value("training_last_failure_info", type=kind) == 1


def test_a_bar_that_is_drawn_once_more_at_the_exit_does_not_undo_the_failure(dump):
    frame = "\rEpoch 0: 10%|█ | {}/90 [00:01<00:09, 9it/s, loss=0.5]".format

    assert failures(dump(f"{frame(7)}{TRACEBACK}KeyError: 1\n{frame(8)}\n")) == [(0, "exception", 1)]


def test_an_error_with_no_traceback_before_the_first_step_is_noise(dump):
    metrics = dump(f"AttributeError: 'MessageFactory' object has no attribute 'GetPrototype'\n{STEPS}")

    assert (failures(metrics), metrics.value("training_restarts_total")) == ([], 0)


def test_training_that_begins_again_is_a_restart(dump):
    metrics = dump(f"{STEPS}step=3 loss=nan lr=1\nMemoryError\n{STEPS}")

    expected = {"restarts_total": 1, "failures_total reason=oom": 1, "nonfinite_losses_total": 1, "learning_rate": None}
    assert (metrics.state(), metrics.summary(*expected)) == ("running", expected)


def epochs(first, last, total, line):
    return "".join(line.format(f"{epoch}/{total}") + "\n" for epoch in range(first, last + 1))


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        ("step 100/100 loss=1", "complete"),
        ("step 900/1050 loss=1\nstep 1000/1050 loss=1", "complete"),
        ("step 800/1050 loss=1\nstep 900/1050 loss=1", "running"),
        ("epoch 1/2 step 100/100 loss=1", "running"),
        ("epoch 1 step 100/100 loss=1", "running"),
        ("epoch 2/2 step 100/100 loss=1", "complete"),
        (epochs(1, 3, 3, "Epoch {} loss=1"), "complete"),
        (epochs(0, 2, 3, "Epoch {} loss=1"), "complete"),
        (epochs(1, 2, 3, "Epoch {} loss=1"), "running"),
        ("Epoch 1/2\nloss=1.0\nloss=1.0\nEpoch 2/2\nloss=1.0", "running"),
        (f"{STEPS}2026-01-02 03:04:05 INFO Training finished.", "complete"),
        (f"{STEPS}Finished Training", "complete"),
        (f"{STEPS}INFO:tensorflow:Loss for final step: 1.61.", "complete"),
        (f"{STEPS}FatalError: `Termination signal` is detected by the operating system.", "terminated"),
        (
            "epoch: 0/1, total step: 9, (loss_avg_rank: 1)\ntime_escaped_epoch: 0.5 hours, estimated to finish 4 data_slices",
            "running",
        ),
        (f"{STEPS}We will mail you when training is finished.", "running"),
        (f"{STEPS}Training complete!\nstep=3 loss=1", "running"),
        (f"{STEPS}Training complete!\n{TRACEBACK}OSError: disk full", "failed"),
        (f"{STEPS}{TRACEBACK}KeyboardInterrupt", "terminated"),
        (f"{STEPS}{TRACEBACK}asyncio.exceptions.CancelledError\n{TRACEBACK}KeyboardInterrupt", "terminated"),
        (f"{STEPS}{TRACEBACK}asyncio.exceptions.CancelledError\n{TRACEBACK}TimeoutError", "failed"),
        (f"{STEPS}slurmstepd: error: *** JOB 9 ON a CANCELLED AT 2026-01-02T03:04:05 ***\nKilled", "terminated"),
    ],
)
def test_the_end_of_training_is_recognised(dump, text, outcome):
    assert dump(text + "\n").state() == outcome


MEGATRON = (
    " iteration {}/ 900 | learning rate: 1E-4 | number of skipped iterations: 10 | number of nan iterations: {} |\n"
)
FUNASR = "train, rank: 0, total step: {}, (loss_avg_rank: 1.0)\n"
SKIPPED = "The grad norm is nan. Skipping updating the model.\n"


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("".join(f"step={step} loss=0.0 grad_norm=nan\n" for step in (100, 200)), 101),
        ("step=1 loss=1 grad_norm=inf\nstep=2 loss=1 grad_norm=nan\nstep=3 loss=1 grad_norm=2", 0),
        ("".join(MEGATRON.format(step, 10) for step in (10, 20, 30)), 21),
        ("".join(MEGATRON.format(step, 0) for step in (10, 20, 30)), 0),
        ("".join(SKIPPED * 50 + FUNASR.format(step) for step in (50, 100, 150, 200)), 101),
        ("".join(SKIPPED + FUNASR.format(step) for step in (50, 100, 150, 200)), 0),
    ],
    ids=["stays", "recovers", "Megatron's NaN", "Megatron's warm-up", "FunASR skips all", "FunASR skips a few"],
)
def test_the_streak_of_bad_gradients_is_in_steps(dump, text, steps):
    assert dump(text).value("training_nonfinite_gradients_streak") == steps


@pytest.mark.parametrize(
    ("loss", "count", "expected"),
    [(" lm loss: 2.5 |", 3, (3, 2.5)), ("", 10, (10, None)), (" lm loss: nan |", 1, (1, "nan")), ("", 0, (0, 3.0))],
    ids=["some steps", "all steps", "printed too", "none"],
)
def test_the_nan_losses_that_megatron_only_counts_are_counted(dump, loss, count, expected):
    line = " iteration {}/ 900 | learning rate: 1E-4 |{} number of nan iterations: {} |\n".format

    metrics = dump(line(10, " lm loss: 3.0 |", 0) + line(20, loss, count))

    assert tuple(metrics.summary("nonfinite_losses_total", "loss").values()) == expected


@pytest.mark.parametrize(
    ("before", "rank"),
    [
        ("Rank 1: ", 1),
        ("[GPU 1] ", 1),
        ("2026-01-02 03:04:05 ERROR [rank 1] ", 1),
        ("2026-01-02 03:04:05 - rank=1 - ERROR - Training crashed\n", 1),
        ("Exception on rank 1:\n", 1),
        ("Rank 2 failed:\nRank 1: ", 1),
        ("Rank 1 failed:\nLoading the next shard\n", 0),
        ("Rank 1: loading the next shard\n", 0),
        ("Rank 1: step 3, loss 1.0, word error 0.5\n", 0),
        ("Failed to reach rank 1\n", 0),
        ("Error on local rank 1\n", 0),
        ("Error: GPU 1 is busy\n", 0),
        ("2026-01-02 03:04:05 ERROR rank=1 no data\n", 1),
        ("Rank 1 failed at step 2, loss 0.5:\n", 1),
        ("ERROR: timed out waiting on rank 3\n", 0),
        ("ERROR: rank 3 did not reach the barrier\n", 0),
        ("ERROR: could not build the adapter (rank=16, alpha=32)\n", 0),
        ("[rank 3] INFO loaded 1000 samples, 0 failed\n", 0),
    ],
)
def test_a_traceback_belongs_to_the_rank_that_introduces_it(dump, before, rank):
    assert failures(dump(f"{STEPS}{before}{TRACEBACK}KeyError: 1\n")) == [(rank, "exception", 1)]


ALL_STEP = "".join(f"[rank{rank}] step=1 loss=2.0\n" for rank in range(3))
CAUGHT = f"Rank 1 failed:\n{TRACEBACK}KeyError: 1\n"
NAMED = {
    "the job goes on": (f"{STEPS}{CAUGHT}step=3 loss=1.8\n", []),
    "torchrun knows better": (STEPS + CAUGHT + torchruns_account(5, 1), [(5, "exception", 1)]),
    "two ranks": (
        f"{ALL_STEP}{CAUGHT}Rank 2 failed:\n{TRACEBACK}MemoryError\n",
        [(1, "exception", 1), (2, "oom", 1)],
    ),
    "a chain": (
        f"{ALL_STEP}{CAUGHT}\nDuring handling of the above exception, another exception occurred:\n\n"
        f"{TRACEBACK}RuntimeError: CUDA error: uncorrectable ECC error encountered\n",
        [(1, "hardware", 1)],
    ),
    "a later traceback": (
        f"{ALL_STEP}[rank 1] WARNING: error, retrying\n{TRACEBACK}OSError\nSaving\n{TRACEBACK}KeyError: 1\n",
        [(0, "exception", 1)],
    ),
    "the scheduler's reason": (
        f"{ALL_STEP}[rank1]: RuntimeError: DataLoader worker (pid 9) exited unexpectedly\n"
        "slurmstepd: error: Detected 1 oom_kill event in StepId=9.0.\n",
        [(1, "oom", 1)],
    ),
}


@pytest.mark.parametrize(("text", "expected"), NAMED.values(), ids=NAMED)
def test_what_follows_a_ranks_error_is_weighed_with_it(dump, text, expected):
    assert failures(dump(text)) == expected


def test_past_the_limit_on_ranks_a_nan_and_a_failure_still_show(dump, caplog):
    steps = "".join(f"[rank{rank}]: step=1 loss={'nan' if rank == 1050 else 2.0}\n" for rank in range(1100))

    metrics = dump(steps + "[rank1090]: torch.OutOfMemoryError: CUDA out of memory.\n")

    assert len(metrics.select("training_rank_info")) == 1026
    assert metrics.value("training_nonfinite_losses_total", rank="1050", phase="train") == 1
    assert failures(metrics) == [(1090, "oom", 1)]
    assert caplog.text.count("has over 1024 ranks") == 1


OOM = "torch.OutOfMemoryError: CUDA out of memory."
SPAWN = f"{TRACEBACK}torch.multiprocessing.spawn."
TOLD_BY_OTHERS = {
    f"{SPAWN}ProcessRaisedException: \n\n-- Process 2 terminated with the following error:\n{TRACEBACK}{OOM}": (
        2,
        "oom",
    ),
    f"{SPAWN}ProcessExitedException: process 2 terminated with signal SIGKILL": (2, "killed"),
    f"{SPAWN}ProcessExitedException: process 3 terminated with exit code 1": (3, "exception"),
    "srun: error: gpu-03: task 5: Segmentation fault (core dumped)": (5, "killed"),
    f"{TRACEBACK}ValueError: x\nsrun: error: gpu-03: task 5: Out Of Memory": (5, "oom"),
    "srun: error: gpu-03: tasks 4-7: Killed": (4, "killed"),
    "run.sh: line 3:  4123 Floating point exception(core dumped) python train.py": (0, "killed"),
    "run.sh: line 3:  4123 Aborted                 python train.py": (0, "killed"),
    "zsh: killed     python train.py": (0, "killed"),
    "YOUR APPLICATION TERMINATED WITH THE EXIT STRING: Killed (signal 9)": (0, "killed"),
    "mpirun detected that one or more processes exited with non-zero status, thus causing": (0, "exception"),
    "ERROR all_reduce failed: CUDA out of memory. Try reducing the batch size.": (0, "oom"),
    "Training failed with error: CUDA out of memory.": (0, "oom"),
    "TERM_MEMLIMIT: job killed after reaching LSF memory usage limit.": (0, "oom"),
    "2024-03-01 10:00:01 ERROR Training failed: CUDA out of memory. Tried to allocate 2.00 GiB": (0, "oom"),
    "[CUDA ERROR] at file train_gpt2.cu:382:\nout of memory": (0, "oom"),
    json.dumps({"level": "error", "rank": 1, "exc_info": TRACEBACK + OOM}): (1, "oom"),
}


@pytest.mark.parametrize(("text", "expected"), TOLD_BY_OTHERS.items(), ids=range(len(TOLD_BY_OTHERS)))
def test_a_failure_that_a_launcher_or_a_logger_tells_has_its_rank_and_reason(dump, text, expected):
    assert failures(dump(f"{STEPS}{text}\n")) == [(*expected, 1)]


@pytest.mark.parametrize(
    "text",
    [
        "ERROR CUDA out of memory, retrying with half the batch",
        "ERROR CUDA out of memory in validation batch 3, continuing",
        "Checkpoints every 10 steps; saving final model to out/final when done",
        "Finished training in epoch 1, starting validation",
        json.dumps({"level": "info", "exception": TRACEBACK + OOM}),
    ],
)
def test_an_end_that_is_only_spoken_of_ends_nothing(dump, text):
    assert dump(f"{STEPS}{text}\n").state() == "running"


@pytest.mark.parametrize("summary", ["wandb: Run summary:\nwandb: step 3\nwandb: loss 7", "Average training loss: 7"])
@pytest.mark.parametrize(("end", "state"), [(TRACEBACK + OOM, "failed"), ("Training finished", "complete")])
def test_a_summary_after_the_end_changes_nothing(dump, end, state, summary):
    metrics = dump(f"{STEPS}{end}\n{summary}\n")

    assert metrics.state() == state
    assert metrics.summary("step", "loss", "restarts_total") == {"step": 2, "loss": 1.9, "restarts_total": 0}


def test_lines_that_python_had_buffered_do_not_undo_the_failure(dump, tmp_path):
    (tmp_path / "job.py").write_text("for step in range(50): print(f'step {step} loss 2')\nraise MemoryError")
    with open(tmp_path / "job.log", "w") as log:
        subprocess.run([sys.executable, "-E", "-m", "job"], cwd=tmp_path, stdout=log, stderr=log)

    metrics = dump(tmp_path / "job.log")

    assert (failures(metrics), metrics.value("training_step")) == ([(0, "oom", 1)], 49)


@pytest.mark.parametrize(
    ("text", "state"),
    [
        ("[exiting program after 230.1 minutes] datetime: 2024-03-01 10:00:00", "complete"),
        ("Saving final model to out/model.pt", "complete"),
        ("[10:05:06.223456] Training time 0:05:06", "complete"),
        ("=>> PBS: job killed: walltime 3620 exceeded limit 3600", "terminated"),
        ("TERM_RUNLIMIT: job killed after reaching LSF run time limit.", "terminated"),
    ],
)
def test_an_end_that_is_no_failure_is_seen(dump, text, state):
    assert dump(f"{STEPS}{text}\n").state() == state
