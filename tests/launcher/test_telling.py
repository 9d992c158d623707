"""What `otel-train run` and the exporters tell of real jobs, and how `--stop-on` ends them."""

import contextlib
import fcntl
import os
import pty
import re
import signal
import struct
import subprocess
import sys
import termios
import urllib.request
from pathlib import Path

import pytest

from otel_train.launcher.relay import set_apart
from otel_train.store import presence
from otel_train.store.directory import StateDirectory
from tests.support.otlp import OtlpReceiver, attributes
from tests.support.system import is_running, wait_for
from tests.support.torch_features import GLOO_HAS_A_RECORDER
from tests.support.webhook import SECRET, Webhook

RUN = (sys.executable, "-m", "otel_train", "run")
NAN = "print('step=3 loss=2'); print('step=4 loss=nan', flush=True)\n"
TOLD = "otel-train: warning: train had a NaN or infinite loss at step 4"


@pytest.fixture
def webhook():
    with Webhook() as webhook:
        yield webhook


@pytest.mark.parametrize("wrapper", ['exec "$@"', '"$@" 2>&1 | cat >&2'], ids=["file", "pipe"])
def test_a_finding_has_lines_of_its_own_that_are_not_read_back(processes, scrape, wrapper):
    script = processes.unmodified(
        f"{NAN}os.write(2, b'step=5 lo'); sys.stdin.readline(); os.write(2, b'ss=0.5\\n')",
    )
    # Our lines repeat the run's name.
    launch = processes.start("sh", "-c", wrapper, "sh", *RUN, "--name=x step=9 loss=nan", sys.executable, script)
    wait_for(lambda: "step=5 lo\notel-train: warning: x step=9 loss=nan had a NaN" in launch.log)
    launch.finish()

    expected = {"nonfinite_losses_total": 1, "step": 5, "loss": 0.5}
    assert scrape().summary(*expected) == expected
    assert launch.log.count("otel-train: warning") == 1


