"""Losses and gradient norms that were NaN or infinite."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from otel_train import catalog
from otel_train.model import roles as role
from otel_train.model.nonfinite import FINITE_LOSSES_THAT_END_A_BOUT, extend_streak, onset_step


@dataclass
class NonFinite:
    losses: dict[str, int] = field(default_factory=dict)  # by phase
    first_step: float | None = None
    onset_step: float | None = None
    last_step: float | None = None
    time: float | None = None
    undated: bool = False  # the latest loss is not finite, and its line has no time
    finite_since: int = FINITE_LOSSES_THAT_END_A_BOUT
    gradients: int = 0
    gradient_streak: float = 0.0  # in steps
    announces: bool = False  # the trainer prints a norm that is not finite on a line of its own
    announced: int = 0  # since the last step's line
    is_loss_announced: bool = False  # words or a part have told of a NaN loss that may yet be printed

    def add_loss(self, phase: str, step: float | None, time: float | None, count: int = 1) -> None:
        self.losses[phase] = self.losses.get(phase, 0) + count - self.is_loss_announced
        self.is_loss_announced = False
        if step is not None:
            self.first_step = step if self.first_step is None else self.first_step
            self.last_step = step
        if self.finite_since >= FINITE_LOSSES_THAT_END_A_BOUT:
            self.onset_step = None if step is None else onset_step(phase, step)
        self.finite_since = 0
        self.undated = time is None
        self.time = self.time if time is None else time

    def announce_loss(self, phase: str, step: float | None, time: float | None) -> None:
        """Count a loss that a line tells of in words, unless it is the one that was just printed."""
        if self.finite_since or self.is_loss_announced:
            self.is_loss_announced = False
            self.add_loss(phase, step, time)
            self.is_loss_announced = True

    def add_finite_loss(self, phase: str) -> None:
        self.is_loss_announced = False
        if phase == catalog.TRAIN:
            self.finite_since += 1
            self.undated = False

    def add_lone_norm(self, norm: float) -> None:
        if not math.isfinite(norm):
            self.gradients += 1
            self.announces = True
            self.announced += 1

    def add_step(self, numbers: dict[str, float], steps: float) -> None:
        """Update the gradient streak from a step's line, which came `steps` after the last one."""
        norm = numbers.get(role.GRADIENT_NORM)
        if norm is not None:
            broken = not math.isfinite(norm)
            self.gradients += broken
        elif self.announced:
            # FunASR says so for each update that it skips, which under accumulation is not each step.
            broken = 8 * self.announced >= steps
        else:
            broken = numbers.get(role.NAN_STEPS, 0) > 0 and role.LOSS not in numbers
        self.gradient_streak = extend_streak(self.gradient_streak, steps) if broken else 0.0
        self.announced = 0
