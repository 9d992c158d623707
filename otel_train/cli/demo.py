"""`otel-train demo`"""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from typing import IO

import click

from otel_train import catalog, settings
from otel_train.cli import options
from otel_train.cli.serve import start_service
from otel_train.export.exporter import StopSignals
from otel_train.export.service import Service
from otel_train.store.directory import StateDirectory
from otel_train.store.reader import Snapshot

_RANKS = 2
_TRAIN = (("phase", catalog.TRAIN),)


@click.command()
@click.option("--steps", type=click.IntRange(1), default=1000, show_default=True, help="Steps to train for.")
@click.option(
    "--results",
    type=click.Path(file_okay=False, resolve_path=True),
    help="A folder in which each rank leaves the numbers that its loop computed, to compare with the metrics.",
)
@options.directory
@options.host
@options.port
@options.linger
def demo(steps: int, results: str | None, directory: StateDirectory, host: str, port: int, linger: float) -> None:
    """Train a small transformer on 2 ranks, and export it."""
    if importlib.util.find_spec("torch") is None:
        raise click.ClickException("The demo needs PyTorch. Install otel-train with its torch extra.")
    signals = StopSignals()
    service = start_service(directory, host, port, settings.DEFAULT_RETAIN)
    click.echo(f"Open {service.url}/metrics")
    run_id = settings.variable("OTEL_TRAIN_RUN_ID") or os.urandom(6).hex()
    with tempfile.TemporaryFile() as output:
        job = _start_job(steps, results, directory, run_id, output)
        _follow(job, service, run_id, steps, signals)
        failed = job.returncode != 0 and not signals.count
        if failed:
            output.seek(0)
            click.echo(output.read(), err=True)
    service.linger(0.0 if signals.count else linger, signals)
    service.close()
    if failed:
        raise click.ClickException("The training job failed. Its output is above.")


def _start_job(
    steps: int, results: str | None, directory: StateDirectory, run_id: str, output: IO[bytes]
) -> subprocess.Popen[bytes]:
    torchrun = [sys.executable, "-m", "otel_train.demo.torchrun", f"--nproc-per-node={_RANKS}"]
    script = ["-m", "otel_train.demo.train", f"--steps={steps}", *([f"--results={results}"] if results else [])]
    environment = {**os.environ, "OTEL_TRAIN_RUN_ID": run_id, "OTEL_TRAIN_SERVE": "0"}
    if not directory.private:
        environment["OTEL_TRAIN_DIR"] = directory.path
    return subprocess.Popen([*torchrun, *script], env=environment, stdout=output, stderr=output)


def _follow(job: subprocess.Popen[bytes], service: Service, run_id: str, steps: int, signals: StopSignals) -> None:
    """Draw a bar for each rank, from what the exporter reads, until the job ends."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress  # only here, to keep the sidecar small

    columns = ("{task.description}", BarColumn(20), MofNCompleteColumn(), "{task.fields[status]}")
    with Progress(*columns) as progress:
        bars = [progress.add_task(f"rank {rank}", total=steps, status="loading torch") for rank in range(_RANKS)]
        running = True
        while running:
            time.sleep(0.25)
            if signals.count:
                job.terminate()
                job.wait()
            running = job.poll() is None
            scan = service.tidy()
            for rank in scan.ranks if scan else ():
                if rank.attempt.key.run_id == run_id:
                    step = _number(rank, catalog.STEP) or 0
                    progress.update(bars[rank.attempt.key.rank], completed=step, status=_status(rank))


def _status(rank: Snapshot) -> str:
    stages = (dict(labels)["stage"] for (name, labels), on in rank.samples.items() if name == catalog.STAGE.name and on)
    parts = [next(stages, "") if rank.state == catalog.RUNNING else rank.state]
    if (loss := _number(rank, catalog.LOSS, _TRAIN)) is not None:
        parts.append(f"loss {loss:.3f}")
    if (rate := _number(rank, catalog.TOKEN_RATE, _TRAIN)) is not None:
        parts.append(f"{rate:,.0f} tokens/s")
    return "  ".join(parts)


def _number(rank: Snapshot, metric: catalog.Metric, labels: tuple[tuple[str, str], ...] = ()) -> float | None:
    sample = rank.samples.get((metric.name, labels))
    return sample if isinstance(sample, float) else None
