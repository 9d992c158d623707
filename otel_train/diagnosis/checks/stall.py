"""A run that makes no progress: when that is shown, and when it warns."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from otel_train import catalog
from otel_train.diagnosis.finding import Finding
from otel_train.diagnosis.holdup import DEADLOCK, Holdup, find_holdup, only_evaluates
from otel_train.diagnosis.holdup_text import describe
from otel_train.diagnosis.job import Job, latest_step
from otel_train.diagnosis.standing import DEAD, FROZEN, GONE, PROGRESSING, QUIET_SECONDS, Standing
from otel_train.diagnosis.wording import at_step, duration
from otel_train.model import kinds, thresholds
from otel_train.model.stall_limit import UNKNOWN_STAGE_STALL_LIMIT
from otel_train.store.activity import BUSY, RAISING, WAITING, is_busy
from otel_train.store.view import RankView

_OPEN_END = "Its log shows no total and no closing line, so the job may have finished."


def check(job: Job) -> Finding | None:
    # Some scripts record steps on rank 0 alone, and their other ranks are silent for good.
    has_trained = any(rank.progress.steps_recorded and rank.stage != catalog.STARTING for rank in job.running)
    watched = [rank for rank in job.running if not (has_trained and rank.stage == catalog.STARTING)]
    if not any(_silence(job, rank) >= min(QUIET_SECONDS, _notice_after(rank)) for rank in watched):
        return None
    holdup, numbers = find_holdup(job, job.now), {rank.key.rank for rank in watched}
    silent = [one for one in holdup.standings if one.number in numbers and one.activity != PROGRESSING]
    past_warning = max(_seconds_past_warnings(holdup, silent, job.now), default=-math.inf)
    if past_warning <= 0 and not any(one.silent_for >= _notice_after(one.view) for one in silent):
        return None

    may_have_finished = any(rank.is_open_ended for rank in job.running)
    is_critical = past_warning > thresholds.STALL_CRITICAL_AFTER and not may_have_finished
    severity = kinds.CRITICAL if is_critical else kinds.WARNING if past_warning > 0 else kinds.NOTICE
    seconds, step, told = max(one.silent_for for one in silent), latest_step(job.ranks), describe(holdup)
    is_unsure = severity == kinds.NOTICE or may_have_finished
    verb = "has taken no step" if is_unsure else "has hung"
    when = at_step(step, "since" if is_unsure else "at") or (" at start-up" if not has_trained else "")
    return job.finding(
        kinds.STALL,
        severity,
        holdup.ranks,
        f"{verb} for {duration(seconds)}{when}: {told.cause}",
        since=job.now - seconds,
        where=told.where,
        evidence=(*told.evidence, *_time_left(holdup, job.now), *([_OPEN_END] if may_have_finished else [])),
        advice=told.advice,
        step=step,
        stacks=told.stacks,
        follows=kinds.FAILURE if any(one.activity == DEAD for one in holdup.culprits) else None,
    )


def _silence(job: Job, rank: RankView) -> float:
    return job.now - (rank.progress.last_time or job.now)


def _notice_after(rank: RankView) -> float:
    limit = rank.progress.stall_limit or math.inf
    if rank.from_log:
        return limit  # A log is silent between its lines, and shows nothing of why.
    if _has_unknown_length(rank):
        return thresholds.STALL_NOTICE
    return min(limit, max(thresholds.STALL_NOTICE, thresholds.STALL_NOTICE_SHARE * limit))


def _has_unknown_length(rank: RankView) -> bool:
    return rank.progress.stall_limit == UNKNOWN_STAGE_STALL_LIMIT and not rank.evidence.has_own_stall_limit


def _seconds_past_warnings(holdup: Holdup, silent: Sequence[Standing], now: float) -> Iterator[float]:
    """Yield, for each rule that can make a silence a warning, how long ago it did. A negative time is yet to come."""
    active = [one for one in holdup.standings if one.activity not in (WAITING, GONE, DEAD)]
    holders = [one for one in active if not only_evaluates(one, holdup.standings)]
    is_working = any(one.activity == PROGRESSING or (one.silence and is_busy(one.silence)) for one in holders)
    has_own_limit = any(one.view.evidence.has_own_stall_limit for one in silent)
    is_finished = bool(holders) and all(one.has_finished_training for one in (*holders, *holdup.waiters))

    # Ranks may wait for one that starts, evaluates or saves alone, for as long as its own limit allows.
    is_excused = any(one.view.stage != catalog.TRAINING and one.silent_for <= one.stall_limit for one in holders)
    is_busy_or_done = is_finished or any(one.activity == BUSY for one in holders)
    patience = thresholds.BUSY_WARNING if is_busy_or_done and not has_own_limit else 0.0
    for one in silent:
        if not is_excused or one.activity == FROZEN:
            yield one.silent_for - max(one.stall_limit, patience)

    waits = [one.collective for one in holdup.waiters if one.collective and one.view.state == catalog.RUNNING]
    share = thresholds.BUSY_TIMEOUT_SHARE if is_working else thresholds.STALL_TIMEOUT_SHARE
    yield from (now - wait.since - share * wait.timeout for wait in waits if wait.timeout and silent)
    if waits and silent and not is_working and not has_own_limit:
        waited = min((now - min(wait.since for wait in waits), *(one.silent_for for one in holders)))
        is_hopeless = holdup.reason == DEADLOCK or any(one.activity in (RAISING, DEAD) for one in holdup.culprits)
        if is_hopeless:
            yield now - max(wait.since for wait in waits) - thresholds.DEADLOCK_WARNING
        elif is_finished or all(_has_unknown_length(one.view) for one in holders):
            yield waited - thresholds.WAITED_FOR_WARNING


def _time_left(holdup: Holdup, now: float) -> Iterator[str]:
    ends = (wait.since + wait.timeout for one in holdup.waiters if (wait := one.collective) and wait.timeout)
    if (left := min(ends, default=now) - now) >= 1:
        yield f"The process group's timeout comes in {duration(left)}."
