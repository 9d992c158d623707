"""`otel-train dump`"""

from __future__ import annotations

import os

import click
from prometheus_client import generate_latest

from otel_train.cli import options
from otel_train.export.prometheus import PrometheusReader
from otel_train.export.resource import exporter_resource
from otel_train.store.directory import StateDirectory
from otel_train.store.scanner import Scanner


@click.command()
@options.directory
@options.retain
def dump(directory: StateDirectory, retain: float) -> None:
    """Print once what /metrics would serve."""
    if not directory.private and not os.path.exists(directory.path):
        raise click.ClickException(f"{directory.path} does not exist. Check --dir or OTEL_TRAIN_DIR.")
    try:
        scan = Scanner(directory, retain).scan()
    except OSError as error:
        raise click.ClickException(f"Cannot read the state directory: {error}") from error
    if not scan.ranks:
        click.echo(f"No ranks in {directory.path}.", err=True)
    click.echo(generate_latest(PrometheusReader(exporter_resource(directory)).expose(scan)), nl=False)
