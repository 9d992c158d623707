"""Records from numbers whose keys are known beforehand: a table's cells, a pattern's groups, an event's tags."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

from otel_train.logs.formats.format import Format
from otel_train.logs.layout import Field, Layout
from otel_train.logs.record import Record
from otel_train.model import roles as role
from otel_train.model.vocabulary import printed_meaning

_KEYED = Format(name="keyed", steps_span_epochs=True)
_NUMBER = re.compile(
    r"(?:[\w.]{1,20}\(\[?)?([-+]?(?:(?:\d{1,3}(?:,\d{3})+|\d+)\.?\d*|\.\d+)(?:e[-+]?\d+)?|[-+]?(?:nan|inf(?:inity)?))"
    r"(?:\]?(?:, [^()]{0,120})?\))? ?([a-zµ%]{0,7})",
    re.IGNORECASE | re.ASCII,
)
_LONGEST_NUMBER = 200


class Number(NamedTuple):
    value: float
    unit: str = ""


def parse_number(text: str) -> Number | None:
    match = _NUMBER.fullmatch(text.strip(" \t'\"")) if len(text) <= _LONGEST_NUMBER else None
    return Number(float(match[1].replace(",", "")), match[2]) if match else None


def keyed_records(numbers: Mapping[str, Number], phase: str | None, format: Format = _KEYED) -> list[Record]:
    keys = tuple((key, number.unit) for key, number in numbers.items())
    records = _layout(keys, phase, format).records([number.value for number in numbers.values()])
    stated = next((record.numbers[role.RANK] for record in records if role.RANK in record.numbers), -1)
    for record in records:
        record.rank = int(stated) if 0 <= stated < 10**7 else None
    return records


@functools.lru_cache(maxsize=1024)
def _layout(keys: tuple[tuple[str, str], ...], phase: str | None, format: Format) -> Layout:
    fields = []
    for place, (key, unit) in enumerate(keys):
        known = printed_meaning(key, format.keys)
        # A tag that we do not know keeps its whole path.
        fields.append(
            Field(
                known._replace(name=key) if known.role in (None, role.LOSS) and "/" in key else known, place, unit=unit
            )
        )
    return Layout(fields, phase, format)
