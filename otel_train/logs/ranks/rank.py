"""One rank, as its logs show it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from otel_train import catalog
from otel_train.logs.ranks.course import Course
from otel_train.logs.ranks.figures import Figures
from otel_train.logs.ranks.life import Life
from otel_train.logs.ranks.nonfinite import NonFinite
from otel_train.logs.ranks.stages import Stages
from otel_train.logs.record import Record
from otel_train.model import roles as role

# A second file of the same rank takes over once the first has been silent for this long, and is behind.
_HANDOVER_SECONDS = 60.0
_OF_THE_STAGE = (role.DONE, role.TOTAL, role.ITEM_RATE, role.ETA)


@dataclass
class LoggedRank:
    life: Life = field(default_factory=Life)
    course: Course = field(default_factory=Course)
    stages: Stages = field(default_factory=Stages)
    figures: Figures = field(default_factory=Figures)
    nonfinite: NonFinite = field(default_factory=NonFinite)
    steps: dict[str, int] = field(default_factory=dict)  # lines with a loss, by phase
    # By phase: the file whose losses count, its format, and when it was last read from.
    owners: dict[str, list[Any]] = field(default_factory=dict)
    last_phase: str = catalog.TRAIN
    last_drawn: str = ""

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> LoggedRank:
        parts: dict[str, Callable[..., Any]] = {
            "life": Life.restore,
            "course": Course,
            "stages": Stages.restore,
            "figures": Figures,
            "nonfinite": NonFinite,
        }
        return cls(**{name: parts[name](**part) if name in parts else part for name, part in saved.items()})

    def add(self, record: Record, source: str, now: float) -> None:
        phase = self.figures.phase_of(record)
        if not self._counts(record, source, now):
            return
        if record.aside:
            self._add_aside(record, source)
            return
        if record.announces_nan:
            self.nonfinite.announce_loss(phase, record.numbers.get(role.STEP, self.course.shown_step), record.time)
            return
        training = phase == catalog.TRAIN
        if training and not record.beside_steps and not self.life.is_untroubled:
            if self.course.is_summary(record.numbers):
                return
            self._reconsider_end(record, source)
        if training and record.time != self.stages.last_progress and self.course.compare(record.numbers) == -1:
            self.stages.interrupted = True
        self.stages.note_progress(record.time)
        self.life.started = self.life.started or record.time
        if role.LOSS in record.numbers:
            self.figures.demote_summary(record)
        if not record.beside_steps:
            self._follow_stage(record)
        if training and not record.beside_steps:
            self._move(record, source)
        elif training and role.GRADIENT_NORM in record.numbers:
            self.nonfinite.add_step(record.numbers, self.course.stride)
        has_nan_steps = 1 <= record.numbers.get(role.NAN_STEPS, 0) < math.inf
        if has_nan_steps:
            self._add_nan_steps(record)
        if role.LOSS in record.numbers:
            self._add_loss(record)
        elif record.unreadable_loss or has_nan_steps:
            # The last loss is not that of this step.
            self.figures.numbers[phase].pop(role.LOSS, None)
        elif record.loss_parts is not None and phase not in self.steps:
            self._add_loss_parts(record, record.loss_parts)
        self.figures.store(record)

    def count_failure(self) -> None:
        """Count the suspected failure. An abort that blames the loss also counts as a NaN that was never printed."""
        suspicion = self.life.confirm_suspicion()
        if suspicion["reason"] == "nonfinite" and "loss" in suspicion["message"].lower():
            step = self.course.shown_step if suspicion["step"] is None else suspicion["step"]
            self.nonfinite.add_loss(catalog.TRAIN, step, suspicion["time"])

    def restart(self, time: float | None) -> None:
        self.life.restart(time)
        self.course, self.nonfinite.gradient_streak = Course(), 0.0
        self.stages, self.figures = self.stages.for_next_attempt(), self.figures.for_next_attempt()

    def date_latest(self, time: float) -> None:
        """Give the file's time to what its last line told, if that had no time of its own."""
        self.stages.last_progress = self.stages.last_progress or time
        self.life.date_latest(time)
        if self.nonfinite.undated:
            self.nonfinite.time, self.nonfinite.undated = time, False

    def _counts(self, record: Record, source: str, now: float) -> bool:
        """Whether a record counts. Of two files with the same steps only one does, but the other may add values."""
        owner = self.owners.get(record.phase)
        if owner and owner[0] == source:
            owner[2] = now
            return True
        if role.LOSS in record.numbers and (not owner or self._takes_over(record, owner, now)):
            self.owners[record.phase] = [source, record.format, now]
            return True
        if not owner or not (role.LOSS in record.numbers or record.beside_steps or owner[1] == record.format):
            return True
        if owner[1] != record.format:
            self.figures.store_values(record)
        return False

    def _takes_over(self, record: Record, owner: list[Any], now: float) -> bool:
        is_new = self.course.compare(record.numbers) in (1, None) or self.life.state != catalog.RUNNING
        return now - owner[2] > _HANDOVER_SECONDS and is_new

    def _add_aside(self, record: Record, source: str) -> None:
        if role.GRADIENT_NORM in record.numbers:
            self.nonfinite.add_lone_norm(record.numbers[role.GRADIENT_NORM])
        if record.stage and self.life.state == catalog.RUNNING:
            self.stages.note_progress(record.time)
            self._enter(record.stage)
        if record.ends_epoch and self.course.in_last_epoch:
            self.life.end(catalog.COMPLETE, record.time, source)
        self.figures.store(record)

    def _reconsider_end(self, record: Record, source: str) -> None:
        """Decide whether a step after an apparent end means a false alarm or a restart."""
        life, order = self.life, self.course.compare(record.numbers)
        if order == 0 or not life.is_after_end(record.time, source):
            return
        if life.suspicion and order != -1:
            life.doubt_suspicion(weakly=record.redrawn)
            return
        if life.suspicion:
            self.count_failure()
        if order == 1 and life.state == catalog.COMPLETE:
            life.resume()
        elif order != 1 or not record.redrawn:  # a bar is drawn once more as its process exits
            self.restart(record.time)
            self.figures.phase_of(record)

    def _follow_stage(self, record: Record) -> None:
        if record.stage or record.phase == catalog.TRAIN:
            self._enter(record.stage or catalog.TRAINING)
        # One line alone is the result of an evaluation that is over.
        elif record.phase == self.last_phase or record.redrawn:
            self._enter(catalog.EVALUATING)
        self.last_phase = record.phase
        if role.DONE in record.numbers or record.stage:
            self.stages.progress = {name: record.numbers[name] for name in _OF_THE_STAGE if name in record.numbers}

    def _enter(self, stage: str) -> None:
        if stage != self.stages.current:
            self.stages.enter(stage)
            self.course.pause()

    def _move(self, record: Record, source: str) -> None:
        course, numbers = self.course, record.numbers
        course.move(numbers, record.time)
        # In event files the norm comes apart from the loss, which then must not end a streak.
        if (
            role.GRADIENT_NORM in numbers
            or role.NAN_STEPS in numbers
            or (role.LOSS in numbers and self.nonfinite.announces)
        ):
            if self.nonfinite.announces and not self.nonfinite.announced:
                # Such a trainer prints no finite norm, so its silence ends the last NaN.
                self.figures.numbers[catalog.TRAIN].pop(role.GRADIENT_NORM, None)
            self.nonfinite.add_step(numbers, course.steps_since_report())
        if course.is_at_end(record.redrawn):
            self.life.end(catalog.COMPLETE, record.time, source)

    def _was_drawn(self, record: Record, loss: float) -> bool:
        drawn = f"{record.phase} {self.course.epoch} {record.numbers.get(role.BATCH)} {self.course.shown_step} {loss}"
        before, self.last_drawn = self.last_drawn, drawn
        return drawn == before

    def _add_nan_steps(self, record: Record) -> None:
        """Count the NaN losses that a line reports as a number, less its own printed loss, which counts by itself."""
        count = int(record.numbers[role.NAN_STEPS]) - (not math.isfinite(record.numbers.get(role.LOSS, 0.0)))
        self.nonfinite.add_loss(record.phase, self.course.shown_step, record.time, count)

    def _add_loss_parts(self, record: Record, total: float) -> None:
        """Count a NaN in a log that prints only the parts of its loss. Their sum need not be the loss."""
        if record.redrawn and self._was_drawn(record, total):
            return
        if math.isfinite(total):
            self.nonfinite.add_finite_loss(record.phase)
        else:
            self.nonfinite.is_loss_announced = False
            self.nonfinite.add_loss(record.phase, self.course.shown_step, record.time)
            self.nonfinite.is_loss_announced = record.may_precede_loss

    def _add_loss(self, record: Record) -> None:
        loss, phase = record.numbers[role.LOSS], record.phase
        if record.redrawn and self._was_drawn(record, loss):
            return
        self.steps[phase] = self.steps.get(phase, 0) + 1
        if math.isfinite(loss):
            self.nonfinite.add_finite_loss(phase)
            if record.time is not None:
                self.figures.add_recent(phase, loss, record.time)
        else:
            self.nonfinite.add_loss(phase, self.course.shown_step, record.time)
