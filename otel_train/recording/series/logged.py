"""Stores the figures that a script's loggers add to a rank, by the rule in `model/sources.py`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from otel_train import catalog
from otel_train.model import roles, sources
from otel_train.model.sources import Figure
from otel_train.recording.series.steps import StepRecorder
from otel_train.store.layout import UNSET
from otel_train.store.writer import RankWriter

_MAX_REFUSED = 10_000


class LoggedFigures:
    def __init__(self, writer: RankWriter, steps: StepRecorder) -> None:
        self.refused: set[Figure] = set()  # These need not even be read.
        self._writer = writer
        self._steps = steps
        self._stored: dict[Figure, tuple[int, float]] = {}  # each one's slot, and what we last put there
        self._counted_at: dict[Figure, float] = {}  # the step of each one's last NaN

    def record(self, now: float, figures: Sequence[Figure], numbers: dict[int, float]) -> None:
        """`numbers` has those figures that could be read, by their positions."""
        steps = self._steps
        for position, number in numbers.items():
            figure = figures[position]
            # Only a step shows which of its figures the hooks give.
            is_early = not steps.num_steps and figure.phase == catalog.TRAIN and figure.role in roles.OF_A_STEP
            if steps.takes_additions and not is_early and (slot := self._slot_for(figure)) is not None:
                self._store(figure, slot, number, now)
                self._stored[figure] = slot, self._writer.slots[slot]

    def _slot_for(self, figure: Figure) -> int | None:
        if figure in self.refused:
            return None
        if figure in self._stored:
            slot, ours = self._stored[figure]
            # The hooks write without asking, so another number here is theirs.
            if (found := self._writer.slots[slot]) == ours or (math.isnan(found) and math.isnan(ours)):
                return slot
        elif sources.is_lacking(figure, self._given()):
            if figure.role == sources.VALUE:
                phase = self._steps.phase(figure.phase, catalog.EVAL)
                self._steps.record_values(phase, {figure.name: UNSET})
                return phase.values.get(figure.name)
            self._steps.phase(figure.phase, catalog.EVAL)
            return self._slots().get(figure)
        if len(self.refused) < _MAX_REFUSED:
            self.refused.add(figure)
        return None

    def _store(self, figure: Figure, slot: int, number: float, now: float) -> None:
        steps = self._steps
        is_nonfinite = not math.isfinite(number)
        # Scripts give one result to several loggers.
        if is_nonfinite and self._counted_at.get(figure) != steps.step:
            self._counted_at[figure] = steps.step
        elif is_nonfinite:
            self._writer.slots[slot] = number
            return
        if figure.role == roles.LOSS:
            steps.record_result(steps.phases[figure.phase], number, {}, now)
        elif figure.role != roles.EPOCH or 0.0 <= number < math.inf:
            self._writer.slots[slot] = number
        if figure.role == roles.GRADIENT_NORM:
            steps.count_gradient_norm(number)
        if figure.phase == catalog.TRAIN and figure.role in roles.OF_A_STEP:
            steps.complete_last_row(figure.role, number)

    def _given(self) -> list[Figure]:
        return [figure for figure, slot in self._slots().items() if self._writer.slots[slot] != UNSET]

    def _slots(self) -> dict[Figure, int]:
        steps = self._steps
        slots = {
            Figure(roles.EPOCH): steps.epoch_slot,
            Figure(roles.LEARNING_RATE): steps.learning_rate_slot,
            Figure(roles.GRADIENT_NORM): steps.gradient_norm_slot,
        }
        for phase in steps.phases.values():
            slots[Figure(roles.LOSS, phase.name)] = phase.loss
            slots.update((Figure(sources.VALUE, phase.name, name), slot) for name, slot in phase.values.items())
        return slots