def test_a_bar_on_a_terminal_is_drawn_again_below_a_finding(processes):
    pytest.importorskip("tqdm")
    script = processes.unmodified(f"{NAN}import tqdm; bar = tqdm.tqdm(total=7); sys.stdin.readline()")
    terminal, jobs = pty.openpty()
    fcntl.ioctl(jobs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    with subprocess.Popen([*RUN, sys.executable, script], stdin=subprocess.PIPE, stdout=jobs, stderr=jobs) as launch:
        os.close(jobs)
        shown = b""
        while shown.count(b"0/7") < 2:
            shown += os.read(terminal, 9999)
        launch.communicate()
    os.close(terminal)

    assert re.search(rf"0/7[^\n]*\r\x1b\[2K{TOLD}(.*\r\n)+ +0%\|", shown.decode(errors="ignore"))


@pytest.mark.parametrize(
    ("recent", "written"),
    [
        (b"\rbar\r\n", b"ours\n"),
        (b"done\r\nName? ", b"\nours\n"),
        (b"\r1/7\r2/7", b"\r\x1b[2Kours\n2/7"),
        (b"\rold bar\nName? ", b"\nours\n"),
        (b"\router\n\rinner\x1b[A", b"\r\x1b[Jours\n"),
        (b"a\nb\r\x1b[2K\x1b[1A\x1b[2Kc\nd", b"\r\x1b[2K\x1b[1A\x1b[2Kours\nc\nd"),
    ],
    ids=["whole line", "prompt", "bar", "prompt after a bar", "nested tqdm", "rich"],
)
def test_each_kind_of_unfinished_line_makes_room(recent, written):
    assert set_apart(b"ours\n", recent, is_terminal=True) == written


@pytest.mark.parametrize("fault", ["full", "no reader"])
def test_a_useless_standard_error_holds_nothing_up(processes, webhook, fault):
    reader, errors = os.pipe()
    if fault == "full":
        os.write(errors, bytes(fcntl.fcntl(errors, fcntl.F_GETPIPE_SZ)))
    else:
        os.close(reader)
    script = processes.unmodified(f"{NAN}sys.stdin.readline(); print('went on', flush=True); sys.stdin.readline()")
    command = [*RUN, "--notify", webhook.url, sys.executable, script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, bufsize=0) as launch:
        try:
            wait_for(lambda: webhook.messages)
            launch.stdin.write(b"\n")
            assert [launch.stdout.readline() for _ in range(3)][-1] == b"went on\n"
            launch.terminate()

            assert launch.wait(60) == -signal.SIGTERM
        finally:
            launch.kill()
            for descriptor in (errors, reader) if fault == "full" else (errors,):
                os.close(descriptor)


@pytest.mark.parametrize("server", ["started", "serve"])
def test_the_pages_real_address_is_printed(processes, server):
    if server == "serve":
        serve = processes.otel_train("serve")
        wait_for(lambda: "Serving" in serve.log)
    launch = processes.launch("pause()", env={"OTEL_TRAIN_SERVE": int(server == "started")})
    url = wait_for(lambda: re.search(r"the status page is at (\S+)", launch.log))[1]

    with urllib.request.urlopen(url) as page:
        assert b"<html" in page.read()


def test_a_dead_exporters_address_is_not_printed(processes):
    processes.serve().stop()
    launch = processes.launch("pass")
    launch.finish()

    assert "status page" not in launch.log


def test_quiet_leaves_the_summary_and_the_notifications(processes, webhook):
    processes.serve()
    launch = processes.launch(f"{NAN}sys.stdin.readline()", "--quiet", "--notify", webhook.apprise_url)
    wait_for(lambda: webhook.messages)
    assert launch.log == ""
    launch.finish()

    assert "had a NaN or infinite loss" in launch.log


def test_a_failure_is_told_once_before_the_launcher_ends_and_the_url_stays_secret(
    processes, webhook, autostart_url, state
):
    collector = OtlpReceiver("grpc")
    script = "run = Run(); run.step(1.0); pause(dict(os.environ)); raise MemoryError"
    command = ("run", "--notify", webhook.url, sys.executable, processes.script(script))
    launch = processes.otel_train(*command, env=collector.environment)
    environment = launch.line()
    wait_for(lambda: "status page" in launch.log)
    exporter = presence.read_status(StateDirectory(state)).pid
    arguments = Path(f"/proc/{exporter}/cmdline").read_text()
    launch.finish(1)
    told = (webhook.told(), [attributes(event)["training.finding.kind"] for event in collector.events])
    # The second SIGINT cuts its lingering short.
    wait_for(lambda: not is_running(exporter) or os.kill(exporter, signal.SIGINT))
    collector.close()

    assert told == ([("failure", "opened", "critical")], ["failure"])
    assert (len(webhook.messages), len(collector.events)) == (1, 1)
    files = [path.read_text(errors="replace") for path in state.iterdir()]
    assert not [text for text in (environment, arguments, launch.log, *files) if SECRET in text]
    assert (state / "exporter.log").read_text().count("Serving /") == 1


def test_the_exporter_of_a_plain_run_notifies_of_that_run_alone(processes, webhook, autostart_url):
    processes.python("with Run('earlier'): raise MemoryError", {"OTEL_TRAIN_SERVE": 0}).finish(1)
    processes.python("with Run('own'): raise MemoryError", {"OTEL_TRAIN_NOTIFY": f" {webhook.url}\n"}).finish(1)

    assert [message["run"] for message in wait_for(lambda: webhook.messages)] == ["own"]


def test_serve_judges_as_it_ends_and_does_not_repeat_itself_after_a_restart(processes, webhook):
    for name in ("first", "second"):
        exporter = processes.serve("--linger=0", "--notify", webhook.url)
        processes.python(f"with Run('{name}'): raise MemoryError").finish(1)
        assert exporter.stop(signal.SIGTERM) == 0

    assert [message["run"] for message in webhook.messages] == ["first", "second"]


@pytest.mark.parametrize(
    ("arguments", "env", "error"),
    [
        (["run", "--notify", f"nosuch://{SECRET}", "echo"], {}, "URL 1 of --notify"),
        (
            ["run", "--notify", "http://127.0.0.1:1", f"http://127.0.0.1:1/{SECRET}", "echo"],
            {},
            "a --notify of its own",
        ),
        (["serve", "--notify", "http://127.0.0.1:1", f"http://127.0.0.1:1/{SECRET}"], {}, "a --notify of its own"),
        (["serve"], {"OTEL_TRAIN_NOTIFY": f"http://127.0.0.1:1 {SECRET}"}, "URL 2 of --notify"),
        (["run", "--stop-on", "stall,nan", "echo"], {}, "no such kind of finding as 'nan'"),
        (["run", "echo"], {"OTEL_TRAIN_MUTE": "hang"}, "OTEL_TRAIN_MUTE"),
        (["run", "echo"], {"OTEL_TRAIN_STALL_LIMIT": "0"}, "not a number above 0"),
    ],
)
def test_bad_settings_are_refused_before_the_job_starts(processes, arguments, env, error):
    process = processes.otel_train(*arguments, env=env)

    assert (process.stdout.read(), process.wait() > 0) == ("", True)
    assert error in process.log
    assert SECRET not in process.log


def test_the_flags_that_tune_the_ranks_reach_them(processes):
    script = "echo $OTEL_TRAIN_STALL_LIMIT $OTEL_TRAIN_NAN_ORIGIN"

    assert processes.otel_train("run", "--stall-limit=90", "--nan-origin", "sh", "-c", script).finish() == "90.0 1\n"


def test_stop_on_ends_every_process_of_the_job_and_no_other(processes, state):
    script = processes.script("""
        import subprocess
        STUBBORN = ["sh", "-c", "trap '' TERM; echo $$; exec sleep 300"]
        def start(command, **options):
            return int(subprocess.Popen(command, stdout=subprocess.PIPE, **options).stdout.readline())
        own_session = start(STUBBORN, start_new_session=True)
        no_environment = start(STUBBORN, env={})
        orphan = start(["setsid", "--fork", *STUBBORN])
        stopped = start(STUBBORN)
        os.kill(stopped, signal.SIGSTOP)
        signal.signal(signal.SIGTERM, lambda *_: (print("saved", flush=True), sys.exit(0)))
        print(own_session, no_environment, orphan, stopped, flush=True)
        os.environ["OTEL_TRAIN_SERVE"] = "1"
        Run().step(math.nan)
        time.sleep(300)
    """)
    # The bystander shares the job's process group.
    wrapper = 'sleep 300 >/dev/null & echo $!; exec "$@"'
    options = ("--stop-on=stall,nonfinite_loss", "--stop-grace=1", "--quiet")
    launch = processes.start("sh", "-c", wrapper, "sh", *RUN, *options, sys.executable, script)
    bystander, pids = int(launch.line()), list(map(int, launch.line().split()))
    try:
        assert (launch.wait(60), launch.line()) == (1, "saved")
        assert not any(map(is_running, pids))
    finally:
        for pid in filter(is_running, pids):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    assert is_running(bystander)
    assert is_running(wait_for(lambda: presence.read_status(StateDirectory(state))).pid)
    assert "stopping the job (--stop-on nonfinite_loss): train had a NaN" in launch.log
    assert "train was killed by otel-train (--stop-on nonfinite_loss)" in launch.log


def test_stop_on_ends_torchruns_hung_ranks_and_their_workers(processes):
    launch = processes.launch(
        """
        import torch, torch.distributed as dist
        model = torch.nn.Linear(2, 1)
        # Its slow imports come before the process is a rank, or they would count against the stall limit.
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
        loader = torch.utils.data.DataLoader(torch.randn(99, 2), num_workers=1, multiprocessing_context="fork")
        for step, batch in enumerate(loader):
            if step == 9:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                os.write(1, b"%d %d\\n" % (os.getpid(), torch.multiprocessing.active_children()[0].pid))
                if dist.get_rank() == 1:
                    time.sleep(300)
            model(batch).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        """,
        *("--stop-on=stall", "--stall-limit=8", "--stop-grace=1"),
        ranks=2,
    )
    pids = [int(pid) for _ in range(2) for pid in launch.line().split()]
    launch.finish(1)

    assert not any(map(is_running, pids))
    assert re.search(r"otel-train: (now )?(warning|critical): train has hung ", launch.log), launch.log
    assert bool(re.search("stopping the job .* train has hung .* rank 1 ", launch.log)) == GLOO_HAS_A_RECORDER, (
        launch.log
    )


def test_a_job_that_ends_before_it_is_stopped_still_fails_and_the_next_launch_is_not_blamed(processes):
    options = ("--run-id=same", "--stop-on=nonfinite_loss,failure")
    processes.launch(NAN, *options).finish(1)
    processes.launch(f"{NAN}raise MemoryError", *options).finish(1)
    healthy = processes.launch("for step in range(40): print(f'step={step} loss=1'); time.sleep(0.1)", *options)
    healthy.finish()

    assert healthy.log.startswith("otel-train: train finished")
    assert "NaN" not in healthy.log
    assert "fail" not in healthy.log


def test_a_rank_that_was_terminated_alone_is_blamed_unless_the_job_was_cancelled(processes):
    script = processes.script("""
        import subprocess
        if len(sys.argv) > 1:
            Run(rank=int(sys.argv[1])).step(1.0)
            pause()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        ranks = [subprocess.Popen([sys.executable, __file__, rank], **pipes) for rank in "10"]
        pause(*(rank.stdout.readline() for rank in ranks))
        for rank in ranks:
            rank.terminate()
            rank.wait()
            time.sleep(0.1)
        sys.exit(1)
    """)
    for is_cancelled in (False, True):
        launch = processes.otel_train("run", f"--run-id={is_cancelled}", sys.executable, script)
        launch.line()
        if is_cancelled:
            os.killpg(launch.pid, signal.SIGINT)
        launch.finish(1)

        assert ("rank 1 was terminated by SIGTERM before the others" in launch.log) != is_cancelled, launch.log
