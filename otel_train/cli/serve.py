"""`otel-train serve`"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import click

from otel_train import settings
from otel_train.cli import options
from otel_train.cli.log_options import log_options
from otel_train.export.endpoint import Endpoint
from otel_train.export.exporter import StopSignals, log_to_stderr
from otel_train.export.otlp import OtlpSetupError
from otel_train.export.service import Service
from otel_train.export.telling import NotifyError
from otel_train.listening import ListenError
from otel_train.records.folder import records_path
from otel_train.store.directory import StateDirectory

if TYPE_CHECKING:
    from otel_train.logs.follower import Follower
    from otel_train.logs.logbook import LogOptions

logger = logging.getLogger("otel_train")

_SCAN_SECONDS = 5.0
_SHORTEST_SCAN_SECONDS = 0.5


@click.command(context_settings={"allow_extra_args": True})
@click.option(
    "--follow", "patterns", metavar="GLOB", multiple=True, help="Export the logs that match. Quote it. May be repeated."
)
@click.option("--stay-up", is_flag=True, help="Log bad settings or a taken port, and go on. For sidecars.")
@options.directory
@options.endpoint
@options.linger
@options.retain
@options.notify
@options.records
@log_options
def serve(
    patterns: tuple[str, ...],
    stay_up: bool,
    directory: StateDirectory,
    endpoint: Endpoint,
    linger: float,
    retain: float,
    notify: tuple[str, ...],
    records: str | None,
    log_options: Callable[[], LogOptions],
) -> None:
    """Serve this node's ranks until signalled, and push them if an OTLP endpoint is set."""
    if extra := " ".join(click.get_current_context().args):
        options.refuse_stray_url(extra)
        raise click.UsageError(f"Got unexpected extra argument ({extra})")
    signals = StopSignals(keep_ignored_sigterm=True)
    log_to_stderr()
    follower = _follow(patterns, directory, log_options(), retain) if patterns else None
    service = start_service(directory, endpoint, retain, stay_up=stay_up, notify=notify, records=records)
    click.get_current_context().call_on_close(service.close)
    if follower:
        service.scanner.own_samples = follower.own_samples
    if service.url:
        logger.info("Serving %s at %s/metrics", directory.path, service.url)
    # A short retention needs more frequent scans, which remove the expired ranks.
    service.run(max(min(_SCAN_SECONDS, retain), _SHORTEST_SCAN_SECONDS), until=lambda: signals.count > 0)
    if follower:
        follower.poll(ending=True)
    service.linger(linger, signals)


def _follow(patterns: tuple[str, ...], directory: StateDirectory, log_options: LogOptions, retain: float) -> Follower:
    from otel_train.logs.follower import Follower
    from otel_train.logs.record import LogError

    try:
        follower = Follower(patterns, directory, log_options, retain)
    except LogError as error:
        raise click.ClickException(str(error)) from error
    click.get_current_context().call_on_close(follower.close)
    follower.start()
    return follower


def start_service(
    directory: StateDirectory,
    endpoint: Endpoint,
    retain: float,
    *,
    records: str | None,
    stay_up: bool = False,
    notify: Sequence[str] = (),
) -> Service:
    log_to_stderr()
    # A sidecar's home goes with its pod.
    folder = records_path(records, has_default=not stay_up and directory.path != settings.POD_DIRECTORY)
    try:
        return Service(directory, endpoint, retain, stay_up=stay_up, notify=notify, records=folder)
    except (ListenError, NotifyError, OtlpSetupError) as error:
        raise click.ClickException(str(error)) from error
