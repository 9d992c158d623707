"""`otel-train demo`"""

from __future__ import annotations

import importlib.util
import os
import subprocess
import tempfile
from typing import Any

import click

from otel_train import catalog, settings
from otel_train.cli import options
from otel_train.cli.serve import start_service
from otel_train.demo.job import FAULTS, FAULTY_RANK, RANKS, training_job
from otel_train.demo.memory_limit import NoMemoryLimitError
from otel_train.diagnosis.rank_status import rank_status
from otel_train.export.endpoint import Endpoint
from otel_train.export.exporter import StopSignals
from otel_train.export.service import Service
from otel_train.store.directory import StateDirectory
from otel_train.store.scanner import Scan
from otel_train.store.viewing import views_of

_STEPS, _STEPS_WITH_FAULT = 2_000, 20_000
_REDRAW_SECONDS = 0.5


@click.command()
@click.option("--fault", type=click.Choice(FAULTS), help=f"Break rank {FAULTY_RANK} in this way.")
@click.option("--fault-step", type=click.IntRange(1), default=250, show_default=True, help="When to break it.")
@click.option("--steps", type=click.IntRange(1), help=f"[default: {_STEPS}, or {_STEPS_WITH_FAULT} with a fault]")
@click.option(
    "--results",
    type=click.Path(file_okay=False, resolve_path=True),
    help="A folder in which each rank leaves the numbers that its loop computed, to compare with the metrics.",
)
@options.directory
@options.endpoint
@options.linger
@options.records
def demo(
    fault: str | None,
    fault_step: int,
    steps: int | None,
    results: str | None,
    directory: StateDirectory,
    endpoint: Endpoint,
    linger: float,
    records: str | None,
) -> None:
    """Train a small transformer on 2 ranks, and export it. Ctrl-C stops it."""
    if importlib.util.find_spec("torch") is None:
        raise click.ClickException("The demo needs PyTorch. Install otel-train with its torch extra.")
    steps = steps or (_STEPS_WITH_FAULT if fault else _STEPS)
    if fault and fault_step > steps:
        raise click.UsageError(f"The fault at step {fault_step} would never come. Lower --fault-step or raise --steps.")
    signals = StopSignals()
    service = start_service(directory, endpoint, settings.DEFAULT_RETAIN, records=records)
    click.get_current_context().call_on_close(service.close)
    click.echo(f"Open {service.url}/ for the status page. Prometheus scrapes {service.url}/metrics")
    run_id = settings.variable(settings.RUN_ID_VARIABLE) or os.urandom(6).hex()
    service.is_to_be_told = lambda finding: finding.run_id == run_id
    arguments = {"steps": steps, "results": results, "fault": fault, "fault_step": fault_step}
    with tempfile.TemporaryFile() as output:
        try:
            with training_job(run_id, directory, output, **arguments) as job:
                ranks = _follow(job, service, run_id, steps, signals)
        except NoMemoryLimitError as error:
            raise click.ClickException(str(error)) from error
        killed_as_asked = fault and any(rank["state"] == catalog.KILLED for rank in ranks)
        failed = job.returncode != 0 and not signals.count and not killed_as_asked
        if failed:
            output.seek(0)
            click.echo(output.read(), err=True)
    service.linger(0.0 if signals.count else linger, signals)
    if failed:
        raise click.ClickException("The training job failed. Its output is above.")


def _follow(
    job: subprocess.Popen[bytes], service: Service, run_id: str, steps: int, signals: StopSignals
) -> list[dict[str, Any]]:
    """Draw a bar for each rank, and findings above them, until the job ends. Returns the ranks' last status."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn  # rich would enlarge the sidecar

    status = TextColumn("{task.fields[status]}", markup=False)
    with Progress("{task.description}", BarColumn(16), MofNCompleteColumn(), status) as progress:
        bars = [progress.add_task(f"rank {rank}", total=steps, status="loading torch") for rank in range(RANKS)]

        def draw(scan: Scan) -> None:
            for rank in _ranks_of(run_id, scan):
                progress.update(bars[rank["rank"]], completed=rank["step"] or 0, status=_describe(rank))

        service.monitor.add_output("the progress bars", draw)
        service.teller.add_terminal(lambda text: progress.console.out(text, highlight=False))
        service.run(_REDRAW_SECONDS, until=lambda: signals.count > 0 or job.poll() is not None)
        job.terminate()  # This does nothing if the job has ended.
        job.wait()
        last_scan = service.last_scan()
    return _ranks_of(run_id, last_scan) if last_scan else []


def _ranks_of(run_id: str, scan: Scan) -> list[dict[str, Any]]:
    return [rank_status(rank) for rank in views_of(scan) if rank.key.run_id == run_id]


def _describe(rank: dict[str, Any]) -> str:
    running = rank["state"] == catalog.RUNNING
    parts = [rank["stage"] if running else rank["state"]]
    if rank["problem"]:
        parts.append(rank["problem"].splitlines()[0][:60])
    elif rank["loss"] is not None:
        parts.append(f"loss {float(rank['loss']):.3f}")
        if running and rank["tokens_per_second"] is not None:
            parts.append(f"{rank['tokens_per_second']:,.0f} tokens/s")
    return "  ".join(parts)
