"""Options that several commands share."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import click

from otel_train import settings
from otel_train.export.endpoint import Endpoint
from otel_train.store.directory import StateDirectory


def _state_directory(context: click.Context, option: click.Parameter, path: str | None) -> StateDirectory:
    return StateDirectory(path or None)


def seconds(context: click.Context, option: click.Parameter, number: float) -> float:
    if math.isnan(number) or number < 0:
        raise click.BadParameter(f"{number} is not a number of seconds of at least 0.")
    return number


def _given(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    # An unset shell variable gives this. Serving on without the token or certificate would be worse.
    if text == "":
        raise click.BadParameter("It is empty.")
    return text


directory = click.option(
    "--dir",
    "directory",
    type=click.Path(file_okay=False, readable=False),
    callback=_state_directory,
    help="The state directory.  [env var: OTEL_TRAIN_DIR; default: one in memory, as for Run]",
)


class _NamesItsVariable(click.Option):
    """An option whose errors name its variable too, as click's own do from version 8.2."""

    def get_error_hint(self, ctx: click.Context | None) -> str:
        return f"'{self.opts[0]}' (env var: '{self.envvar}')"


_host = click.option(
    "--host",
    default=settings.DEFAULT_HOST,
    envvar=settings.HOST_VARIABLE,
    show_default=True,
    show_envvar=True,
    help="The address to listen on; :: is all of them.",
)
_port = click.option(
    "--port",
    cls=_NamesItsVariable,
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
    callback=seconds,
    default=settings.DEFAULT_LINGER,
    show_default=True,
    help="Seconds to wait, when stopping, for the final state to be scraped.",
)
retain = click.option(
    "--retain",
    type=float,
    callback=seconds,
    default=settings.DEFAULT_RETAIN,
    show_default=True,
    help="Seconds for which an ended rank is still served.",
)
notify = click.option(
    "--notify",
    metavar="URL",
    multiple=True,
    envvar=settings.NOTIFY_VARIABLE,
    show_envvar=True,
    help="Send warnings to this webhook or Apprise URL. May be repeated.",
)
records = click.option(
    "--records",
    metavar="DIR",
    envvar=settings.RECORDS_VARIABLE,
    show_envvar=True,
    callback=_given,
    help="The folder of the runs' records, or off.  [default: ~/.local/state/otel-train]",
)


def refuse_stray_url(word: str) -> None:
    """Refuse `--notify URL URL` with an error of our own, since any other would quote the second URL."""
    if "://" in word:
        raise click.UsageError("A URL stands where none belongs. Give each URL a --notify of its own.")


_ENDPOINT_HELP = {
    "tls_cert": ("FILE", "Serve HTTPS with this certificate."),
    "tls_key": ("FILE", "The certificate's key, unless that file holds it too."),
    "tls_client_ca": ("FILE", "Admit only clients with a certificate from these authorities."),
    "token_file": ("FILE", "Admit only clients that send the bearer token in this file."),
    "file_sd": ("FOLDER", "Keep a target file for Prometheus's file_sd_configs here while serving."),
    "advertise_host": ("HOST", "The host to name in that file.  [default: --host, or this machine's name]"),
}


def endpoint(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that make up an Endpoint, which the command gets as `endpoint`."""

    @functools.wraps(command)
    def with_endpoint(**given: Any) -> None:
        fields = {name: given.pop(name) for name in ("host", "port", *_ENDPOINT_HELP)}
        command(endpoint=Endpoint(**fields), **given)

    decorated: Callable[..., None] = with_endpoint
    for name, (kind, text) in reversed(_ENDPOINT_HELP.items()):
        flag, variable = "--" + name.replace("_", "-"), settings.ENDPOINT_VARIABLES[name]
        decorated = click.option(flag, metavar=kind, envvar=variable, show_envvar=True, callback=_given, help=text)(
            decorated
        )
    return _host(_port(decorated))
