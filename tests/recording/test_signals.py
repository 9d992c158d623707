"""Our handlers for SIGTERM and the stack signal: they trigger none of the script's, and go when the run does."""

import os
import signal
import textwrap
import time

import pytest

from otel_train import settings
from otel_train.store import stacks
from otel_train.store.directory import StateDirectory
from tests.support.system import wait_for

PRELUDE = """
import ctypes, faulthandler, glob, threading
from otel_train.recording.background import heartbeat
from otel_train.store.layout import HEARTBEAT
from otel_train.store.stacks import SIGNAL
heartbeat.HEARTBEAT_SECONDS = 0.01
libc = ctypes.PyDLL(None)
def wait_for_stack_file():
    while not any(map(os.path.getsize, glob.glob("state/*.stack"))):
        time.sleep(0.01)
def wait_for_two_heartbeats():
    for _ in range(2):
        earlier = run._session.series.writer.slots[HEARTBEAT]
        while run._session.series.writer.slots[HEARTBEAT] == earlier:
            time.sleep(0.01)
def freeze():
    libc.write(1, b"frozen\\n", 7), libc.read(0, ctypes.create_string_buffer(1), 1)
def dispositions():
    lines = [line.split() for line in open("/proc/self/status") if line.startswith(("SigCgt", "SigIgn", "SigBlk"))]
    return [int(mask, 16) & ~(3 << 31) for _, mask in lines]  # glibc keeps signals 32 and 33 for its threads.
"""


@pytest.fixture
def script(processes):
    return lambda code, **env: processes.python(PRELUDE + textwrap.dedent(code), env)


def stem_in(state):
    return next(state.glob("*.rank")).stem


@pytest.fixture
def signals_sent(state, monkeypatch):
    """Asks for the rank's stack, and returns the signals that this would send."""

    def request():
        sent = []
        with monkeypatch.context() as patch:
            patch.setattr(os, "kill", lambda _, number: sent.append(number))
            stacks.request_stack(StateDirectory(state), stem_in(state), time.time())
        return sent

    return request


@pytest.mark.parametrize(
    "before", ["pass", "signal.signal(signal.SIGUSR1, print)", "os.closerange(3, 9999); wait_for_two_heartbeats()"]
)
def test_a_frozen_rank_gives_its_stack(script, state, before):
    job = script(f"run = Run(); wait_for_stack_file(); {before}; freeze()")
    job.line()

    stacks.request_stack(StateDirectory(state), stem_in(state), time.time())

    assert wait_for(lambda: stacks.read_stack(StateDirectory(state), stem_in(state), 0))[0].function == "freeze"
    job.finish()


TAKEOVERS = {
    "Python handler": "signal.signal(SIGNAL, print)",
    "Python handler, after closerange": "os.closerange(3, 9999); signal.signal(SIGNAL, print)",
    "faulthandler": "faulthandler.register(SIGNAL)",
    "C handlers on all signals": "[libc.signal(number, libc._exit) for number in range(34, 65)]",
    "C handler, some time ago": "libc.signal(SIGNAL, libc._exit); wait_for_two_heartbeats()",
}


@pytest.mark.parametrize("takeover", TAKEOVERS.values(), ids=TAKEOVERS)
def test_no_signal_is_sent_once_the_script_has_taken_it(script, signals_sent, takeover):
    job = script(f"run = Run(); wait_for_stack_file(); pause(); {takeover}; freeze()")
    job.line()
    assert signals_sent() == [stacks.SIGNAL]

    job.go_on()
    job.line()
    assert signals_sent() == []


@pytest.mark.parametrize(
    "before",
    [
        "signal.signal(SIGNAL, print)",
        "libc.signal(SIGNAL, libc._exit)",
        "signal.pthread_sigmask(signal.SIG_BLOCK, [SIGNAL])",
        "os.environ['OTEL_TRAIN_DISABLE'] = 'stacks'",
    ],
)
def test_no_signal_is_sent_if_it_was_never_ours(script, signals_sent, before):
    script(f"{before}; Run(); wait_for_stack_file(); freeze()").line()

    assert signals_sent() == []


