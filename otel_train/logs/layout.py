"""Decides once, for all lines or rows of one shape, which number goes where."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from otel_train import catalog
from otel_train.logs.formats.format import Format
from otel_train.logs.record import Record
from otel_train.model import roles as role
from otel_train.model.text import as_name
from otel_train.model.vocabulary import ONLY_IF_ALONE, Meaning, is_loss_or_part, scale

_POSITION = (role.STEP, role.BATCH, role.EPOCH)
# These describe training, even where they follow a validation loss.
_OF_TRAINING = (*_POSITION, role.LEARNING_RATE, role.GRADIENT_NORM, role.TOTAL_STEPS, role.TOTAL_EPOCHS, role.RANK)


class Field(NamedTuple):
    meaning: Meaning
    place: int  # in the list of the line's numbers
    total: int | None = None  # the place of the 100 in "7/100"
    unit: str = ""
    factor: float = 1.0
    total_factor: float = 1.0


class _Slot(NamedTuple):
    name: str
    place: int
    factor: float


@dataclass
class _Part:
    """The numbers of one phase."""

    numbers: dict[str, _Slot] = field(default_factory=dict)
    values: list[_Slot] = field(default_factory=list)
    loss: Meaning = Meaning("")  # noqa: RUF009 (a tuple)
    loss_parts: list[int] = field(default_factory=list)  # their places, where there is no whole loss
    other_norms: list[int] = field(default_factory=list)  # those of further models, such as a critic


class Layout:
    def __init__(self, fields: Iterable[Field], phase: str | None, format: Format) -> None:
        """`phase` is that of fields which name none."""
        fields = list(fields)
        named = {one.meaning.phase for one in fields if one.meaning.role not in _OF_TRAINING}
        trains = any(one.meaning.role == role.LOSS and one.meaning.phase in (None, catalog.TRAIN) for one in fields)
        others = sorted(name for name in named if name and name != catalog.TRAIN)
        self.phase = phase or (others[0] if others and not trains and catalog.TRAIN not in named else catalog.TRAIN)
        self.format = format
        by_phase: dict[str, list[Field]] = {}
        for one in fields:
            own = None if one.meaning.role in _OF_TRAINING and trains and not phase else one.meaning.phase
            by_phase.setdefault(own or self.phase, []).append(one)
        self._parts = {name: self._arrange(by_phase[name]) for name in sorted(by_phase, key=catalog.TRAIN.__ne__)}
        self.roles = {name for part in self._parts.values() for name in part.numbers}
        self.has_values = any(part.values for part in self._parts.values())
        self.has_loss_parts = any(part.loss_parts for part in self._parts.values())

    def records(self, numbers: Sequence[float]) -> list[Record]:
        records: list[Record] = []
        for phase, part in self._parts.items():
            record = Record(
                phase,
                {name: numbers[place] * factor for name, place, factor in part.numbers.values()},
                {name: numbers[place] * factor for name, place, factor in part.values},
                format=self.format.name,
                loss_name=part.loss.name,
                loss_grade=part.loss.grade,
                follows=bool(records),
            )
            for counter in (role.STEP, role.BATCH):
                # A fraction is a time or a share of an epoch, and no count. 1.1K is a hair off a whole number.
                if 1e-6 < record.numbers.get(counter, 0.0) % 1 < 1 - 1e-6:
                    del record.numbers[counter]
            if part.loss_parts:
                record.loss_parts = sum(numbers[place] for place in part.loss_parts)
            for place in part.other_norms:
                if not math.isfinite(numbers[place]):
                    record.numbers[role.GRADIENT_NORM] = numbers[place]
            records.append(record)
        return records

    def _arrange(self, fields: list[Field]) -> _Part:
        part = _Part()
        parts_of_loss = sum(one.meaning.role == role.LOSS for one in fields) > 1 or not self.format.lone_losses
        has_epoch = any(one.meaning.role == role.EPOCH for one in fields)
        for one in sorted(fields, key=lambda one: one.meaning.grade):
            meaning, purpose = one.meaning, one.meaning.role
            # "Epoch 2, step 7/100" counts within the epoch.
            within_epoch = one.total is not None and has_epoch and not self.format.steps_span_epochs
            if purpose == role.STEP and (within_epoch or role.STEP in part.numbers):
                purpose = role.BATCH
            factor = scale(meaning, one.unit)
            if (
                purpose
                and factor
                and purpose not in part.numbers
                and not (parts_of_loss and meaning.grade == ONLY_IF_ALONE)
            ):
                part.numbers[purpose] = _Slot(purpose, one.place, factor * one.factor)
                if one.total is not None and purpose in role.TOTAL_OF:
                    part.numbers[role.TOTAL_OF[purpose]] = _Slot(role.TOTAL_OF[purpose], one.total, one.total_factor)
                if purpose == role.LOSS:
                    part.loss = meaning
                if purpose not in (role.STEP_TIME, role.NAN_STEPS, role.DONE):
                    continue
            if purpose not in (*_POSITION, role.RANK) and (name := as_name(meaning.name)):
                factor = scale(meaning._replace(role=None), one.unit) or 1.0
                part.values.append(_Slot(name, one.place, factor * one.factor))
        losses = [one.place for one in fields if is_loss_or_part(one.meaning)]
        if role.LOSS not in part.numbers and (len(losses) > 1 or self.format.lone_parts):
            part.loss_parts = losses
        part.other_norms = [one.place for one in fields if one.meaning.role == role.GRADIENT_NORM][1:]
        return part
