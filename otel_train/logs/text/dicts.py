"""Joins the lines over which `pprint` spreads a dict of numbers, so that the dict counts as one step."""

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
_MAX_ENTRIES = 4 * MAX_VALUES
_ENTRY = r"'[^']{1,200}': (?:[\w.]{1,20}\()?-?(?:nan|inf|\d[\d.e+-]{0,40})(?:(?:, [^()]{1,200})?\))?"
_FIRST = re.compile(rf"[^{{]{{0,200}}\{{ {{0,8}}{_ENTRY},")
_FURTHER = re.compile(rf" {{0,80}}{_ENTRY}[,}}]")


class Dicts:
    def __init__(self, state: dict[str, Any]) -> None:
        self._open: dict[str, list[list[Any]]] = state.setdefault("dicts", {})  # the lines so far, by speaker

    def join(self, line: Line) -> list[Line]:
        """Return the lines that can be read now. A dict's lines are held back until it is closed or interrupted."""
        if not self._open and not line.text.endswith(","):
            return [line]
        held = self._open.pop(line.speaker, [])
        if 0 < len(held) < _MAX_ENTRIES and _FURTHER.fullmatch(line.text):
            if line.text.endswith("}"):
                return _joined([*map(Line._make, held), line])
            self._hold(held, line)
            return []
        released = [*map(Line._make, held)]
        if _FIRST.fullmatch(line.text) and len(self._open) < _MAX_OPEN:
            self._hold([], line)
            return released
        return [*released, line]

    def _hold(self, earlier: list[list[Any]], line: Line) -> None:
        # The text is masked because it is saved with the reader's place.
        self._open[line.speaker] = [*earlier, list(line._replace(text=mask_secrets(line.text)))]


def _joined(lines: list[Line]) -> list[Line]:
    """Return a dict's lines as one. They stay apart if it has no loss, since it may then be a configuration."""
    text = " ".join(one.text.strip() for one in lines)
    layout = plan_for(shapes.split(text)[0]).layout
    has_loss = layout is not None and (role.LOSS in layout.roles or layout.has_loss_parts)
    return [lines[0]._replace(text=text)] if has_loss else lines
