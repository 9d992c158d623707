"""`otel-train status`"""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Iterator
from typing import Any

import click

from otel_train.cli import options
from otel_train.cli.scanning import require_directory, scan_once
from otel_train.export.judge import Judge
from otel_train.export.status import node_status
from otel_train.store.directory import StateDirectory
from otel_train.store.scanner import Scanner

_WATCH_SECONDS = 1.0


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with --watch, one line for each update.")
@click.option("--watch", is_flag=True, help="Update every second until Ctrl-C.")
@options.directory
@options.retain
def status(as_json: bool, watch: bool, directory: StateDirectory, retain: float) -> None:
    """Show what is wrong on this node, and then its ranks."""
    from otel_train.cli.status_table import show_tables  # only here, as rich would enlarge the sidecar

    updates = _updates(Scanner(directory, retain), watch)
    with contextlib.suppress(KeyboardInterrupt):
        if as_json:
            for update in updates:
                click.echo(json.dumps(update, indent=None if watch else 2))
        else:
            show_tables(updates, directory.path, in_place=watch)
    # This comes last, so that a program which asks before the job has begun still gets JSON.
    if not watch:
        require_directory(directory)


def _updates(scanner: Scanner, watch: bool) -> Iterator[dict[str, Any]]:
    judge = Judge(scanner.directory, is_visitor=True)
    yield node_status(scan_once(scanner), judge)
    while watch:
        time.sleep(_WATCH_SECONDS)
        yield node_status(scan_once(scanner), judge)
