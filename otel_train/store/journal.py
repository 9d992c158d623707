"""A rank's latest training steps, evaluations and peaks of the loss, in rings of slots at the end of its file."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

from otel_train.store.layout import CLOCK_OFFSET, EVALUATION_SLOTS, JOURNAL_SLOTS, PEAK_SLOTS, SERIES_SLOTS, UNSET


class JournalRow(NamedTuple):
    """One step. A figure that the step did not have is None."""

    time: float  # wall time
    step: float
    seconds: float | None
    loss: float | None
    learning_rate: float | None
    gradient_norm: float | None
    samples: float | None
    tokens: float | None


class JournalPlace(NamedTuple):
    """Where the journal is. Its first slot holds how many rows were ever written, and the rows follow it."""

    slot: int
    rows: int
    columns: tuple[str, ...]
    kind: str = "journal"


ROW = struct.Struct(f"{len(JournalRow._fields)}d")
PLACE = JournalPlace(SERIES_SLOTS, (JOURNAL_SLOTS - 1) // len(JournalRow._fields), JournalRow._fields)
_LOSS_COLUMNS = ("time", "step", "loss")
# An evaluation's row holds its latest loss.
EVALUATIONS = JournalPlace(PLACE.slot + JOURNAL_SLOTS, (EVALUATION_SLOTS - 1) // 3, _LOSS_COLUMNS, "evaluations")
# Very quick steps leave the journal before they are read. So the highest loss of each so many steps stays for longer.
PEAKS = JournalPlace(EVALUATIONS.slot + EVALUATION_SLOTS, (PEAK_SLOTS - 1) // 3, _LOSS_COLUMNS, "peaks")
STEPS_FOR_A_PEAK = 128
PLACES = (PLACE, EVALUATIONS, PEAKS)


def write_loss(
    slots: memoryview[float], place: JournalPlace, is_new: bool, time: float, step: float, loss: float
) -> None:
    """Add a row to EVALUATIONS or PEAKS, or overwrite the newest."""
    count = int(slots[place.slot]) + is_new
    first = _first_slot(place, count - 1)
    slots[first], slots[first + 1], slots[first + 2], slots[place.slot] = time, step, loss, float(count)


def complete_last_row(slots: memoryview[float], column: str, number: float) -> None:
    """Give the newest step a figure that has come after it."""
    slots[_first_slot(PLACE, int(slots[PLACE.slot]) - 1) + PLACE.columns.index(column)] = number


def read_rows(slots: Sequence[float], place: JournalPlace, skipped: int = 0) -> list[JournalRow]:
    """Return the rows, the oldest first, without the first `skipped` that were ever written.

    The one that is next to be overwritten is left out, as a kill may have torn it.
    """
    count, width = int(slots[place.slot]), len(place.columns)
    rows = []
    for number in range(max(count - place.rows + 1, skipped), count):
        first = _first_slot(place, number)
        stored = dict(zip(place.columns, slots[first : first + width], strict=True))
        figures = (None if (one := stored.get(name, UNSET)) == UNSET else one for name in JournalRow._fields[2:])
        rows.append(JournalRow(stored["time"] + slots[CLOCK_OFFSET], stored["step"], *figures))
    return rows


def _first_slot(place: JournalPlace, number: int) -> int:
    return place.slot + 1 + number % place.rows * len(place.columns)
