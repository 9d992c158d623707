"""Text files: from bytes to lines, and to the frames of progress bars."""

from __future__ import annotations

import re
from typing import Any

from otel_train.logs.readers.reader import DAMAGED, OTHER, RECOGNISED, TOO_LONG, Context
from otel_train.logs.readers.tables import Table
from otel_train.logs.text import prefixes
from otel_train.logs.text.messages import Messages
from otel_train.logs.text.prefixes import Line

MAX_LINE = 65536

_FRAME_END = re.compile(r"[\r\x08]+")
# What another stream prints is glued to a bar, which ends in no newline.
_BAR = re.compile(r"(\| *\d{1,12}/\d{1,12} \[[^\]]{0,400}\])(?=.)")
_BOMS = {"\ufeff".encode(name): name for name in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")}


def encoding_of(head: bytes) -> str:
    """Return the encoding that a file's byte-order mark states, or UTF-8 if it has none."""
    return next((encoding for mark, encoding in _BOMS.items() if head.startswith(mark)), "utf-8")


class LineReader:
    chunk_size = 8 * MAX_LINE

    def __init__(self, state: dict[str, Any], context: Context) -> None:
        self._state = state
        self._context = context
        self._messages = Messages(state, context.custom)
        self._table = Table(state.setdefault("table", {}), context)
        self._parts: dict[str, str] = state.setdefault("parts", {})  # of lines that a container runtime has split

    def start_over(self) -> None:
        for name in ("encoding", "skipping", "prefix"):
            self._state.pop(name, None)
        self._table.start_over()

    def feed(self, data: bytes, *, last: bool) -> int:
        state = self._state
        encoding = state.get("encoding") or encoding_of(data)
        length = len(data) if last else _whole_lines(data, encoding)
        if not length and len(data) < self.chunk_size:
            return 0
        state["encoding"] = encoding
        if not length:
            if data.strip(b"\0") and not state.get("skipping"):
                self._skip_line()
                state["skipping"] = True
            return len(data)
        text = data[:length].decode(encoding, "replace")
        if "\0" in text or "\ufeff" in text:
            text = text.replace("\0", "").replace("\ufeff", "")
        if state.pop("skipping", False):
            text = re.sub(r"^[^\r\n]*", "", text)
        *lines, rest = text.split("\n")
        for line in lines:
            self._read_line(line)
            state["prefix"] = None
        self._read_line(rest)
        return length

    def _read_line(self, raw: str) -> None:
        text, stream, partial = prefixes.unwrap(raw)
        if stream:
            text = self._parts.pop(stream, "") + text
            if partial:
                text, _, rest = text.rpartition("\r")
                self._parts[stream] = rest[: MAX_LINE + 1]
        text = prefixes.without_terminal_codes(text)
        if "%|" in text:
            text = _BAR.sub("\\1\r", text)
        for frame in _FRAME_END.split(text) if "\r" in text or "\x08" in text else (text,):
            if len(frame) > MAX_LINE:
                self._skip_line()
            elif frame and not frame.isspace():
                self._read_frame(frame)

    def _read_frame(self, frame: str) -> None:
        records = self._table.read(frame)
        if records is None:
            line = prefixes.split_prefixes(frame)
            if line.rank is not None or line.label is not None or line.worker:
                self._state["prefix"] = line[1:4]
            elif earlier := self._state.get("prefix"):
                # A launcher labels a line once, however often a bar redraws it.
                line = Line(line.text, earlier[0], earlier[1], earlier[2], line.time)
            records = self._messages.read(line)
        if records and records[0].unreadable_loss:
            self._context.lines[DAMAGED] += 1
            self._context.warn(f"{self._context.path} has losses that are not numbers. They are skipped and counted.")
        else:
            self._context.lines[RECOGNISED if records else OTHER] += 1
        for record in records:
            self._context.emit(record)

    def _skip_line(self) -> None:
        self._context.lines[TOO_LONG] += 1
        self._context.warn(f"{self._context.path} has lines of over {MAX_LINE} characters. They are skipped.")


def _whole_lines(data: bytes, encoding: str) -> int:
    """The length up to the last newline or carriage return."""
    ends = []
    for mark in ("\n".encode(encoding), "\r".encode(encoding)):
        at = data.rfind(mark)
        while at > 0 and at % len(mark):
            at = data.rfind(mark, 0, at + len(mark) - 1)
        ends.append(at + len(mark) if at >= 0 else 0)
    # In a container runtime's file a carriage return is inside a line, whose wrapper must be read whole.
    wrapped = prefixes.unwrap(data[ends[0] : ends[0] + 64].decode(encoding, "replace")).stream
    return ends[0] if wrapped else max(ends)
