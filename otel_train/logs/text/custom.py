"""Reads a line by a user's pattern."""

from __future__ import annotations

from collections.abc import Sequence

from otel_train.logs.formats.custom import CustomFormat
from otel_train.logs.keyed import keyed_records, parse_number
from otel_train.logs.record import Record
from otel_train.model.endings import COMPLETED
from otel_train.model.vocabulary import PHASES


def read_custom(formats: Sequence[CustomFormat], text: str) -> list[Record]:
    for format in formats:
        if format.finished and format.finished.search(text):
            return [Record(ending=COMPLETED)]
        if format.pattern and (match := format.pattern.search(text)):
            groups = {name: found for name, found in match.groupdict().items() if found}
            phase = groups.pop("phase", format.phase)
            numbers = {name: number for name, found in groups.items() if (number := parse_number(found))}
            if numbers:
                return keyed_records(numbers, phase and PHASES.get(phase.lower(), phase))
    return []
