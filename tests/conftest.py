import os
import shutil
import signal
import subprocess
import sys

import pytest

from otel_train import Run
from otel_train.recording.process import sync_watch
from otel_train.recording.tensors import device_clock, pinned
from otel_train.store import presence
from otel_train.store.clock import Clock
from otel_train.store.directory import StateDirectory
from otel_train.store.scanner import Scanner
from tests.support.fake_distributed import add_distributed
from tests.support.fake_torch import FakeTorch
from tests.support.system import ROOT, Processes, free_port, is_running

pytest_plugins = ["tests.support.results_table"]

# A shell starts a background job with SIGINT ignored, and the jobs that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

_OUTSIDE_INFLUENCES = (
    *("OTEL_", "_OTEL_", "SLURM_", "PBS_", "LSB_", "OMPI_", "PMI", "PET_", "RAY_", "PADDLE_", "MS_", "TORCHELASTIC_"),
    *("RANK", "LOCAL_", "WORLD_SIZE", "MASTER_", "JOB_COMPLETION_INDEX", "LWS_", "TF_CONFIG", "DMLC_"),
)


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    """The state directory, in an environment with no launcher, no exporter and no default port."""
    for name in [name for name in os.environ if name.startswith(_OUTSIDE_INFLUENCES)]:
        monkeypatch.delenv(name)
    path = tmp_path / "state"
    monkeypatch.setenv("OTEL_TRAIN_DIR", str(path))
    monkeypatch.setenv("OTEL_TRAIN_SERVE", "0")
    monkeypatch.setenv("OTEL_TRAIN_RECORDS", "off")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home-state"))
    monkeypatch.setenv("OTEL_EXPORTER_PROMETHEUS_PORT", "0")
    yield path
    status = presence.read_status(StateDirectory(path))
    if status and is_running(status.pid):
        os.kill(status.pid, signal.SIGKILL)
    shutil.rmtree(path, ignore_errors=True)


@pytest.fixture
def processes(tmp_path, state):
    started = Processes(tmp_path)
    yield started
    started.end_all()


@pytest.fixture
def autostart_url(monkeypatch):
    """Lets Run start an exporter, and returns where that will listen."""
    port = free_port()
    monkeypatch.delenv("OTEL_TRAIN_SERVE")
    monkeypatch.setenv("OTEL_EXPORTER_PROMETHEUS_PORT", str(port))
    return f"http://127.0.0.1:{port}"


class FakeClock:
    def __init__(self):
        self.elapsed = 0.0
        self.epoch = 1_800_000_000.0

    def advance(self, seconds):
        self.elapsed += seconds

    def monotonic(self):
        return 1000.0 + self.elapsed

    def wall(self):
        return self.epoch + self.elapsed


@pytest.fixture
def clock(monkeypatch):
    """Time stands still for runs and scrapes in this process, until the test advances it."""
    fake = FakeClock()
    monkeypatch.setattr(Run, "_clock", Clock(fake.monotonic, fake.wall))
    return fake


@pytest.fixture
def start_run(state, caplog):
    runs = []

    def start(name="test", **options):
        runs.append(Run(name, **options))
        return runs[-1]

    yield start
    for run in runs:
        run.close()
    assert not [record for record in caplog.get_records("call") if "internal error" in record.getMessage()]


@pytest.fixture
def run(start_run, clock):
    return start_run()


@pytest.fixture
def scanner(state):
    return Scanner(StateDirectory(state), clock=Clock(wall=lambda: Run._clock.wall()))


@pytest.fixture
def scrape(scanner):
    # These are imported only here, because `make test-gpu` runs without the exporter's libraries.
    from prometheus_client import generate_latest

    from otel_train.export.prometheus import PrometheusReader
    from otel_train.export.resource import exporter_resource
    from tests.support.metrics import Metrics

    reader = PrometheusReader(exporter_resource(scanner.directory))
    return lambda: Metrics(generate_latest(reader.expose(scanner.scan())).decode())


@pytest.fixture
def warnings(caplog):
    return lambda: [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@pytest.fixture
def use_fake_torch(monkeypatch):
    def use(*devices):
        torch = FakeTorch(*devices)
        monkeypatch.setitem(sys.modules, "torch", torch)
        # The process's pools would hold an earlier fake's memory and events.
        monkeypatch.setattr(pinned, "cells", pinned.PinnedCells())
        monkeypatch.setattr(device_clock, "_spare_events", {})
        return torch

    return use


@pytest.fixture(scope="session")
def fake_nvml(tmp_path_factory):
    """A folder for LD_LIBRARY_PATH."""
    folder = tmp_path_factory.mktemp("nvml")
    source = ROOT / "tests/support/fake_nvml.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


@pytest.fixture
def use_fake_nccl(use_fake_torch, monkeypatch):
    def use(*devices, backends=None):
        torch = use_fake_torch(*devices)
        torch.cuda.initialised = True
        for name in sync_watch._PATCHES.keys() - {"torch"}:
            monkeypatch.delitem(sys.modules, name, raising=False)
        for name, module in add_distributed(torch, backends).items():
            monkeypatch.setitem(sys.modules, name, module)
        monkeypatch.setattr(sync_watch, "_watch", sync_watch._Watch())
        return torch

    return use
