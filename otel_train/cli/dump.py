"""`otel-train dump`"""

from __future__ import annotations

import click
from prometheus_client import generate_latest

from otel_train.cli import options
from otel_train.cli.scanning import scan_once
from otel_train.export.prometheus import PrometheusReader
from otel_train.export.resource import exporter_resource
from otel_train.store.directory import StateDirectory
from otel_train.store.scanner import Scanner


@click.command()
@options.directory
@options.retain
def dump(directory: StateDirectory, retain: float) -> None:
    """Print once what /metrics would serve."""
    scan = scan_once(Scanner(directory, retain))
    if not scan.ranks:
        click.echo(f"No ranks in {directory.path}.", err=True)
    click.echo(generate_latest(PrometheusReader(exporter_resource(directory)).expose(scan)), nl=False)
