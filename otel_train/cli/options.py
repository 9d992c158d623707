"""Options that several commands share."""

from __future__ import annotations

import math

import click

from otel_train import settings
from otel_train.store.directory import StateDirectory


def _state_directory(context: click.Context, option: click.Parameter, path: str | None) -> StateDirectory:
    return StateDirectory(path or None)


def _seconds(context: click.Context, option: click.Parameter, seconds: float) -> float:
    if math.isnan(seconds) or seconds < 0:
        raise click.BadParameter(f"{seconds} is not a number of seconds of at least 0.")
    return seconds


directory = click.option(
    "--dir",
    "directory",
    type=click.Path(file_okay=False, readable=False),
    callback=_state_directory,
    help="The state directory.  [env var: OTEL_TRAIN_DIR; default: one in memory, as for Run]",
)
host = click.option(
    "--host",
    default=settings.DEFAULT_HOST,
    envvar=settings.HOST_VARIABLE,
    show_default=True,
    show_envvar=True,
    help="The address to listen on.",
)
port = click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=settings.DEFAULT_PORT,
    envvar=settings.PORT_VARIABLE,
    show_default=True,
    show_envvar=True,
    help="The port to listen on; 0 takes a free one.",
)
linger = click.option(
    "--linger",
    type=float,
    callback=_seconds,
    default=settings.DEFAULT_LINGER,
    show_default=True,
    help="Seconds to wait, when stopping, for the final state to be scraped.",
)
retain = click.option(
    "--retain",
    type=float,
    callback=_seconds,
    default=settings.DEFAULT_RETAIN,
    show_default=True,
    help="Seconds for which an ended rank is still served.",
)
