"""One reader for each kind of file, chosen by the file's first bytes."""

from __future__ import annotations

import re
from typing import Any

from otel_train.logs.readers.events import EventReader
from otel_train.logs.readers.lines import LineReader, encoding_of
from otel_train.logs.readers.progress import ProgressReader
from otel_train.logs.readers.reader import Context, Reader
from otel_train.logs.record import LogError

HEAD_BYTES = 4096
TEXT, EVENTS, PROGRESS = "text", "events", "progress"

_PACKED = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ": "xz", b"BZh9": "bzip2"}
_CONTROL = re.compile(r"[\x00-\x06\x0e-\x1a\x1c-\x1f]")


def kind_of(path: str, head: bytes) -> str | None:
    """None if it is too early to tell."""
    if b"brain.Event:" in head[:64] or ("tfevents" in path.rpartition("/")[2] and head[4:8] == bytes(4)):
        return EVENTS
    for magic, name in _PACKED.items():
        if head.startswith(magic):
            raise LogError(f"it is compressed with {name}. Unpack it first")
    text = head.decode(encoding_of(head), "replace").lstrip("\ufeff\0 \r\n\t")
    if len(_CONTROL.findall(re.sub("\0{16,}", "", text))) > max(len(text) // 50, 8):
        raise LogError("it is a binary file, or UTF-16 with no byte-order mark")
    if (
        text.startswith("{")
        and '"stage"' in text
        and (path.lower().endswith(".json") or text.split("\n")[0].strip() == "{")
    ):
        return PROGRESS
    return TEXT if len(head) >= 64 or "\n" in text else None


def make_reader(kind: str, state: dict[str, Any], context: Context) -> Reader:
    readers: dict[str, Any] = {TEXT: LineReader, EVENTS: EventReader, PROGRESS: ProgressReader}
    reader: Reader = readers[kind](state, context)
    return reader
