"""`otel-train dump`"""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import click
from prometheus_client import generate_latest

from otel_train.cli import options
from otel_train.cli.log_options import log_options
from otel_train.cli.scanning import require_directory, scan_once
from otel_train.export.prometheus import PrometheusReader
from otel_train.export.resource import exporter_resource
from otel_train.store.directory import StateDirectory
from otel_train.store.scanner import Scan, Scanner

if TYPE_CHECKING:
    from otel_train.logs.logbook import LogOptions


@click.command()
@click.argument("files", metavar="[FILE]...", nargs=-1, type=click.Path(exists=True, dir_okay=False, allow_dash=True))
@click.option("--explain", is_flag=True, help="Show what each number in a few lines of each FILE is taken for.")
@options.directory
@options.retain
@log_options
def dump(
    files: tuple[str, ...],
    explain: bool,
    directory: StateDirectory,
    retain: float,
    log_options: Callable[[], LogOptions],
) -> None:
    """Print once what /metrics would serve: from the state directory, or from the given logs alone."""
    logging.basicConfig(format="%(message)s")
    if explain:
        if not files:
            raise click.UsageError("--explain needs a FILE.")
        with _as_files(files) as paths:
            results = [_explain(path, name, log_options()) for path, name in zip(paths, files, strict=True)]
        sys.exit(0 if all(results) else 1)
    all_read = True
    if files:
        scan, all_read = _read_logs(files, log_options())
    else:
        require_directory(directory)
        scan = scan_once(Scanner(directory, retain))
        if not scan.ranks:
            click.echo(f"No ranks in {directory.path}.", err=True)
    if scan.ranks or all_read:
        click.echo(generate_latest(PrometheusReader(exporter_resource(directory)).expose(scan)), nl=False)
    sys.exit(0 if all_read else 1)


def _read_logs(files: tuple[str, ...], log_options: LogOptions) -> tuple[Scan, bool]:
    from otel_train.logs.once import read_logs

    with _as_files(files) as paths:
        return read_logs(paths, log_options, time.time())


def _explain(path: str, name: str, log_options: LogOptions) -> bool:
    from otel_train.logs.explanation import explain
    from otel_train.logs.record import LogError

    problems: dict[str, None] = {}
    try:
        paragraphs, recognised = explain(path, log_options.formats, problems.setdefault)
    except (LogError, OSError) as error:
        click.echo(f"Skipping {path}: {error}.", err=True)
        return False
    click.echo("\n\n".join((click.format_filename(name), *paragraphs)) + "\n")
    if not recognised:
        problems[f"Nothing in {path} is recognised as training. Describe its lines with --formats."] = None
    for problem in problems:
        click.echo(problem, err=True)
    return recognised


@contextlib.contextmanager
def _as_files(files: tuple[str, ...]) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        yield [path if path != "-" and os.path.isfile(path) else _spool(path, folder) for path in files]


def _spool(pipe: str, folder: str) -> str:
    """Copy a pipe to a file and return its path, since the readers of logs need to seek."""
    path = os.path.join(folder, "stdin" if pipe == "-" else os.path.basename(pipe))
    with click.open_file(pipe, "rb") as source, open(path, "ab") as copy:
        shutil.copyfileobj(source, copy)
    return path
