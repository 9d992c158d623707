"""Parses the JSON object in a line, so that nothing inside its strings is taken for a figure or an error."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from otel_train.logs.keyed import parse_number
from otel_train.model.vocabulary import PHASE_KEYS, PHASES, UNITS

_DEEPEST = 4
# Structured loggers put the line that they would have printed under one of these.
_MESSAGE_KEYS = ("message", "msg", "event", "log")
_TRACEBACK_KEYS = ("exc_info", "exception", "traceback", "stack_trace")
_COUNTER = re.compile(r"\d{1,15}/\d{1,15}")
_NOT_OF_A_KEY = re.compile(r"[^\w/.@()%-]+")
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str, strict=False)


def plain_lines(text: str) -> list[str] | None:
    """Return the line with only the numbers and the phase in its object, or None if it has no JSON object."""
    start = text.find("{")
    try:
        document, end = _DECODER.raw_decode(text, start)
    except (ValueError, RecursionError):
        return None
    rank = str(document.get("rank", ""))
    if traceback := _logged_traceback(document):
        *frames, last = traceback.rstrip().split("\n")
        return [*frames, f"{last} [rank {rank}]" if rank.isdigit() else last]
    fields = ", ".join(_fields(document, "", _DEEPEST))
    if not text[:start].strip() and "loss" not in fields.lower():
        for key in _MESSAGE_KEYS:
            if isinstance(message := document.get(key), str) and " " in message and not _has_step(document):
                return [
                    f"{line} [rank {rank}]" if rank.isdigit() and "loss" in line else line
                    for line in message.split("\n")
                ]
    return [f"{text[:start]}{{{fields}}}{text[end:]}"]


def _logged_traceback(document: dict[str, Any]) -> str | None:
    """Return the traceback that a structured logger has recorded with an error."""
    level = str(document.get("level") or document.get("levelname") or document.get("severity")).lower()
    texts = (document.get(key) for key in _TRACEBACK_KEYS if level in ("error", "critical", "fatal"))
    return next((text for text in texts if isinstance(text, str) and text.startswith("Traceback")), None)


def _has_step(document: dict[str, Any]) -> bool:
    return "step" in document or "global_step" in document


def _fields(document: dict[str, Any], path: str, depth: int) -> Iterator[str]:
    for key, value in document.items():
        name = path + _NOT_OF_A_KEY.sub("_", key.replace(" (", "("))
        # In an object of training's figures this is the step's own loss, and not the mean that "train loss" may be.
        name = "loss" if name == "train/loss" and path else name
        if isinstance(value, dict) and depth:
            yield from _fields(value, f"{name}/", depth - 1)
        elif not isinstance(value, str):
            continue
        elif (number := parse_number(value)) and (number.unit in ("", "%") or number.unit.lower() in UNITS):
            yield f'"{name}": {number.value!r}{number.unit}'
        elif _COUNTER.fullmatch(value):
            yield f'"{name}": {value}'
        elif name in PHASE_KEYS and value.lower() in PHASES:
            yield f'"{name}": "{value}"'
        elif name == "loss" and value:
            yield f'"{name}": {value if value.isalpha() else "?"}'
