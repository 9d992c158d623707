"""Records that span several lines: a heading with the step or the phase, and then lines of figures."""

from __future__ import annotations

import math
import zlib
from typing import Any

from otel_train import catalog
from otel_train.logs.record import Record
from otel_train.logs.text.plans import Plan, layout_in_block
from otel_train.logs.text.prefixes import Line
from otel_train.logs.text.shapes import as_floats
from otel_train.model import roles as role
from otel_train.model.limits import MAX_VALUES

_MAX_OPEN = 1024
_MAX_UNINDENTED = 32


class Blocks:
    """Each line is reported as it comes, since nothing shows that a block is over until the next one begins."""

    def __init__(self, state: dict[str, Any]) -> None:
        self._open: dict[str, dict[str, Any]] = state.setdefault("blocks", {})  # by speaker

    def read(self, plan: Plan, key: str, printed: list[str], line: Line, speaker: str) -> list[Record] | None:
        """Return the records of a line that continues a block, and None for any other line."""
        if speaker in self._open:
            records = self._continue(self._open[speaker], plan, key, printed, line)
            if records is not None:
                return records
            del self._open[speaker]
        if plan.heading and len(self._open) < _MAX_OPEN:
            numbers = [one.numbers for one in plan.heading.records(as_floats(printed))]
            place = {name: number for some in numbers for name, number in some.items() if name in role.PLACE}
            self._open[speaker] = {
                "phase": plan.heading.phase,
                "place": place,
                "time": line.time,
                "numbers": {},
                "values": {},
                "shapes": [],  # checksums of its lines that have no indent
                "losses": [],  # the phases whose loss has come
            }
        return None

    def _continue(
        self, block: dict[str, Any], plan: Plan, key: str, printed: list[str], line: Line
    ) -> list[Record] | None:
        if plan.stage or plan.settings or plan.finished or plan.redrawn:
            return None
        if not printed and not any(map(str.isalpha, key)):
            return []
        indented = line.text.startswith(("  ", "\t"))
        # An epoch's heading is followed by many steps, each of which is a record of its own.
        is_one_record = block["phase"] != catalog.TRAIN or block["place"].keys() & {role.STEP, role.BATCH}
        if not indented:
            # A line that keeps coming, such as a heartbeat, is no part of the step and must not hide a stall.
            shape = zlib.crc32(key.encode(errors="replace"))
            if not is_one_record or shape in block["shapes"] or len(block["shapes"]) >= _MAX_UNINDENTED:
                return None
            block["shapes"].append(shape)
        layout = layout_in_block(key, block["phase"], indented)
        if layout is None:
            return [] if indented and not plan.heading else None
        records = layout.records(as_floats(printed))
        if layout.roles & {role.STEP, role.BATCH, role.EPOCH} or any(
            role.LOSS in record.numbers and record.phase in block["losses"] for record in records
        ):
            return None
        return [record for record in records if self._complete(record, block)]

    def _complete(self, record: Record, block: dict[str, Any]) -> bool:
        """Add what the block's earlier lines said, and return whether the record can be reported now."""
        record.time = block["time"]
        if role.LOSS in record.numbers:
            block["losses"].append(record.phase)
        elif record.loss_parts is not None:
            # A block counts at most one NaN, however many of its parts have it.
            if block.get("has_nan"):
                record.loss_parts = None
            else:
                block["has_parts"], block["has_nan"] = True, not math.isfinite(record.loss_parts)
                record.may_precede_loss = True
        if record.phase != catalog.TRAIN:
            record.aside = role.LOSS not in record.numbers
        elif catalog.TRAIN in block["losses"] or block.get("has_parts"):
            record.numbers = block.pop("numbers", {}) | record.numbers
            record.values = block.pop("values", {}) | record.values
        else:
            # A printed configuration looks the same, but has no loss.
            block["numbers"] |= record.numbers
            if len(block["values"]) < MAX_VALUES:
                block["values"] |= record.values
            return False
        record.numbers = block["place"] | record.numbers
        return True
