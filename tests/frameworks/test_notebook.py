"""A real ipykernel: under the launcher, injected, and with a Run in a cell."""

import json
import math
import sys
import time

import pytest

from otel_train.diagnosis.diagnose import diagnose
from otel_train.diagnosis.rank_status import rank_status
from otel_train.launcher.injection import inject
from otel_train.store.viewing import views_of
from tests.frameworks.support import PROGRAMS, program
from tests.support.system import wait_for

WITH_TORCH = """
import time, torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
def train(factor=1.0):
    for _ in range(6):
        loss = model(torch.ones(4)).sum() * factor
        assert loss.isfinite(), "bad loss"
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
train()
"""
WITH_A_RUN = """
import time, otel_train
run = otel_train.Run()
def train(pause=0):
    for _ in range(6):
        run.step(1.0)
    time.sleep(pause)
train()
"""


class Notebook:
    def __init__(self, processes, offline, tmp_path, launcher=(), **env):
        env = {"HOME": tmp_path, "JPY_SESSION_NAME": tmp_path / "tuning.ipynb", "OTEL_TRAIN_STALL_LIMIT": 2, **env}
        self.process = processes.start(*offline, *launcher, program("deepspeed"), PROGRAMS / "drive_kernel.py", env=env)

    def start(self, cell):
        self.process.stdin.write(json.dumps(cell) + "\n")
        self.process.stdin.flush()

    def run(self, cell):
        self.start(cell)
        return self.process.line()


@pytest.fixture
def notebook(processes, offline, tmp_path):
    started = []
    yield lambda *launcher, **env: started.append(Notebook(processes, offline, tmp_path, launcher, **env)) or started[0]
    started[0].process.finish()
    assert "internal error" not in started[0].process.log


@pytest.fixture
def kinds(scanner):
    return lambda: [finding.kind for finding in diagnose(views_of(scanner.scan()), time.time())]


@pytest.mark.parametrize("way", ["launched", "injected", "own run"])
def test_a_notebook_is_idle_between_cells_and_a_cell_that_hangs_is_a_stall(notebook, scrape, kinds, tmp_path, way):
    if way == "injected":
        inject(tmp_path / "copy")
        cells = notebook(PYTHONPATH=tmp_path / "copy")
    else:
        cells = notebook(*((sys.executable, "-m", "otel_train", "run", "--") if way == "launched" else ()))
    assert cells.run(WITH_A_RUN if way == "own run" else WITH_TORCH) == "ok"
    assert cells.run("") == "ok"
    time.sleep(4)

    metrics = scrape()
    assert (metrics.state(run="tuning"), metrics.stage(), kinds()) == ("running", "idle", [])
    assert metrics.value("training_stall_limit_seconds") == math.inf

    cells.start("train(); get_ipython().run_cell('pass'); time.sleep(6)")
    wait_for(lambda: kinds() == ["stall"])
    assert scrape().stage() == "training"
    assert cells.process.line() == "ok"
    assert (scrape().stage(), scrape().value("training_step"), kinds()) == ("idle", 12, [])


def test_a_cells_error_and_its_nan_are_shown_until_another_cell_has_ended(notebook, scrape, scanner):
    cells = notebook(sys.executable, "-m", "otel_train", "run", "--")
    cells.run(WITH_TORCH)
    assert cells.run("train(float('nan'))") == "error"

    (error,) = wait_for(lambda: scrape().select("training_cell_error_timestamp_seconds"))
    assert (error.labels["error"], error.labels["where"][-11:]) == ("AssertionError: bad loss", ":7 in train")
    status = rank_status(views_of(scanner.scan())[0])
    assert (status["state"], status["stage"], status["nonfinite_losses"]) == ("running", "idle", 1)
    assert "in train: AssertionError: bad loss" in status["problem"]
    cells.run("train()")
    wait_for(lambda: not scrape().select("training_cell_error_timestamp_seconds"))


def test_a_thread_that_trains_beside_the_cells_can_stall_until_it_ends(notebook, scrape, kinds):
    cells = notebook()
    cells.run(WITH_A_RUN)
    cells.run("import threading; threading.Timer(1, train, [6]).start()")

    wait_for(lambda: kinds() == ["stall"])
    wait_for(lambda: scrape().stage() == "idle")
    assert scrape().value("training_step") == 12
