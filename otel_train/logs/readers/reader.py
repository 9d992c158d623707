"""What the readers of each kind of file share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, Protocol

from otel_train.logs.formats.custom import CustomFormat
from otel_train.logs.record import Record

RECOGNISED, OTHER, TOO_LONG, DAMAGED = OUTCOMES = ("recognised", "other", "too_long", "damaged")


class Context(NamedTuple):
    path: str
    custom: tuple[CustomFormat, ...]
    emit: Callable[[Record], None]
    lines: Counter[str]  # by outcome
    warn: Callable[[str], None]  # once for each message


class Reader(Protocol):
    """All that it remembers is in the JSON-ready `state` that it was made with."""

    # How much `feed` must be given to be sure of a whole record.
    chunk_size: int

    def feed(self, data: bytes, *, last: bool) -> int:
        """Emits the whole records at the start of `data`, and returns their length. `last`: nothing will follow."""

    def start_over(self) -> None:
        """The next data is from the start of a file."""
