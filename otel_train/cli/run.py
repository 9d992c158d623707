"""`otel-train run`"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import resource
import signal
import tempfile
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

import click

from otel_train import settings
from otel_train.cli import options
from otel_train.cli.log_options import log_options
from otel_train.export.endpoint import Endpoint
from otel_train.export.telling import NotifyError
from otel_train.export.telling.teller import Teller
from otel_train.launcher.command import start_like_a_shell, undo_our_start_up
from otel_train.launcher.signals import BlockedSignals
from otel_train.model.kinds import parse_kinds
from otel_train.records.folder import records_path
from otel_train.store.directory import StateDirectory

if TYPE_CHECKING:
    from otel_train.logs.logbook import LogOptions


def _above_zero(context: click.Context, option: click.Parameter, number: float | None) -> float | None:
    if number is not None and not 0 < number < math.inf:
        raise click.BadParameter(f"{number} is not a number above 0.")
    return number


def _kinds(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> tuple[str, ...]:
    try:
        kinds = parse_kinds(texts)
    except ValueError as error:
        raise click.BadParameter(str(error)) from error
    if texts and not kinds:
        raise click.BadParameter("It names no kind of finding.")
    return kinds


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option(
    "--flops-per-token",
    type=float,
    callback=_above_zero,
    envvar=settings.FLOPS_VARIABLE,
    show_envvar=True,
    help="Of the whole model, forward and backward. Gives MFU.",
)
@click.option(
    "--peak-flops",
    type=float,
    callback=_above_zero,
    envvar=settings.PEAK_VARIABLE,
    show_envvar=True,
    help="Of one device, per second.  [default: from a table]",
)
@click.option(
    "--total-steps",
    metavar="STEPS",
    type=click.IntRange(1, 10**15 - 1),
    envvar=settings.TOTAL_STEPS_VARIABLE,
    show_envvar=True,
    help="The number of the last step. Gives progress and ETA.",
)
@click.option(
    "--tokens-per-step",
    metavar="TOKENS",
    type=click.IntRange(1, 10**15 - 1),
    envvar=settings.TOKENS_PER_STEP_VARIABLE,
    show_envvar=True,
    help="Of one rank, with all the batches that it accumulates. Gives tokens per second.",
)
@click.option(
    "--quiet",
    is_flag=True,
    envvar="OTEL_TRAIN_QUIET",
    show_envvar=True,
    help="Print neither the page's address nor findings while the job runs.",
)
@options.notify
@click.option(
    "--stop-on",
    metavar="KIND,...",
    multiple=True,
    callback=_kinds,
    envvar="OTEL_TRAIN_STOP_ON",
    show_envvar=True,
    help="End the job once such a finding is a warning, as in nonfinite_loss,stall.",
)
@click.option(
    "--stop-grace",
    metavar="SECONDS",
    type=float,
    callback=options.seconds,
    default=30.0,
    show_default=True,
    envvar="OTEL_TRAIN_STOP_GRACE",
    show_envvar=True,
    help="The time between the SIGTERM and the SIGKILL of --stop-on.",
)
@click.option(
    "--stall-limit",
    metavar="SECONDS",
    type=float,
    callback=_above_zero,
    envvar=settings.STALL_LIMIT_VARIABLE,
    show_envvar=True,
    help="How long the job may make no progress.  [default: learned from its steps]",
)
@click.option(
    "--nan-origin",
    is_flag=True,
    envvar=settings.NAN_ORIGIN_VARIABLE,
    show_envvar=True,
    help="Look for a NaN's origin on a GPU too, at the cost of one sync for each backward pass.",
)
@options.directory
@options.endpoint
@options.linger
@options.records
@log_options
def run(
    command: tuple[str, ...],
    flops_per_token: float | None,
    peak_flops: float | None,
    total_steps: int | None,
    tokens_per_step: int | None,
    quiet: bool,
    notify: tuple[str, ...],
    stop_on: tuple[str, ...],
    stop_grace: float,
    stall_limit: float | None,
    nan_origin: bool,
    directory: StateDirectory,
    endpoint: Endpoint,
    linger: float,
    records: str | None,
    log_options: Callable[[], LogOptions],
) -> None:
    """Run an unmodified job and export it: otel-train run -- torchrun train.py"""
    from otel_train.launcher.launch import Launch, Reactions

    undo_our_start_up()
    options.refuse_stray_url(command[0])
    try:
        parse_kinds([settings.variable(settings.MUTE_VARIABLE) or ""])
    except ValueError as error:
        raise click.UsageError(f"Invalid value for {settings.MUTE_VARIABLE}: {error}") from error
    # Where another process serves, as a sidecar does, it is up to that one whether there is a record.
    kept_in = None if settings.sdk_disabled() else records_path(records, has_default=settings.serving_wanted())
    reactions = Reactions(
        teller=Teller(directory), is_quiet=quiet, stop_on=stop_on, stop_grace=stop_grace, records=kept_in
    )
    try:
        reactions.teller.add_notifications(notify)
    except NotifyError as error:
        raise click.UsageError(str(error)) from error
    for_logs = log_options()
    variables = {**settings.ENDPOINT_VARIABLES, "host": settings.HOST_VARIABLE, "port": settings.PORT_VARIABLE}
    defaults = dataclasses.asdict(Endpoint(host=settings.DEFAULT_HOST, port=settings.DEFAULT_PORT))
    given = {
        # The exporter and the ranks read these. A default is left unsaid, as the job may have OpenTelemetry of its own.
        **{
            variables[name]: value
            for name, value in dataclasses.asdict(endpoint).items()
            if value != defaults[name] or variables[name] in os.environ
        },
        settings.DIRECTORY_VARIABLE: None if directory.private else directory.path,
        settings.RUN_VARIABLE: for_logs.name,
        settings.RUN_ID_VARIABLE: for_logs.run_id,
        settings.FLOPS_VARIABLE: flops_per_token,
        settings.PEAK_VARIABLE: peak_flops,
        settings.TOTAL_STEPS_VARIABLE: total_steps,
        settings.TOKENS_PER_STEP_VARIABLE: tokens_per_step,
        settings.STALL_LIMIT_VARIABLE: stall_limit,
        settings.NAN_ORIGIN_VARIABLE: 1 if nan_origin else None,
        settings.RECORDS_VARIABLE: (kept_in or "off") if records else None,
        settings.NOTIFY_VARIABLE: " ".join(notify) or None,
    }
    os.environ.update({name: str(value) for name, value in given.items() if value is not None})
    blocked = BlockedSignals()
    with contextlib.ExitStack() as stack:
        folder = _make_folder(stack, directory)
        if folder is None:
            _become(command, blocked, "there is no folder to write to")
        try:
            launch = Launch(command, folder, directory, for_logs, reactions, blocked)
        except OSError as error:
            stack.close()
            _become(command, blocked, f"the launcher cannot start ({error.strerror})")
        status = launch.run(linger)
    _exit_as(status)


def _make_folder(stack: contextlib.ExitStack, directory: StateDirectory) -> str | None:
    for parent in ("/dev/shm", None, directory.path):
        with contextlib.suppress(OSError):
            return stack.enter_context(
                tempfile.TemporaryDirectory(prefix="otel-train-launch-", dir=parent, ignore_cleanup_errors=True)
            )
    return None


def _become(command: tuple[str, ...], blocked: BlockedSignals, problem: str) -> NoReturn:
    """Replace this process with the job, which must run even where we cannot."""
    with contextlib.suppress(OSError):
        click.echo(f"otel-train: {problem}, so the job runs without being exported.", err=True)
    os.environ.pop(settings.NOTIFY_VARIABLE, None)
    blocked.restore()
    try:
        start_like_a_shell(lambda words: os.execvp(words[0], list(words)), command)
    except OSError as error:
        raise click.ClickException(f"Cannot run {command[0]}: {error.strerror}.") from error


def _exit_as(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
    # PID 1 cannot be ended by its own signal.
    raise SystemExit(128 - status if status < 0 else status)
