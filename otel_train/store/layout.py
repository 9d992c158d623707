"""The bytes of a rank file. docs/rank-file.md describes the format.

A header, then an array of doubles (slots) that the rank overwrites in place, then appended records that say
what the slots mean.
"""

import json
import struct
import zlib
from typing import Any, NamedTuple

from otel_train.digests import digest

MAGIC = b"OTELTRN\0"
VERSION = 1
HEADER = struct.Struct("=8sII")  # magic, version, number of slots
SLOT_SIZE = 8
SERIES_SLOTS = 2048
JOURNAL_SLOTS = 1 + 256 * 8  # a count, and rows of 8 figures
EVALUATION_SLOTS, PEAK_SLOTS = 1 + 32 * 3, 1 + 128 * 3
SLOT_COUNT = SERIES_SLOTS + JOURNAL_SLOTS + EVALUATION_SLOTS + PEAK_SLOTS
RESERVED_RECORD_BYTES = 20 * 1024
MAX_FILE_BYTES = 4 * 1024 * 1024

# Slots with a fixed meaning. Times in slots are monotonic; adding CLOCK_OFFSET gives wall time.
RECORD_BYTES, BUSY, STATE, HEARTBEAT, CLOCK_OFFSET, FIRST_FREE_SLOT = range(6)

# NaN is a value that we export, so "no value" is a finite number that no computation will produce.
UNSET = -1.2345678987654321e-307

Labels = tuple[tuple[str, str], ...]


class DamagedFileError(Exception):
    """The file is not, or is no longer, a rank file."""


class RankKey(NamedTuple):
    run: str
    run_id: str
    rank: int

    @property
    def stem(self) -> str:
        """The name of this rank's files."""
        return f"{self.run_stem}-{self.rank}"

    @property
    def run_stem(self) -> str:
        """The name of the files that its run has as a whole. Hashed, since users' names can hold anything."""
        return digest(json.dumps([self.run, self.run_id]).encode(), 10)

    @property
    def labels(self) -> dict[str, str]:
        return {"run": self.run, "run_id": self.run_id, "rank": str(self.rank)}


_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def encode_record(record: dict[str, Any]) -> bytes:
    text = _to_json(record).encode()
    return b"%08x %s\n" % (zlib.crc32(text), text)


def decode_record(line: bytes) -> dict[str, Any]:
    checksum, _, text = line.partition(b" ")
    if checksum != b"%08x" % zlib.crc32(text):
        raise DamagedFileError("a record fails its checksum")
    record: dict[str, Any] = json.loads(text)
    return record
