"""TensorBoard's event files: length, checksum, an Event, checksum."""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterator
from typing import Any

from otel_train import catalog
from otel_train.logs.formats.format import Format
from otel_train.logs.keyed import Number, keyed_records
from otel_train.logs.readers.reader import DAMAGED, OTHER, RECOGNISED, TOO_LONG, Context
from otel_train.logs.record import LogError
from otel_train.model import roles as role
from otel_train.model.vocabulary import PHASES

_HEADER = struct.Struct("<QI")
_CHECKSUM_SIZE = 4
# By TensorFlow's DataType: the packed form, and the field of the other.
_DTYPES = {1: ("<f", "float_val"), 2: ("<d", "double_val"), 3: ("<i", "int_val"), 9: ("<q", "int64_val")}
_RANK_IN_TAG = re.compile(r"rank(\d{1,7})_")

FORMAT = Format(
    name="tensorboard",
    keys={
        "tokenizer_em_objective": role.LOSS,
        "loss_metrics_global_avg_loss": role.LOSS,
        "throughput_tps": role.TOKEN_RATE,
        "samples_train_loss": role.LOSS,
        "samples_lr": role.LEARNING_RATE,
    },
    # Tags come one at a time.
    lone_losses=False,
    lone_parts=False,
)


class EventReader:
    chunk_size = 1 << 20

    def __init__(self, state: dict[str, Any], context: Context) -> None:
        try:
            from google.protobuf.message import DecodeError
            from google_crc32c import value
            from tensorboard.compat.proto.event_pb2 import Event
        except ImportError as error:
            raise LogError("it holds TensorBoard events. Install otel-train with its tensorboard extra") from error
        self._parse, self._bad_event, self._crc = Event.FromString, DecodeError, value
        self._state = state
        self._context = context
        self._phase = PHASES.get(os.path.basename(os.path.dirname(context.path)).lower())

    def start_over(self) -> None:
        self._state.clear()

    def feed(self, data: bytes, *, last: bool) -> int:
        at = min(self._state.get("skipping", 0), len(data))
        self._state["skipping"] = self._state.get("skipping", 0) - at
        while at + _HEADER.size <= len(data):
            length, checksum = _HEADER.unpack_from(data, at)
            start = at + _HEADER.size
            end = start + length + _CHECKSUM_SIZE
            if checksum != self._checksum(data[at : at + 8]):
                at = self._next_record(data, at)
            elif end - at > self.chunk_size:  # an image or a graph
                self._context.lines[TOO_LONG] += 1
                self._state["skipping"], at = max(end - len(data), 0), min(end, len(data))
            elif end > len(data):
                break
            else:
                self._read_event(data[start : start + length], data[start + length : end])
                at = end
        return at

    def _next_record(self, data: bytes, damaged: int) -> int:
        """A length is small, so a header may begin wherever five zero bytes follow three others."""
        self._note_damage()
        zeros = data.find(bytes(5), damaged + 4)
        return zeros - 3 if zeros >= 0 else max(len(data) - 7, damaged + 1)

    def _read_event(self, payload: bytes, checksum: bytes) -> None:
        try:
            event = self._parse(payload) if int.from_bytes(checksum, "little") == self._checksum(payload) else None
        except self._bad_event:
            event = None
        if event is None:
            self._note_damage()
            return
        scalars = list(_scalars(event))
        self._context.lines[RECOGNISED if scalars else OTHER] += 1
        for tag, number in scalars:
            rank = _RANK_IN_TAG.match(tag)
            tag = tag[rank.end() :] if rank else tag
            for record in keyed_records({tag: Number(number)}, self._phase, FORMAT):
                record.rank, record.time = int(rank[1]) if rank else None, event.wall_time
                # Other tags may count anything: epochs, samples or calls.
                if record.phase == catalog.TRAIN and role.LOSS in record.numbers:
                    record.numbers[role.STEP] = float(event.step)
                record.beside_steps = role.LOSS not in record.numbers
                self._context.emit(record)

    def _note_damage(self) -> None:
        self._context.lines[DAMAGED] += 1
        self._context.warn(f"{self._context.path} has damaged events. They are skipped.")

    def _checksum(self, data: bytes) -> int:
        crc: int = self._crc(data)
        return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _scalars(event: Any) -> Iterator[tuple[str, float]]:
    for value in event.summary.value:
        kind, tensor = value.WhichOneof("value"), value.tensor
        # Megatron writes each figure a second time, against the number of samples.
        if not value.tag or len(value.tag) > 200 or value.tag.endswith((" vs samples", " vs tokens", "_vs_iterations")):
            continue
        if kind == "simple_value":
            yield value.tag, value.simple_value
        elif kind == "tensor" and tensor.dtype in _DTYPES and not tensor.tensor_shape.dim:
            packed, listed = _DTYPES[tensor.dtype]
            if len(tensor.tensor_content) == struct.calcsize(packed):
                yield value.tag, float(struct.unpack(packed, tensor.tensor_content)[0])
            elif len(numbers := getattr(tensor, listed)) == 1:
                yield value.tag, float(numbers[0])
