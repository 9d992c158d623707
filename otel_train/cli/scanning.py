"""Reading the state directory for a command that has no server."""

from __future__ import annotations

import os

import click

from otel_train.store.scanner import Scan, Scanner


def scan_once(scanner: Scanner, *, must_exist: bool = True) -> Scan:
    directory = scanner.directory
    # The default directory is merely unused so far, but a given one that is missing is likely a typo.
    if must_exist and not directory.private and not os.path.exists(directory.path):
        raise click.ClickException(f"{directory.path} does not exist. Check --dir or OTEL_TRAIN_DIR.")
    try:
        return scanner.scan()
    except OSError as error:
        raise click.ClickException(f"Cannot read the state directory: {error}") from error
