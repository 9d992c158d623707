"""Joins the lines over which `pprint` spreads a dict of numbers, since alone each loss would look like a step."""

from __future__ import annotations

import re
from typing import Any

from otel_train.logs.text import shapes
from otel_train.logs.text.plans import plan_for
from otel_train.logs.text.prefixes import Line
from otel_train.model import roles as role
from otel_train.model.limits import MAX_VALUES
from otel_train.model.masking import mask_secrets

_MAX_OPEN = 1024
_ENTRY = r"'[^']{1,200}': (?:[\w.]{1,20}\()?-?(?:nan|inf|\d[\d.e+-]{0,40})(?:(?:, [^()]{1,200})?\))?"
_FIRST = re.compile(rf"[^{{]{{0,200}}\{{ {{0,8}}{_ENTRY},")
_FURTHER = re.compile(rf" {{0,80}}{_ENTRY}[,}}]")


class Dicts:
    def __init__(self, state: dict[str, Any]) -> None:
        self._open: dict[str, list[list[Any]]] = state.setdefault("dicts", {})  # the lines so far, by speaker

    def join(self, line: Line) -> list[Line]:
        """Return the lines that can be read now. What may be a configuration is not joined."""
        if not self._open and not line.text.endswith(","):
            return [line]
        held = self._open.pop(line.speaker, [])
        continues = 0 < len(held) < 4 * MAX_VALUES and _FURTHER.fullmatch(line.text)
        if continues and line.text.endswith("}"):
            lines = [*(Line(*one) for one in held), line]
            text = " ".join(one.text.strip() for one in lines)
            return [lines[0]._replace(text=text)] if _has_loss(text) else lines
        kept, released = (held, []) if continues else ([], [Line(*one) for one in held])
        if continues or (_FIRST.fullmatch(line.text) and len(self._open) < _MAX_OPEN):
            # These lines are saved with the reader's place.
            self._open[line.speaker] = [*kept, list(line._replace(text=mask_secrets(line.text)))]
            return released
        return [*released, line]


def _has_loss(text: str) -> bool:
    layout = plan_for(shapes.split(text)[0]).layout
    return layout is not None and (role.LOSS in layout.roles or layout.has_loss_parts)
