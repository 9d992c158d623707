"""`Standing`: what one rank was doing at one time, in a job that makes no progress."""

from __future__ import annotations

import math
from typing import NamedTuple

from otel_train import catalog
from otel_train.diagnosis.job import has_failed
from otel_train.model import thresholds
from otel_train.model.causes import CONSEQUENCES
from otel_train.model.places import Frame
from otel_train.store import activity
from otel_train.store.evidence import Collective, Silence
from otel_train.store.view import RankView

# These go with the activities of a silent rank. DEAD is by a failure of its own, and GONE by any other ending.
PROGRESSING, FROZEN, DEAD, GONE = "progressing", activity.FROZEN, "dead", "gone"

# A rank that made progress this lately is not silent.
QUIET_SECONDS = 10.0


class Standing(NamedTuple):
    view: RankView
    activity: str
    silent_for: float
    silence: Silence | None = None
    collective: Collective | None = None
    can_tell_waits: bool = False

    @property
    def number(self) -> int:
        return self.view.key.rank

    @property
    def stall_limit(self) -> float:
        return self.view.progress.stall_limit or math.inf

    @property
    def stack(self) -> tuple[Frame, ...]:
        """Where the rank is. The last sample of a frozen rank is from before it froze."""
        if self.activity == FROZEN or not self.silence:
            has_ended = self.view.state != catalog.RUNNING
            return self.view.stack or (self.view.evidence.sigterm_stack if has_ended else ())
        return self.silence.stack

    @property
    def has_finished_training(self) -> bool:
        has_all_steps = (self.view.progress.ratio or 0.0) >= 1
        return has_all_steps or bool(self.silence and (self.silence.has_left_loop or self.silence.is_exiting))


def counts_as_silent(rank: RankView, seconds_without_progress: float) -> bool:
    return seconds_without_progress >= min(QUIET_SECONDS, rank.progress.stall_limit or math.inf)


def standing_of(rank: RankView, time: float) -> Standing:
    """Return what the rank was doing at that time.

    A rank that a hang's timeout or cancellation has ended is judged by what it did until then.
    """
    silent_for = time - (rank.progress.last_time or time)
    silence = rank.evidence.silence
    if silence and silence.sampled < (rank.progress.last_time or 0.0) and rank.state == catalog.RUNNING:
        silence = None  # The rank has moved on, and its next heartbeat will say so.
    collective = _collective(rank, silence)
    can_tell = silence.can_tell_waits if silence else rank.collectives.wait is not None
    silent_for = time - silence.began if silence and rank.state != catalog.RUNNING else silent_for
    return Standing(rank, _activity(rank, time, silent_for, silence), silent_for, silence, collective, can_tell)


def _activity(rank: RankView, time: float, silent_for: float, silence: Silence | None) -> str:
    if has_failed(rank):
        return activity.WAITING if rank.last_failure and rank.last_failure.reason in CONSEQUENCES else DEAD
    last_alive = time if rank.state == catalog.RUNNING else rank.evidence.sigterm_time or rank.heartbeat
    is_frozen = min(last_alive, time) - rank.heartbeat > thresholds.STALE_HEARTBEAT
    if rank.state == catalog.COMPLETE or (last_alive < time and not silence and not is_frozen):
        return GONE
    if is_frozen:
        return FROZEN
    if not counts_as_silent(rank, silent_for):
        return PROGRESSING
    doing = activity.activity_of(silence) if silence else activity.RESTING
    if doing == activity.RESTING and not silence and rank.collectives.wait:
        return activity.WAITING
    return activity.FINISHED if doing == activity.RESTING and (rank.progress.ratio or 0.0) >= 1 else doing


def _collective(rank: RankView, silence: Silence | None) -> Collective | None:
    if silence:
        return silence.collective
    wait = rank.collectives.wait
    return Collective(rank.heartbeat - wait, timeout=rank.collectives.timeout) if wait else None
