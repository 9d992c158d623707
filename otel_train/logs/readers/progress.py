"""A progress.json, which a pipeline replaces whole with its stage and how far that has come."""

from __future__ import annotations

import json
from typing import Any

from otel_train.logs.keyed import parse_number
from otel_train.logs.readers.lines import encoding_of
from otel_train.logs.readers.reader import RECOGNISED, Context
from otel_train.logs.record import Record
from otel_train.model import roles as role
from otel_train.model.endings import COMPLETED, printed_failure
from otel_train.model.text import as_name


class ProgressReader:
    chunk_size = 1 << 20

    def __init__(self, state: dict[str, Any], context: Context) -> None:
        self._context = context

    def start_over(self) -> None:
        """Each version stands alone."""

    def feed(self, data: bytes, *, last: bool) -> int:
        try:
            document = json.loads(data.decode(encoding_of(data), "replace").lstrip("\ufeff"), parse_int=float)
        except (ValueError, RecursionError) as error:
            if last:
                self._context.warn(f"{self._context.path} is not whole JSON: {error}.")
            return 0  # a writer that does not rename may be halfway
        if isinstance(document, dict) and (stage := as_name(document.get("stage"))):
            self._context.lines[RECOGNISED] += 1
            for record in _records(stage.strip() or stage, document):
                self._context.emit(record)
        return len(data)


def _records(stage: str, document: dict[str, Any]) -> list[Record]:
    numbers = ((as_name(key), parse_number(str(value))) for key, value in document.items())
    values = {name: number.value for name, number in numbers if name and number and not number.unit}
    if stage.lower() in ("complete", "completed"):
        return [Record(values=values, beside_steps=True), Record(ending=COMPLETED)]
    if stage.lower() == "failed":
        kind = as_name(document.get("error_type")) or ""
        message = str(document.get("error") or "").removeprefix(f"{kind}: ")
        return [Record(values=values, beside_steps=True), Record(rank=0, ending=printed_failure(kind, message))]
    return [Record(numbers=_progress(stage.lower(), values), values=values, stage=stage)]


def _progress(stage: str, values: dict[str, float]) -> dict[str, float]:
    """Pick the figures of this stage. Those of an earlier one may still be there, so names that mention it win."""
    main = [name for name in values if "preflight" not in name]
    in_preflight = "preflight" in stage or not any("completed_" in name for name in main)
    numbers: dict[str, float] = {}
    for name in sorted(values if in_preflight else main, key=lambda name: (stage in name, "preflight" in name)):
        if "completed_" in name:
            numbers[role.DONE] = values[name]
            numbers[role.TOTAL] = values.get(name.replace("completed_", "total_"), 0.0)
        elif name.endswith("_per_second"):
            numbers[role.ITEM_RATE] = values[name]
        elif name.endswith("eta_seconds"):
            numbers[role.ETA] = values[name]
    return numbers
