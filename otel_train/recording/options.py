"""Checks Run's arguments. This is the one place where a mistake raises: before training has begun."""

from __future__ import annotations

import numbers
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from otel_train import catalog, settings
from otel_train.model.text import MAX_NAME_LENGTH, as_label
from otel_train.model.warnings import Warnings
from otel_train.recording.identity.identify import Identity
from otel_train.recording.series.steps import StepOptions
from otel_train.store.directory import StateDirectory
from otel_train.store.records import LABEL_NAME

MAX_LABELS = 32

_OUR_LABELS = (*catalog.RANK_LABELS, *catalog.RANK_INFO.labels)
# Prometheus and its Operator set these on every series, and would rename ours to exported_*.
_PROMETHEUS_LABELS = ("job", "instance", "namespace", "pod", "container", "endpoint", "service", "le", "quantile")


class RunOptions(NamedTuple):
    identity: Identity
    steps: StepOptions
    labels: Mapping[str, str]
    directory: StateDirectory | None = None  # None for a run that exports nothing
    serve: bool = False
    print_every: int = 0
    raises_on_nonfinite: bool = False


def integer(argument: str, given: object, minimum: int) -> int:
    if isinstance(given, bool) or not isinstance(given, numbers.Integral) or int(given) < minimum:
        raise ValueError(f"{argument} is {given!r}. Pass an integer of at least {minimum}.")
    if int(given) > 2**53:
        raise ValueError(f"{argument} is too large to store exactly. Pass at most 2**53.")
    return int(given)


def optional_integer(argument: str, given: object, minimum: int) -> int | None:
    return None if given is None else integer(argument, given, minimum)


def optional_amount(argument: str, given: object) -> float | None:
    if given is None:
        return None
    if isinstance(given, bool) or not isinstance(given, numbers.Real) or given <= 0 or not given < 1e100:
        raise ValueError(f"{argument} is {given!r}. Pass a number above 0, or None if it is unknown.")
    return float(given)


def amount_or_variable(argument: str, given: object, variable: str) -> float | None:
    if given is None and (text := settings.variable(variable)):
        try:
            return optional_amount(variable, float(text))
        except ValueError:
            raise ValueError(f"{variable} is {text!r}. Set it to a number above 0.") from None
    return optional_amount(argument, given)


def count_in_variable(variable: str) -> int | None:
    """A bad value costs only its own figure, since the job may have been instrumented without its author's knowing."""
    try:
        return settings.count(variable)
    except ValueError as error:
        Warnings().once(f"{error} It is ignored.")
        return None


def optional_text(argument: str, given: object) -> str | None:
    if given is None:
        return None
    if not isinstance(given, str) or not given.strip() or len(given) > MAX_NAME_LENGTH:
        raise ValueError(
            f"{argument} is {given!r}. Pass text of 1 to {MAX_NAME_LENGTH} characters, or None for the default."
        )
    return as_label(given)


def raises_on_nonfinite(given: object) -> bool:
    if not isinstance(given, str) or given not in ("record", "raise"):
        raise ValueError(f"on_nonfinite is {given!r}. Pass 'record' or 'raise'.")
    return given == "raise"


def optional_flag(argument: str, given: object) -> bool | None:
    if given is not None and not isinstance(given, bool):
        raise ValueError(f"{argument} is {given!r}. Pass True, False or None.")
    return given


def optional_path(argument: str, given: object) -> str | None:
    if given is None:
        return None
    path = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(path, str) or not path or "\0" in path:
        raise ValueError(f"{argument} is {given!r}. Pass a path, or None for the default.")
    return path


def labels(given: object) -> dict[str, str]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or len(given) > MAX_LABELS:
        raise ValueError(f"labels must be a mapping of at most {MAX_LABELS} entries, such as {{'team': 'asr'}}.")
    return {_label_name(name): _label_value(name, value) for name, value in given.items()}


def _label_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(LABEL_NAME, name) or len(name) > MAX_NAME_LENGTH:
        raise ValueError(
            f"The label name {name!r} is invalid. Use ASCII letters, digits and underscores, and start with a letter."
        )
    if name in _OUR_LABELS or name in _PROMETHEUS_LABELS:
        owner = "otel_train" if name in _OUR_LABELS else "Prometheus"
        raise ValueError(f"The label {name!r} is set by {owner}. Rename it, for example to 'training_{name}'.")
    return name


def _label_value(name: object, value: object) -> str:
    if not isinstance(value, (str, numbers.Real)) or len(str(value)) > MAX_NAME_LENGTH:
        raise ValueError(
            f"The label {name!r} is {value!r}. Pass a number, or text of at most {MAX_NAME_LENGTH} characters."
        )
    return as_label(str(value))
