"""Turns the job's standard output and error into records."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

from otel_train.logs.formats.custom import CustomFormat
from otel_train.logs.readers.lines import LineReader
from otel_train.logs.readers.reader import Context
from otel_train.logs.record import Record
from otel_train.logs.text.failures import keep_tracebacks_apart

OUTPUT, ERRORS = 1, 2


class OutputParser:
    def __init__(self, formats: tuple[CustomFormat, ...], emit: Callable[[int, Record], None]) -> None:
        self._readers: dict[int, tuple[LineReader, bytearray]] = {}
        # The streams share one state, as Trainer prints its losses on one and their steps on the other.
        self._state: dict[str, Any] = {}
        for stream in (OUTPUT, ERRORS):
            context = Context("The output", formats, functools.partial(emit, stream), Counter(), lambda message: None)
            keep_tracebacks_apart(self._state)
            self._readers[stream] = LineReader(self._state, context), bytearray()

    @property
    def heading(self) -> dict[str, float]:
        """The numbers of the last line such as "Epoch 2/5", which makes no record."""
        return dict(self._state["settings"].get("", {}))

    def feed(self, stream: int, data: bytes) -> None:
        """Read a piece of descriptor 1 or 2. An empty piece is the stream's end."""
        reader, unread = self._readers[stream]
        unread += data
        del unread[: reader.feed(bytes(unread), last=not data)]

    def drop_unfinished_line(self, stream: int) -> None:
        self._readers[stream][1].clear()
