"""Ranks that failed or were killed, and which of them brought down the others."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from otel_train import catalog
from otel_train.diagnosis import failure_text as text
from otel_train.diagnosis.finding import RESTARTED, Finding
from otel_train.diagnosis.holdup import find_holdup
from otel_train.diagnosis.holdup_text import describe
from otel_train.diagnosis.job import Job, has_failed, latest_step, numbers
from otel_train.diagnosis.wording import at_place, at_step, ranks_that, sentence, stack_lines, where_of
from otel_train.model import kinds, thresholds
from otel_train.model.causes import CONSEQUENCES, NETWORK_ERROR_TYPES, ROOT_CAUSES
from otel_train.store.view import Failure, RankView

_HEARTBEAT_SECONDS = 1.0
_MAX_TOLD = 4
_SIGTERM_ADVICE = "Find out who sent the signal: a preemption, an eviction, or a daemon such as earlyoom."

Failed = tuple[RankView, Failure]


def check(job: Job) -> Finding | None:
    failed = _latest_incident(job)
    if not failed:
        return _of_command(job) or _of_sigterm_alone(job)
    own = [pair for pair in failed if not _only_followed(pair[1])]
    # A timeout or a lost connection may also be all that this node sees of a failure elsewhere.
    finding = _of_own_failures(job, own, failed) if own else _of_followers(job, failed)
    restart = _restart_after(job, failed)
    return finding._replace(ended=restart, outcome=RESTARTED) if restart else finding


def _latest_incident(job: Job) -> list[Failed]:
    """Return the failures of the last attempt that had any."""
    failed = [(rank, rank.last_failure or Failure("exception")) for rank in job.ranks if has_failed(rank)]
    past = [(rank, rank.last_failure) for rank in job.ranks if rank.last_failure and not has_failed(rank)]
    if not failed and not past:
        return []
    last_rank, _ = last = max([*failed, *past], key=_time)
    if not has_failed(last_rank):
        return [pair for pair in (*failed, *past) if _time(pair) >= _time(last) - thresholds.FAILURE_SPREAD]
    began = last_rank.started or 0.0
    return [
        *(pair for pair in failed if pair[0].restarts >= last_rank.restarts or _time(pair) >= began),
        # The first of them may have been started again already.
        *(pair for pair in past if _time(pair) >= max(began, _time(last) - thresholds.FAILURE_SPREAD)),
    ]


def _restart_after(job: Job, failed: Sequence[Failed]) -> float | None:
    last, attempt = max(map(_time, failed)), min(rank.restarts - (not has_failed(rank)) for rank, _ in failed)
    starts = (rank.started for rank in job.ranks if rank.restarts > attempt and (rank.started or 0.0) >= last)
    return min(filter(None, starts), default=None)


def _time(failed: Failed) -> float:
    rank, failure = failed
    return failure.time or rank.heartbeat


def _only_followed(failure: Failure) -> bool:
    if failure.reason == "exception" and failure.type in NETWORK_ERROR_TYPES:
        return True
    return failure.reason in CONSEQUENCES


def _of_own_failures(job: Job, own: Sequence[Failed], failed: Sequence[Failed]) -> Finding:
    candidates = [pair for pair in own if pair[1].reason in ROOT_CAUSES] or own
    # A killed rank lived for up to one beat after the time that it is dated at.
    first_by = min(_time(pair) + _HEARTBEAT_SECONDS * (pair[1].reason == catalog.KILLED) for pair in candidates)
    first = sorted((pair for pair in candidates if _time(pair) <= first_by + thresholds.FAILURE_TIE), key=_time)
    rank, failure = first[0]
    alike = [pair[0] for pair in first if _signature(*pair) == _signature(rank, failure)]
    is_tie = len(alike) < len(first)
    step = latest_step(one for one, _ in first if has_failed(one))
    where = None if is_tie else where_of(rank.evidence.failure_stack)
    if is_tie:
        cause = "ranks failed in different ways at the same moment, and we cannot tell which was first"
        evidence = list(_each_way(first))
    else:
        cause = f"{ranks_that(numbers(alike), *text.deed(rank, failure))}{at_place(where)}"
        evidence = list(text.circumstances(rank, failure))
    is_everyone = len(alike) >= job.size > 1
    if is_everyone:
        evidence.append("Every rank failed alike, so none stands out.")
    first_numbers = set(numbers(one for one, _ in first))
    return job.finding(
        kinds.FAILURE,
        kinds.CRITICAL,
        () if is_tie or is_everyone else numbers(alike),
        f"failed{at_step(step, 'after')}: {cause}",
        since=_time(first[0]),
        where=where,
        evidence=(*evidence, *_later([pair for pair in failed if pair[0].key.rank not in first_numbers])),
        advice=text.advice(rank, failure),
        step=step,
        stacks=stack_lines((f"rank {one.key.rank}", one.evidence.failure_stack) for one, _ in first[:_MAX_TOLD]),
        follows={"nonfinite": kinds.NONFINITE_LOSS, "hardware": kinds.GPU_FAULT}.get(failure.reason),
    )


def _signature(rank: RankView, failure: Failure) -> tuple[str, str, str | None]:
    """Return what is equal for ranks that failed alike. Messages name devices and sizes, so they are left out."""
    return failure.reason, failure.type, None if failure.reason == "oom" else where_of(rank.evidence.failure_stack)


def _each_way(failed: Sequence[Failed]) -> Iterator[str]:
    ways: dict[object, list[Failed]] = {}
    for pair in failed:
        ways.setdefault(_signature(*pair), []).append(pair)
    for alike in list(ways.values())[:_MAX_TOLD]:
        who = ranks_that([rank.key.rank for rank, _ in alike], *text.deed(*alike[0]))
        yield sentence(who + at_place(where_of(alike[0][0].evidence.failure_stack)))


def _later(failed: Sequence[Failed]) -> Iterator[str]:
    if followers := [rank.key.rank for rank, failure in failed if _only_followed(failure)]:
        yield sentence(ranks_that(followers, "only followed", "only followed"))
    own = [pair for pair in failed if not _only_followed(pair[1])]
    yield from (f"Later, {way[0].lower()}{way[1:]}" for way in _each_way(own))


def _of_followers(job: Job, failed: Sequence[Failed]) -> Finding:
    first = min(failed, key=_time)
    time, step = _time(first), latest_step(job.ranks)
    timed_out = any(failure.reason == "collective_timeout" for _, failure in failed)
    evidence = tuple(_each_way(failed))
    holdup = find_holdup(job, time)
    was_hung = any(one.silent_for >= thresholds.STALL_NOTICE for one in holdup.waiters)
    if not timed_out and not was_hung and (terminated := _terminated_first(job, before=time)):
        return _of_sigterm(job, terminated, tuple(_later(failed)))
    if not timed_out and not was_hung and _was_preempted(job, before=time):
        return job.finding(
            kinds.FAILURE,
            kinds.WARNING,
            (),
            f"was terminated by SIGTERM{at_step(step, 'after')}, and then some ranks lost their connections",
            since=time,
            evidence=evidence,
            advice=_SIGTERM_ADVICE,
            step=step,
        )
    told = describe(holdup)
    if holdup.ranks or (timed_out and any(one.collective for one in holdup.waiters)):
        cause = f"{'a collective timed out' if timed_out else 'a connection broke'} because {told.cause}"
        cause = cause if holdup.ranks else f"a collective timed out; {told.cause}"
        evidence, advice = told.evidence, told.advice
    else:
        what = "timed out waiting for" if timed_out else "lost the connection to"
        who = ranks_that([rank.key.rank for rank, _ in failed], f"{what} another rank", f"{what} another rank")
        cause, advice = f"{who}, and we cannot tell which is at fault", text.advice(*first)
    return job.finding(
        kinds.FAILURE,
        kinds.CRITICAL,
        holdup.ranks,
        f"failed{at_step(step, 'after')}: {cause}",
        since=time,
        where=told.where if holdup.ranks else None,
        evidence=evidence,
        advice=advice,
        step=step,
        stacks=told.stacks or stack_lines([(f"rank {first[0].key.rank}", first[0].evidence.failure_stack)]),
        follows=kinds.LOST if job.out_of_contact else kinds.STALL if was_hung and not timed_out else None,
    )


def _signalled(job: Job) -> list[tuple[float, RankView]]:
    began = max((rank.started or 0.0 for rank in job.ranks if rank.state != catalog.RUNNING), default=0.0)
    return [(time, rank) for rank in job.ranks if (time := rank.evidence.sigterm_time) and time >= began]


def _was_preempted(job: Job, before: float) -> bool:
    return any(time <= before for time, _ in _signalled(job))


def _terminated_first(job: Job, before: float, tie: float = thresholds.SIGTERM_TIE) -> list[RankView]:
    """Return the ranks that a SIGTERM ended first, unless it reached every rank at once."""
    signalled = _signalled(job)
    earliest = min((time for time, _ in signalled), default=math.inf)
    first = [rank for time, rank in signalled if time <= earliest + tie]
    if earliest > before or len(first) == len(job.ranks):
        return []
    return [rank for rank in first if rank.state in (catalog.TERMINATED, catalog.COMPLETE)]


def _of_sigterm_alone(job: Job) -> Finding | None:
    """Report a job that ended because some ranks got SIGTERM before the others, although no rank has failed.

    Under NCCL no peer notices a death before the launcher has terminated it too.
    """
    if any(rank.state != catalog.TERMINATED for rank in job.ranks):
        return None
    # A cancelled job's ranks can get their signals some way apart, unless it is known that nobody cancelled it.
    has_job_failed = any(rank.evidence.has_job_failed for rank in job.ranks)
    first = _terminated_first(job, job.now, thresholds.SIGTERM_TIE if has_job_failed else thresholds.FAILURE_TIE)
    if not first or not all(rank.evidence.sigterm_time for rank in job.ranks):
        return None
    return _of_sigterm(job, first, ("The other ranks were terminated after that.",))


def _of_sigterm(job: Job, terminated: Sequence[RankView], evidence: tuple[str, ...]) -> Finding:
    first, step = terminated[0], latest_step(terminated)
    where, who = where_of(first.evidence.sigterm_stack), numbers(terminated)
    cause = ranks_that(who, "was terminated by SIGTERM", "were terminated by SIGTERM")
    return job.finding(
        kinds.FAILURE,
        kinds.WARNING,
        who,
        f"failed{at_step(step, 'after')}: {cause} before the others{at_place(where)}",
        since=first.evidence.sigterm_time,
        where=where,
        evidence=evidence,
        advice=_SIGTERM_ADVICE,
        step=step,
        stacks=stack_lines([(f"rank {first.key.rank}", first.evidence.sigterm_stack)]),
    )


def _of_command(job: Job) -> Finding | None:
    if not job.command or not has_failed(job.command) or not (failure := job.command.last_failure):
        return None
    time = failure.time or job.command.heartbeat
    restart = min((start for rank in job.ranks if (start := rank.started or 0.0) > time), default=None)
    return job.finding(
        kinds.FAILURE,
        kinds.CRITICAL,
        (),
        f"completed on every rank, but its command failed: {failure.message}",
        since=time,
        advice="Look at what the command does after training, in the last lines of its output.",
        ended=restart,
        outcome=RESTARTED if restart else None,
    )
