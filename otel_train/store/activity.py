"""What a silent rank is doing. The diagnosis and the alert rules both start from this."""

from __future__ import annotations

from otel_train.model.causes import CONSEQUENCES
from otel_train.model.places import Frame, own_frame
from otel_train.model.thresholds import BUSY_WITHIN
from otel_train.store.evidence import FailedSaves, Silence

RAISING, EXITING, BUSY, WAITING = "raising", "exiting", "busy", "waiting"
LOADING, FINISHED, RESTING = "loading", "finished", "resting"
# A rank whose heartbeat has stopped takes no samples, so only a reader can tell this.
FROZEN = "frozen"

# A rank that works together with others is often seen in a collective that is merely passing.
_PASSING_SECONDS = 5.0


def activity_of(silence: Silence) -> str:
    if silence.handling:
        # A rank that cleans up after a timeout was waiting until then.
        return WAITING if silence.handling.reason in CONSEQUENCES else RAISING
    if silence.is_exiting:
        return EXITING
    collective = silence.collective
    if is_busy(silence) and (not collective or silence.sampled - collective.since < _PASSING_SECONDS):
        return BUSY
    if collective:
        return WAITING
    if silence.is_loading:
        return LOADING
    return FINISHED if silence.has_left_loop else RESTING


def is_busy(silence: Silence) -> bool:
    """Whether the rank has worked lately. What it did just after its last progress was only its way to a standstill."""
    if silence.last_activity is None:
        return False
    return silence.sampled - silence.last_activity < min(BUSY_WITHIN, silence.last_activity - silence.began)


def telling_stack(silence: Silence, activity: str) -> tuple[Frame, ...]:
    """Return the stack that shows the cause, which is not always where the training thread is now."""
    if activity == RAISING and silence.handling:
        return silence.handling.stack or silence.stack
    if activity == EXITING:
        return next((thread.frames for thread in silence.threads if own_frame(thread.frames)), ())
    if activity == WAITING and silence.collective and own_frame(silence.collective.stack):
        return silence.collective.stack
    return silence.stack


def has_save_ended_rank(saves: FailedSaves, error_type: str | None, last_progress: float | None) -> bool:
    """Whether the error of that type, which ended the rank, came from its last save."""
    return saves.last.type == error_type and saves.last.time >= (last_progress or 0.0) - 1
