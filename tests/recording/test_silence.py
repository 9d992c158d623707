"""What a silent rank finds out about itself. The training loop runs on a thread, and the test is its heartbeat."""

import contextlib
import os
import queue
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from otel_train.model.places import Frame, own_frame
from otel_train.recording.background import heartbeat
from otel_train.recording.run import session_of
from otel_train.recording.silence import activity, helpers
from otel_train.store.directory import StateDirectory
from otel_train.store.evidence import Evidence
from otel_train.store.reader import read_rank


class Rank:
    def __init__(self, run, clock, state):
        self.run, self._clock, self._directory = run, clock, StateDirectory(state)
        self.life = session_of(run).life
        self._arrived, self._released = threading.Semaphore(0), queue.SimpleQueue()
        self.is_over = False

    def start(self, script):
        self.thread = threading.Thread(target=script, args=(self.run, self.hang), daemon=True)
        self.thread.start()
        assert self._arrived.acquire(timeout=30)

    def hang(self):
        self._arrived.release()
        if not self.is_over:
            self._released.get()

    def go_on(self):
        self._released.put(None)
        assert self._arrived.acquire(timeout=30)

    def end(self):
        self.is_over = True
        self._released.put(None)

    def after(self, *gaps):
        """The silence after a heartbeat at the end of each gap."""
        for seconds in gaps:
            self._clock.advance(seconds)
            self.life.heartbeat.beat()
            self.life.heartbeat.sample()
        return self.read().evidence.silence

    def read(self):
        return read_rank(self._directory, self.life.requested_key.stem, self._clock.wall())


@pytest.fixture
def rank(monkeypatch, start_run, clock, state):
    monkeypatch.setattr(heartbeat, "HEARTBEAT_SECONDS", 3600)
    rank = Rank(start_run(run_id="a"), clock, state)
    yield rank
    rank.end()


def train(run, hang, hangs_at=None, steps=3):
    for step in range(steps):
        run.step(1.0)
        if step == hangs_at:
            hang()


def hang_in_the_loop(run, hang):
    train(run, hang, hangs_at=1)
    hang()


def test_a_sample_comes_after_5_seconds_and_goes_with_the_next_step(rank, clock, state):
    rank.start(hang_in_the_loop)
    began = clock.wall()
    assert rank.after(4) is None

    silence = rank.after(2, 20)
    assert (silence.began, silence.sampled, silence.last_activity) == (began, began + 26, None)
    assert [frame.function for frame in silence.stack[:3]] == ["hang", "train", "hang_in_the_loop"]
    assert rank.read().stack == silence.stack

    rank.go_on()
    assert rank.read().evidence.silence is None
    assert (rank.after(1), list(state.glob("*.evidence"))) == (None, [])


def upload_after_the_loop(run, hang):
    with contextlib.suppress(ImportError):
        pass
    train(run, hang)
    for _ in range(2):
        hang()


def upload_before_a_break(run, hang):
    while True:
        run.step(1.0)
        if run.summary()["step"] == 2:
            hang()
            break


def hang_between_epochs(run, hang):
    for _ in range(2):
        train(run, hang)
        hang()


def hang_in_a_handler_of_the_loop(run, hang):
    for _ in range(2):
        try:
            run.step(1.0)
            next(iter(()))
        except StopIteration:
            hang()


def hang_in_a_second_training(run, hang):
    train(run, hang, steps=200)
    train(run, hang, hangs_at=1)


def hang_in_a_second_loop(run, hang):
    train(run, hang, steps=200)
    for _ in range(2):
        run.step(1.0)
        hang()


def hang_before_an_error_in_the_loop(run, hang):
    def loop():
        for _ in range(2):
            run.step(1.0)
            if run.summary()["step"] == 2:
                hang()
                raise ValueError

    with contextlib.suppress(ValueError):
        loop()


def hang_with_no_loop_in_python(run, hang):
    list(map(run.step, [1.0, 1.0]))
    hang()


@pytest.mark.parametrize(
    "script",
    [
        *(upload_after_the_loop, upload_before_a_break, hang_in_the_loop, hang_between_epochs),
        *(hang_in_a_handler_of_the_loop, hang_in_a_second_training, hang_in_a_second_loop, hang_with_no_loop_in_python),
        hang_before_an_error_in_the_loop,
    ],
)
def test_work_after_the_loop_is_told_from_a_hang_inside_it(rank, script):
    rank.start(script)

    silence = rank.after(6, 1)
    assert (silence.has_left_loop, silence.handling) == (script.__name__.startswith("upload"), None)


def test_another_line_or_a_batch_shows_work(rank, clock):
    def script(run, hang):
        run.step(1.0)
        hang()
        hang()
        for _ in run.batches(range(3)):
            hang()

    rank.start(script)
    assert rank.after(6, 1).last_activity is None

    for _ in range(3):
        rank.go_on()
        assert rank.after(1, 1, 1).last_activity == clock.wall() - 2


