"""`otel-train serve`"""

from __future__ import annotations

import logging
import time

import click

from otel_train.cli import options
from otel_train.export.endpoint import Endpoint
from otel_train.export.exporter import StopSignals, log_to_stderr
from otel_train.export.otlp import OtlpSetupError
from otel_train.export.service import Service
from otel_train.listening import ListenError
from otel_train.store.directory import StateDirectory

logger = logging.getLogger("otel_train")

_TIDY_SECONDS = 5.0


@click.command()
@options.directory
@options.endpoint
@options.linger
@options.retain
def serve(directory: StateDirectory, endpoint: Endpoint, linger: float, retain: float) -> None:
    """Serve this node's ranks until signalled, and push them if an OTLP endpoint is set."""
    signals = StopSignals()
    service = start_service(directory, endpoint, retain)
    logger.info("Serving %s at %s/metrics", directory.path, service.url)
    next_tidy = 0.0
    while not signals.count:
        service.announce()
        if time.monotonic() >= next_tidy:
            next_tidy = time.monotonic() + min(_TIDY_SECONDS, retain)
            service.tidy()
        signals.wait(0.5)
    service.linger(linger, signals)
    service.close()


def start_service(directory: StateDirectory, endpoint: Endpoint, retain: float) -> Service:
    log_to_stderr()
    try:
        return Service(directory, endpoint, retain)
    except (ListenError, OtlpSetupError) as error:
        raise click.ClickException(str(error)) from error
