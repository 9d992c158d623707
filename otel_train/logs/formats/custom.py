"""Formats that users describe in a TOML file, each as a pattern with named groups."""

from __future__ import annotations

import re
import sys
from typing import Any, NamedTuple

from otel_train.logs.record import LogError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


class CustomFormat(NamedTuple):
    pattern: re.Pattern[str] | None
    phase: str | None
    finished: re.Pattern[str] | None


def load_formats(path: str) -> tuple[CustomFormat, ...]:
    try:
        with open(path, "rb") as file:
            document = tomllib.loads(file.read().decode("utf-8-sig"))
    except OSError as error:
        raise LogError(f"Cannot read {path} ({error.strerror}).") from error
    except ValueError as error:
        raise LogError(f"{path} is not TOML in UTF-8: {error}. Put patterns in single quotes.") from error
    tables = document.get("format")
    if set(document) != {"format"} or not isinstance(tables, list) or not all(isinstance(t, dict) for t in tables):
        raise LogError(f"{path} must consist of [[format]] tables.")
    return tuple(_format(table, f"Format {number} of {path}") for number, table in enumerate(tables, 1))


def _format(table: dict[str, Any], where: str) -> CustomFormat:
    for key, text in table.items():
        if key not in CustomFormat._fields or not isinstance(text, str) or not text:
            raise LogError(f"{where} has a bad {key!r}. The keys are pattern, phase and finished, each with text.")
    try:
        pattern, finished = (re.compile(table[key]) if key in table else None for key in ("pattern", "finished"))
    except re.error as error:
        raise LogError(f"{where} has a bad pattern: {error}.") from error
    if not (pattern.groupindex if pattern else finished):
        raise LogError(rf"{where} needs a pattern with a named group, such as (?P<loss>\S+).")
    return CustomFormat(pattern, table.get("phase"), finished)
