"""The files of a record. Every later release must open them, so a field is never renamed, and a new one has a default.

A record is a folder for each run. Each process that writes there has a chapter of its own, which is three files of
gzipped JSON: a head and a tail, which it replaces, and the curves, to which it appends.
"""

from __future__ import annotations

import gzip
import json
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from otel_train.diagnosis.finding import Finding
from otel_train.diagnosis.ledger import Ledger
from otel_train.store import strict_json
from otel_train.store.view import RankView

VERSION = 1

HEAD, TAIL, CURVES, DRAFT = ".head.gz", ".tail.gz", ".curves.gz", ".draft"
RECORD_NAME = re.compile(r"[0-9a-f]{20}")
# A chapter's name begins with a rank of its node, so that a listing alone puts the nodes in order.
CHAPTER_FILE = re.compile(r"(?P<chapter>(?P<rank>\d+)-[0-9a-f]{12})(?P<kind>\.(head|tail|curves)\.gz|\.draft)")

LOSS, EVAL_LOSS, LEARNING_RATE, GRADIENT_NORM = "loss", "eval_loss", "learning_rate", "gradient_norm"
TOKEN_RATE, SAMPLE_RATE, STEP_RATE = "tokens_per_second", "samples_per_second", "steps_per_second"
GPU_MEMORY, HOST_MEMORY, NONFINITE_LOSSES = "gpu_allocated_bytes", "host_resident_bytes", "nonfinite_losses"
# The curve of a user's value is named with this, its phase, a colon and its name.
VALUE_PREFIX = "value:"


class UnreadableError(Exception):
    """A file of a record cannot be used. The message goes on from the file's name."""


class Point(NamedTuple):
    """One figure as it was recorded. A value of None breaks the line, and a step of None is unknown."""

    time: float
    step: float | None
    value: float | None

    def order(self) -> tuple[float, float, bool]:
        """Return the key that sorts points by time. A break follows the point whose time it has."""
        return self.time, self.step or 0.0, self.value is None


class Stretch(NamedTuple):
    """Some points of one curve, as columns, since those compress better."""

    rank: int
    name: str
    time: tuple[float, ...]
    step: tuple[float | None, ...]
    value: tuple[float | None, ...]


class Heard(NamedTuple):
    """The latest head of another node that the leading node has judged."""

    written: float
    signature: str


class Head(NamedTuple):
    format: int
    run: str
    run_id: str
    node: str  # This is the same for all processes that watch one state directory.
    host: str
    began: float
    written: float
    ranks: tuple[RankView, ...] = ()
    ledger: Ledger = Ledger()
    command: str | None = None  # that of `otel-train run`
    rank_command: str | None = None  # that of a rank's own process
    is_closed: bool = False
    signature: str = ""  # of how the node's ranks stand
    heard: Mapping[str, Heard] = {}  # by node
    untold: tuple[str, ...] = ()  # the labels of the findings that have not been notified yet


def label_of(finding: Finding) -> str:
    return f"{finding.kind}-{finding.number}"


def encode_head(head: Head) -> bytes:
    return _compress(strict_json.encode(head))


def decode_head(data: bytes) -> Head:
    try:
        fields = json.loads(gzip.decompress(data))
        if fields["format"] > VERSION:
            raise UnreadableError(f"has format {fields['format']}, which needs a later release of otel-train")
        return strict_json.decode(Head, fields)
    except (EOFError, LookupError, OSError, RecursionError, TypeError, ValueError, zlib.error) as error:
        raise UnreadableError("is damaged") from error


def encode_stretches(stretches: list[Stretch]) -> bytes:
    """Return one gzip member. Members that are appended to each other make a valid file."""
    return _compress(strict_json.encode(stretches))


def decode_stretches(data: bytes) -> Iterator[Stretch]:
    """Yield the stretches up to the first damage, as a kill or a full disk can tear the last member."""
    try:
        while data:
            member = zlib.decompressobj(wbits=31)
            text, data = member.decompress(data), member.unused_data
            for fields in json.loads(text) if member.eof else ():
                stretch = strict_json.decode(Stretch, fields)
                if len(stretch.time) == len(stretch.step) == len(stretch.value):
                    yield stretch
    except (RecursionError, TypeError, ValueError, zlib.error):
        return


def _compress(content: Any) -> bytes:
    return gzip.compress(json.dumps(content, separators=(",", ":")).encode() + b"\n", compresslevel=5, mtime=0)
