"""Waiting, ports, processes and namespaces."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def wait_for(condition, seconds=30):
    """The first true value that `condition` returns. A server that is not up yet counts as false."""
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(OSError):
            if result := condition():
                return result
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def children_of(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return [int(child) for children in lists for child in children.read_text().split()]
    return []


def descendants_of(pid):
    return [one for child in children_of(pid) for one in (*descendants_of(child), child)]


def require(available, what):
    """Skip on a developer's machine that lacks a privilege. CI must have it."""
    if not available:
        assert not os.environ.get("CI"), f"CI needs {what}"
        pytest.skip(f"needs {what}")


def in_namespaces(setup, *kinds):
    """A command prefix that runs the shell command `setup` and then the command in new namespaces."""
    unshare = ["unshare", "--map-root-user", *kinds]
    require(subprocess.run([*unshare, "true"], capture_output=True).returncode == 0, "user namespaces")
    return [*unshare, "sh", "-c", f'{setup} && exec "$@"', "sh"]


class Process(subprocess.Popen):
    def __init__(self, command, folder, env):
        self._log = folder / f"stderr-{time.monotonic_ns()}.log"
        with self._log.open("w") as log:
            super().__init__(
                [str(part) for part in command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd=folder,
                env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
                start_new_session=True,
            )

    @property
    def log(self):
        return self._log.read_text()

    def line(self):
        line = self.stdout.readline()
        assert line, f"the process ended early:\n{self.log}"
        return line.strip()

    def go_on(self):
        """Answer the script's `pause()`."""
        self.stdin.write("\n")
        self.stdin.flush()

    def finish(self, status=0):
        output, _ = self.communicate(timeout=200)
        assert self.returncode == status, f"{output}\n{self.log}"
        return output

    def stop(self, number=signal.SIGKILL):
        self.send_signal(number)
        return self.wait(60)


class Processes:
    """Starts processes, and ends them and their children when the test is over."""

    _PRELUDE = (
        "import math, os, signal, sys, time\n"
        "from otel_train import Run\n"
        "def pause(*words):\n"
        "    print(*words or ['paused'], flush=True)\n"
        "    sys.stdin.readline()\n"
    )

    def __init__(self, folder):
        self._folder = folder
        self._started = []

    def start(self, *command, env=None):
        self._started.append(Process(command, self._folder, env))
        return self._started[-1]

    def script(self, code):
        path = self._folder / f"job{len(self._started)}" / "train.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(self._PRELUDE + textwrap.dedent(code))
        return path

    def python(self, code, env=None, prefix=()):
        return self.start(*prefix, sys.executable, self.script(code), env=env)

    def paused(self, code, env=None):
        """A script that has run up to its first `pause()`."""
        process = self.python(code, env)
        process.line()
        return process

    def torchrun(self, code, *options, env=None):
        return self.start(sys.executable, "-m", "otel_train.demo.torchrun", *options, self.script(code), env=env)

    def otel_train(self, *arguments, env=None):
        return self.start(sys.executable, "-m", "otel_train", *arguments, env=env)

    def unmodified(self, code):
        """A script that has never heard of us."""
        path = self.script("")
        path.write_text(self._PRELUDE.replace("from otel_train import Run\n", "") + textwrap.dedent(code))
        return path

    def launch(self, code, *options, ranks=None, env=None):
        torchrun = ("-m", "otel_train.demo.torchrun", f"--nproc-per-node={ranks}") if ranks else ()
        return self.otel_train("run", *options, "--", sys.executable, *torchrun, self.unmodified(code), env=env)

    def serve(self, *options, env=None, port=None):
        port = port or free_port()
        process = self.otel_train("serve", "--port", port, *options, env=env)
        process.url = f"http://127.0.0.1:{port}"
        wait_for(lambda: "Serving" in process.log or process.poll() is not None)
        assert process.poll() is None, process.log
        return process

    def end_all(self):
        for process in self._started:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            process.stdout.close()
            with contextlib.suppress(BrokenPipeError):
                process.stdin.close()
