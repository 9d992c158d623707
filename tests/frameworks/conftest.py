"""pytest and the exporter run in the main environment, and each framework in its own."""

import subprocess

import pytest

from tests.frameworks.support import PROGRAMS
from tests.support.system import ROOT, in_namespaces


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    """otel_train is not installed beside the frameworks, so recording has to do without its dependencies."""
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{PROGRAMS}")
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")


@pytest.fixture
def offline():
    """These programs listen on all interfaces and look for hosts, so they get a network of their own."""
    return in_namespaces("ip link set lo up && hostname localhost", "--net", "--uts")


@pytest.fixture
def follow(processes, tmp_path):
    """Starts an exporter that follows logs which do not exist yet."""
    return lambda *globs: processes.serve("--name=real", *(f"--follow={tmp_path / glob}" for glob in globs))


@pytest.fixture
def job(processes, offline, tmp_path):
    """Runs a program to its end, with both its streams in console.log, and returns their text."""

    def run(*command, fails=False):
        redirected = ("sh", "-c", 'exec "$@" >console.log 2>&1', "sh")
        process = processes.start(*offline, *redirected, *command, env={"HOME": tmp_path})
        try:
            status = process.wait(240)
        except subprocess.TimeoutExpired:
            status = None
        console = (tmp_path / "console.log").read_text()
        assert status is not None, f"it hangs:\n{console[-5000:]}"
        assert bool(status) == fails, f"it exited with {status}:\n{console[-5000:]}"
        assert "An internal error" not in console, console
        return console

    return run