def test_a_poll_is_no_work(rank):
    def script(run, hang):
        run.step(1.0)
        hang()
        while not rank.is_over:
            with contextlib.suppress(queue.Empty):
                queue.Queue().get(timeout=0.05)

    rank.start(script)
    rank._released.put(None)
    while rank.after(6).stack[0].function != "wait":
        time.sleep(0.01)
    settled = rank.after(1).last_activity

    silence = rank.after(*[1] * 50)
    assert (silence.last_activity, silence.handling) == (settled, None)


def sample_until(rank, is_reached):
    deadline = time.monotonic() + 30
    while not is_reached(silence := rank.after(6)):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return silence


@pytest.mark.parametrize("way", ["subprocess", "system", "pool", "unrelated"])
def test_a_child_that_computes_is_work_only_while_the_rank_waits_for_it(rank, monkeypatch, tmp_path, way):
    monkeypatch.setattr(activity, "_COMPUTING_SHARE", 0.0)  # The machine may be loaded.
    marker = tmp_path / "running"
    marker.touch()
    command = f"while [ -e {marker} ]; do :; done"
    child = subprocess.Popen(command, shell=True) if way == "unrelated" else None
    pool = ThreadPoolExecutor(1)
    wait = {
        "subprocess": lambda: subprocess.run(command, shell=True),
        "system": lambda: os.system(command),
        "pool": lambda: pool.submit(os.system, command).result(),
        "unrelated": rank.hang,
    }[way]
    try:
        rank.start(lambda run, hang: (run.step(1.0), hang() if child else rank._arrived.release(), wait()))
        if child:
            used = helpers.cpu_seconds()
            assert sample_until(rank, lambda _: helpers.cpu_seconds() > used + 0.3).last_activity is None
        else:
            # A change of line can pass for work once, but not again and again.
            times = set()
            sample_until(rank, lambda silence: times.add(silence.last_activity) or len(times) > 3)
    finally:
        marker.unlink()
        pool.shutdown()
        if child:
            child.wait()


def test_a_child_that_sleeps_is_no_work(rank):
    with subprocess.Popen("cat", stdin=subprocess.PIPE) as child:
        rank.start(lambda run, hang: (run.step(1.0), rank._arrived.release(), child.wait()))
        settled = sample_until(rank, lambda silence: silence.stack[0].function == "_try_wait").last_activity
        assert rank.after(*[1] * 10).last_activity == settled


@pytest.mark.parametrize(("file", "is_work"), [("/site-packages/scipy/linalg.py", True), ("/me/train.py", False)])
def test_one_long_call_is_work_only_where_it_cannot_be_a_wait_for_a_gpu(monkeypatch, file, is_work):
    used = iter((0.0, 100.0))
    monkeypatch.setattr(activity.threads, "cpu_seconds", lambda _: next(used))
    signs, stacks = activity.Activity(0), {threading.get_ident(): (Frame(file, 7, "sqrtm"),)}

    assert [signs.is_shown(stacks, (), 0) for _ in range(2)] == [False, is_work]
    activity.stop_listening()


def test_an_error_that_is_still_handled_is_shown_masked(rank):
    def load():
        raise OSError("cannot read https://me:hunter2@example.com/shard7")

    def script(run, hang):
        run.step(1.0)
        with contextlib.suppress(OSError):
            try:
                load()
            finally:
                with run.stage("checkpointing"):
                    hang()

    rank.start(script)

    error = rank.after(6, 1, 1).handling
    assert (error.type, own_frame(error.stack).function) == ("OSError", "load")
    assert "shard7" in error.message
    assert "hunter2" not in error.message


def train_in_a_handler(run, hang):
    try:
        raise FileNotFoundError("no checkpoint")
    except FileNotFoundError:
        train(run, hang, hangs_at=0, steps=1)
        hang()
        hang()


def retry(run, hang):
    run.step(1.0)
    for _ in range(3):
        try:
            raise FileNotFoundError("not yet")
        except FileNotFoundError:
            hang()


@pytest.mark.parametrize("script", [train_in_a_handler, retry])
def test_an_error_that_the_script_lives_with_is_no_evidence(rank, script):
    rank.start(script)
    for _ in range(2):
        assert rank.after(6).handling is None
        rank.go_on()
    assert rank.after(1).handling is None


def test_ctrl_c_keeps_the_sample_although_it_leaves_a_stage(rank):
    rank.start(lambda run, hang: (run.stage("evaluating"), run.step(1.0), hang()))
    silence = rank.after(6)

    rank.run.stage("training")
    rank.run.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)

    assert (rank.read().state, rank.read().evidence.silence) == ("terminated", silence)


def test_the_evidence_comes_back_and_is_never_a_forks_or_an_earlier_attempts(rank, state, start_run):
    rank.life.evidence.note(loss_scale=2.0)
    rank.after(1)
    shutil.rmtree(state)
    rank.after(1)
    assert rank.read().evidence.loss_scale == 2

    def overwrite():
        rank.life.evidence.note(loss_scale=4.0)
        rank.life.evidence.save()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "getpid", lambda: 1)
        overwrite()
    assert rank.read().evidence.loss_scale == 2

    rank.run.close()
    start_run(run_id="a")
    overwrite()
    assert (rank.read().evidence, list(state.glob("*.evidence"))) == (Evidence(attempt=1), [])
