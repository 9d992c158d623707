"""The package as a user gets it: outside the checkout, with no torch and no extras."""

import shutil
import subprocess
import sys

import pytest

from tests.support.metrics import Metrics
from tests.support.system import ROOT, wait_for

THREE_LINES = """\
from otel_train import Run
run = Run("hello")
run.step(2.5)
"""


def copy_of_the_source(folder):
    shutil.copytree(ROOT / "otel_train", folder / "otel_train", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def wheel(source):
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True)
    return next(source.glob("dist/*.whl"))


def git_url(source):
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        subprocess.run(["git", *author, *command], cwd=source, check=True, capture_output=True)
    return f"git+file://{source}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_three_lines_give_a_scrape_endpoint(processes, tmp_path, autostart_url, package):
    programs = tmp_path / "venv/bin"
    processes.start(sys.executable, "-m", "venv", "venv").finish()
    processes.start(programs / "pip", "install", package(copy_of_the_source(tmp_path / "source"))).finish()
    shutil.rmtree(tmp_path / "source")

    job = processes.start(programs / "python", "-c", THREE_LINES)
    assert (job.finish(), job.log) == ("", "")
    assert wait_for(lambda: Metrics.fetch(autostart_url)).value("training_loss", run="hello", phase="train") == 2.5
    assert list(tmp_path.glob("venv/lib/*/site-packages/otel_train/py.typed"))

    otlp = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"}
    for command, env, extra in [(["demo"], {}, "torch"), (["serve", "--port=0"], otlp, "otlp")]:
        without_extra = processes.start(programs / "otel-train", *command, env=env)
        without_extra.finish(1)
        assert f"Install otel-train with its {extra} extra" in without_extra.log
