"""Gathers what the job prints about one attempt of one rank."""

from __future__ import annotations

import math
import re
from collections import deque
from typing import NamedTuple

from otel_train import catalog
from otel_train.launcher.printed_progress import PrintedProgress
from otel_train.logs.record import Record
from otel_train.model import roles, sources
from otel_train.model.nonfinite import FINITE_LOSSES_THAT_END_A_BOUT
from otel_train.model.sources import Figure
from otel_train.model.vocabulary import ONLY_IF_ALONE
from otel_train.store.printed import NonFinite, Printed

_KEPT_EVALUATIONS = 64
_TIME_APART = 0.002
# A printed configuration has "eval_interval = 250", which is no result.
_SETTING = re.compile(r"(?i)(^|[\W_])(interval|iters|every|freq|frequency|steps|size|split|only|seed|workers)$")


class Line(NamedTuple):
    """The record of one phase in a line, with what the line says of its place in training."""

    record: Record
    written: tuple[float, float]
    printed_step: float | None
    is_headed: bool  # its epoch is that of an earlier line


class PrintedFigures:
    def __init__(self) -> None:
        self._revision = self._evaluation_count = 0
        self._figures: dict[Figure, float] = {}
        self._evaluations: deque[tuple[float, float, float]] = deque(maxlen=_KEPT_EVALUATIONS)
        self._nonfinite: dict[str, NonFinite] = {}
        self._progress = PrintedProgress()
        self._recent_losses: deque[tuple[object, ...]] = deque(maxlen=64)
        self._has_whole_loss = False

    def add(self, line: Line, step: float, time: float) -> None:
        """Take in a line's figures. `step` is the rank's own step at the `time` when the line was read."""
        record, numbers = line.record, line.record.numbers
        training = record.phase == catalog.TRAIN
        if record.redrawn and not training:
            return  # An evaluation's bar shows no result yet.
        position = dict(numbers)
        if not training:
            # The count in such a line is of the evaluation's batches.
            position.pop(roles.TOTAL_BATCHES, None)
        may_end_epoch = roles.LOSS in numbers and not record.redrawn and not (training and line.is_headed)
        self._progress.add(position, record.phase, step, may_end_epoch=may_end_epoch)
        for role in (roles.EPOCH, roles.LEARNING_RATE, roles.GRADIENT_NORM):
            if role in numbers and (role != roles.EPOCH or 0 <= numbers[role] < math.inf):
                self._figures[Figure(role)] = numbers[role]
        values = {role: numbers[role] for role in (roles.TOKEN_RATE, roles.MFU) if numbers.get(role, -1) >= 0}
        if roles.LOSS in numbers:
            if record.loss_grade < ONLY_IF_ALONE or not (training or self._has_whole_loss):
                self._has_whole_loss |= not training and record.loss_grade < ONLY_IF_ALONE
                self._add_loss(line, step, time)
            else:
                values[record.loss_name] = numbers[roles.LOSS]
        for name, number in (values | record.values).items():
            figure = Figure(sources.VALUE, record.phase, name)
            is_setting = record.aside and (training or _SETTING.search(name))
            if not is_setting and (figure in self._figures or sources.is_lacking(figure, self._figures)):
                self._figures[figure] = number

    def result(self, step: float) -> Printed:
        self._revision += 1
        return Printed(
            self._revision,
            list(self._figures.items()),
            list(self._evaluations),
            self._evaluation_count,
            self._nonfinite,
            self._progress.result(step),
        )

    def _add_loss(self, line: Line, step: float, time: float) -> None:
        phase, numbers = line.record.phase, line.record.numbers
        loss = self._figures[Figure(roles.LOSS, phase)] = numbers[roles.LOSS]
        # Each rank may print the same line, and a logging handler may print it again.
        place = (
            line.printed_step,
            numbers.get(roles.EPOCH),
            numbers.get(roles.BATCH) if phase == catalog.TRAIN else None,
        )
        identity = (phase, repr(loss), *(place if place != (None, None, None) else (step,)))
        if identity in self._recent_losses:
            return
        self._recent_losses.append(identity)
        # A quick job has gone on by the time that its line is read.
        last_step = self._evaluations[-1][1] if self._evaluations else -1.0
        if line.printed_step is not None and last_step < line.printed_step <= step:
            step = line.printed_step
        if phase == catalog.EVAL:
            # Lines that are read together must keep their order in a curve.
            time = max(time, self._evaluations[-1][0] + _TIME_APART) if self._evaluations else time
            if roles.BATCH in numbers and last_step == step:
                self._evaluations.pop()
            else:
                self._evaluation_count += 1
            self._evaluations.append((time, step, loss))
        if not math.isfinite(loss):
            known = self._nonfinite.get(phase, NonFinite(0, step, step, step, time))
            onset = step if step - known.last_step > FINITE_LOSSES_THAT_END_A_BOUT else known.onset_step
            self._nonfinite[phase] = NonFinite(known.losses + 1, known.first_step, onset, step, time)
