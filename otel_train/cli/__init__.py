"""The `otel-train` command."""

import click

from otel_train.cli.demo import demo
from otel_train.cli.dump import dump
from otel_train.cli.inject import inject
from otel_train.cli.rules import rules
from otel_train.cli.run import run
from otel_train.cli.runs import report, runs
from otel_train.cli.serve import serve
from otel_train.cli.status import status
from otel_train.version import __version__


@click.group(
    commands=[demo, dump, inject, report, rules, run, runs, serve, status],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__)
def main() -> None:
    """Export machine-learning training to Prometheus and OpenTelemetry."""
