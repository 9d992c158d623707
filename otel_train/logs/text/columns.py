"""Tables that are aligned under a header line. Each row becomes a line of keys and numbers."""

from __future__ import annotations

import re

from otel_train.model import roles as role
from otel_train.model.vocabulary import printed_meaning

_MAX_COLUMNS = 64
_BORDER = re.compile(r"[|│┃║]")
_GAP = re.compile(r"\t|  ")
_ROW_START = re.compile(r"[\s|│┃║]{0,200}\d")
_CELL = re.compile(r"[-+]?\d[\d.,:/]{0,40}(?:e[-+]?\d{1,3})?[a-z%]{0,3}|[-+]?(?:nan|inf)|-{1,3}|n/a|none", re.I)
_BOXED = re.compile(r"[|│] {1,40}([A-Za-z][\w/.@-]{0,80}) {1,80}[|│] {1,40}(\S{0,40}) {0,40}[|│] ?")
_BAR = re.compile(r": {1,3}\d{1,3}%")


def header_in(text: str) -> list[list[str]]:
    """Return the ways to split a header into names, or none if the line does not name a loss and a counter."""
    if len(text) > 1000 or re.search(r"[\0:=,]", text) or "loss" not in text.lower():
        return []
    separator = _BORDER if _BORDER.search(text) else _GAP
    names = [name for cell in separator.split(text) if (name := cell.strip())]
    if len(names) < 2:
        return []
    # A long name may be only one space from its neighbour.
    splits = [names] if separator is _BORDER else [names, text.split()]
    return [split for split in splits if len(split) <= _MAX_COLUMNS and _names_training(split)]


def as_keyed_line(header: list[list[str]], text: str) -> str | None:
    """Return a row with each cell behind its column's name, or None if the line does not fit the header."""
    if not _ROW_START.match(text):
        return None
    end = bar.start() if (bar := _BAR.search(text)) else len(text)
    cells = _BORDER.sub(" ", text[:end]).split()
    names = next((names for names in header if len(names) == len(cells)), None)
    if not names or not all(map(_CELL.fullmatch, cells)):
        return None
    return ", ".join(f"{name}: {cell}" for name, cell in zip(names, cells, strict=True)) + text[end:]


def boxed_figure(text: str) -> str | None:
    """Return a row of a box of names and numbers as a line of a block. The row with the step is the block's heading."""
    row = _BOXED.fullmatch(text)
    if not row or not _CELL.fullmatch(row[2] or "-"):
        return None
    if not row[2]:
        return "-"  # A section's title says nothing, and the block goes on.
    name = "step" if row[1] == "total_timesteps" else row[1]  # This is what stable-baselines3 plots against.
    return f"{'' if name == 'step' else '  '}{name}: {row[2]}"


def _names_training(names: list[str]) -> bool:
    roles = {printed_meaning(name, {}).role for name in names}
    return role.LOSS in roles and bool(roles & {role.STEP, role.BATCH, role.EPOCH})
