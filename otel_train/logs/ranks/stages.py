"""The stage that a log shows, and how long it may be silent there."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from otel_train import catalog
from otel_train.model.limits import OVERFLOW_STAGE, has_room_for_stage
from otel_train.model.stall_limit import STEPS_TO_LEARN, UNKNOWN_STAGE_STALL_LIMIT, StallLimit

# This is longer than for Run, since a log may say nothing while its job evaluates or saves.
SHORTEST_STALL_LIMIT = 300.0


@dataclass
class Stages:
    current: str = catalog.STARTING
    seconds: dict[str, float] = field(default_factory=dict)
    limits: dict[str, StallLimit] = field(default_factory=dict)  # of the stages in which a gap has been timed
    last_progress: float | None = None
    interrupted: bool = False  # the exporter or the job was down since then, so the gap is not a normal one
    last_checkpoint: float | None = None
    progress: dict[str, float] = field(default_factory=dict)  # through the current stage, by role

    @classmethod
    def restore(cls, **saved: Any) -> Stages:
        if "limits" in saved:
            limits = {stage: StallLimit.restore(limit) for stage, limit in saved["limits"].items()}
        else:
            limits = _limits_of_release_1(saved.pop("longest_gaps"), saved.pop("learned"), saved.pop("training_gaps"))
        return cls(**{**saved, "limits": limits, "interrupted": True})

    @property
    def stall_limit(self) -> float:
        limit = self.limits.get(self.current)
        return limit.seconds if limit else UNKNOWN_STAGE_STALL_LIMIT

    def is_stalled(self, now: float) -> bool:
        return self.last_progress is not None and now - self.last_progress > self.stall_limit

    def note_progress(self, time: float | None) -> None:
        if time is not None and self.last_progress is not None:
            if time <= self.last_progress:
                return
            gap, stage = time - self.last_progress, self.current
            self.seconds[stage] = self.seconds.get(stage, 0.0) + gap
            if not self.interrupted:
                self._learn(gap)
        self.last_progress, self.interrupted = time, False

    def enter(self, stage: str) -> None:
        if not has_room_for_stage(stage, self.seconds):
            stage = OVERFLOW_STAGE
        if stage != self.current:
            if limit := self.limits.get(self.current):
                limit.end_pass()
            if self.current == catalog.CHECKPOINTING:
                self.last_checkpoint = self.last_progress
            self.current, self.progress = stage, {}
            self.seconds.setdefault(stage, 0.0)

    def for_next_attempt(self) -> Stages:
        return Stages(seconds=self.seconds, last_checkpoint=self.last_checkpoint)

    def _learn(self, gap: float) -> None:
        if self.current not in self.limits:
            self.limits[self.current] = StallLimit(self.current, SHORTEST_STALL_LIMIT)
        limit = self.limits[self.current]
        limit.add_gap(gap)
        if self.current == catalog.TRAINING:
            limit.add_training_step()


def _limits_of_release_1(longest_gaps: dict[str, float], learned: list[str], steps: int) -> dict[str, StallLimit]:
    limits = {}
    for stage, gap in longest_gaps.items():
        own_steps, is_known = (steps, steps >= STEPS_TO_LEARN) if stage == catalog.TRAINING else (0, stage in learned)
        limits[stage] = StallLimit.from_longest_gap(stage, SHORTEST_STALL_LIMIT, gap, own_steps, is_known)
    return limits
