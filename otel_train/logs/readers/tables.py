"""CSV, with any of the usual delimiters, and with title rows above its header."""

from __future__ import annotations

import csv
import re
from typing import Any

from otel_train.logs.keyed import Number, keyed_records, parse_number
from otel_train.logs.readers.reader import DAMAGED, Context
from otel_train.logs.record import Record
from otel_train.model import roles as role
from otel_train.model.vocabulary import PHASE_KEYS, PHASES, meaning

_HEADER_WITHIN = 30  # lines
_DELIMITERS = ",;\t|"
_COUNTS = (role.STEP, role.BATCH, role.RANK)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?:[.,]\d{3})+")
_SPACERS = re.compile("(?<=\\d)[ '\u2019\u00a0\u202f](?=\\d{3})")
_EMPTY = re.compile(r"|-|n/?a|null|none", re.IGNORECASE)


class Table:
    def __init__(self, state: dict[str, Any], context: Context) -> None:
        self._state = state
        self._context = context

    def start_over(self) -> None:
        self._state["lines"] = 0

    def read(self, line: str) -> list[Record] | None:
        """None for a line that is no part of a table."""
        state = self._state
        number = state["lines"] = state.get("lines", 0) + 1
        if number <= _HEADER_WITHIN and self._take_header(line):
            return []
        if "header" not in state:
            return None
        cells = _cells(line, state["delimiter"])
        numbers = self._numbers(cells, number)
        if not numbers:
            return [] if cells == state["header"] or not any(cells) else None
        state["rows"] += 1
        if state["rows"] <= state["known_rows"]:
            return []
        row = dict(zip(map(str.lower, state["header"]), cells, strict=False))
        stated = next((row[name] for name in PHASE_KEYS if name in row), "")
        return keyed_records(numbers, PHASES.get(stated.lower()))

    def _take_header(self, line: str) -> bool:
        if len(line) > 20_000 or re.search(r"[:=] ?\d|: ", line):
            return False
        delimiter = max(_DELIMITERS, key=line.count)
        header = _cells(line, delimiter)
        roles = {meaning(name, {}).role for name in header if len(name) <= 200}
        if len(header) < 2 or any(map(parse_number, header)) or not roles & {role.LOSS, role.STEP, role.EPOCH}:
            return False
        state = self._state
        # Lightning writes the whole file again when a column is added.
        widened = set(state.get("header", header)) < set(header)
        known = max(state["rows"], state["known_rows"]) if widened else 0
        state.update(header=header, delimiter=delimiter, rows=0, known_rows=known)
        return True

    def _numbers(self, cells: list[str], line: int) -> dict[str, Number]:
        header = self._state["header"]
        if len(cells) < 2:
            return {}
        if any(cells[len(header) :]):
            if parse_number(cells[0]) or not cells[0]:
                self._refuse(line, "has more cells than the header. Quote numbers that have a decimal comma")
            return {}
        numbers = {}
        for name, cell in zip(header, cells, strict=False):
            if name and not _EMPTY.fullmatch(cell):
                if number := parse_number(self._plain(cell, name)):
                    numbers[name] = number
                elif meaning(name, {}).role == role.LOSS and cell != name:
                    self._refuse(line, f"has {cell[:40]!r} for {name}, which is no number")
        return numbers

    def _plain(self, cell: str, column: str) -> str:
        """The cell with a decimal point, and no thousands separator."""
        cell = _SPACERS.sub("", cell).replace("\u2212", "-")
        if _GROUPED.fullmatch(cell) and meaning(column, {}).role in _COUNTS:
            return re.sub("[.,]", "", cell) if "," in cell or self._state["delimiter"] == ";" else cell
        if cell.count(",") == 1 and cell.rfind(",") > cell.rfind(".") and "(" not in cell:
            return cell.replace(".", "").replace(",", ".")
        return cell

    def _refuse(self, line: int, problem: str) -> None:
        self._context.lines[DAMAGED] += 1
        if not self._state.get("refused"):
            self._state["refused"] = True
            self._context.warn(f"Row {line} of {self._context.path} {problem}. Such values are skipped and counted.")


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        return []