def test_release_1_and_this_one_send_no_signal_to_each_others_ranks(script, state, signals_sent):
    script("Run(); wait_for_stack_file(); freeze()").line()
    (path,) = state.glob("*.stack")
    namespace = os.stat("/proc/self/ns/pid").st_ino

    # Release 1 reads three numbers, and sends the signal if the first is its namespace.
    first, idle_thread, training_thread = map(int, path.read_text().split())
    assert first != namespace
    path.write_text(f"{namespace} {idle_thread} {training_thread}\n")
    assert signals_sent() == []


@pytest.mark.parametrize("close", ["run.close()", "threading.Thread(target=run.close).start()"])
@pytest.mark.parametrize("before", ["pass", "signal.signal(signal.SIGTERM, print)"])
def test_a_closed_run_leaves_the_process_as_it_was(script, before, close):
    script(f"""
        {before}
        def process():
            return dispositions(), os.listdir("/proc/self/fd"), sys.modules["_signal"].signal
        earlier, run = process(), Run()
        wait_for_stack_file()
        assert process() != earlier
        {close}
        while threading.active_count() > 1:
            time.sleep(0.01)
        assert process() == earlier, (process(), earlier)
    """).finish()


@pytest.mark.parametrize("number", ["signal.SIGTERM", "SIGNAL"])
@pytest.mark.parametrize(
    ("handle", "status", "output"),
    [
        ("signal.signal(number, lambda *_: print('handled'))", 0, "handled"),
        ("faulthandler.register(number, sys.stdout)", 0, "most recent call first"),
        ("signal.signal(number, signal.SIG_IGN)", 0, ""),
        ("libc.signal(number, libc._exit)", None, ""),
    ],
    ids=["Python", "faulthandler", "ignored", "C"],
)
def test_a_handler_set_during_a_run_outlives_this_run_and_the_next(script, number, handle, status, output):
    job = script(f"""
        number = {number}
        with Run() as run:
            wait_for_stack_file()
            {handle}
        with Run() as run:
            run.step(1.0)
        signal.raise_signal(number)
    """)

    exit_status = signal.SIGTERM if number == "signal.SIGTERM" else stacks.SIGNAL
    assert output in job.finish(exit_status if status is None else status)


def test_heartbeats_do_not_register_with_faulthandler_again(script):
    script("""
        with Run() as run:
            wait_for_stack_file()
            wait_for_two_heartbeats()
            calls, register = [], faulthandler.register
            faulthandler.register = lambda *args, **options: (calls.append(args), register(*args, **options))
            wait_for_two_heartbeats()
            assert not calls, calls
    """).finish()


def test_the_scripts_own_faulthandler_keeps_sigterm(script):
    job = script("""
        faulthandler.register(signal.SIGTERM, sys.stdout, all_threads=False)
        with Run():
            signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
    """)

    assert job.finish().count("most recent call first") == 2


def test_sigterm_still_kills_after_a_library_puts_our_handler_back(script):
    script("""
        libc.signal.restype = ctypes.c_void_p
        with Run():
            ours = libc.signal(signal.SIGTERM, libc._exit)
        libc.signal(signal.SIGTERM, ctypes.c_void_p(ours))
        signal.raise_signal(signal.SIGTERM)
    """).finish(-signal.SIGTERM)


def test_sigterm_is_noticed_in_a_later_run(script, scrape):
    script("Run('first').close(); Run('second'); signal.raise_signal(signal.SIGTERM)").finish(-signal.SIGTERM)

    assert (scrape().state(run="first"), scrape().state(run="second")) == ("complete", "terminated")


def test_disabled_patches_are_not_made(script, state, tmp_path):
    code = "earlier = dispositions(); Run(); wait_for_stack_file(); assert dispositions() == earlier"
    script(code, OTEL_TRAIN_DISABLE="sigterm,stacks,exit_status", **{settings.LAUNCH_VARIABLE: tmp_path}).finish()

    assert {path.suffix for path in state.iterdir()} == {".rank", ".lock", ".stack", ".command"}


def test_a_signal_that_the_script_has_blocked_waits_for_it(script):
    job = script("""
        from otel_train.recording.tensors.transfers import BackgroundRead
        before = dispositions()[0]
        run, read = Run(), BackgroundRead(threading.Event().wait)
        wait_for_two_heartbeats()
        assert dispositions()[0] == before and threading.active_count() >= 4
        numbers = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGRTMIN}
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        for number in numbers:
            os.kill(os.getpid(), number)
        wait_for_two_heartbeats()
        print(signal.sigpending() == numbers)
    """)

    assert job.finish() == "True\n"
