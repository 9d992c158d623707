"""Ranks whose node has stopped writing to the run's record, just as the other ranks stopped."""

from __future__ import annotations

from otel_train import catalog
from otel_train.diagnosis.finding import Finding
from otel_train.diagnosis.holdup import find_holdup
from otel_train.diagnosis.job import Job, latest_step, numbers
from otel_train.diagnosis.wording import at_step, duration, listed, ranks_that
from otel_train.model import kinds

# A node writes every few seconds, and the others may end the step that they are in.
_LAST_PROGRESS_SECONDS = 15.0


def check(job: Job) -> Finding | None:
    if not job.out_of_contact:
        return None
    # Where only an exporter or the folder is out of order, the other ranks go on.
    stopped_at = max(rank.progress.last_time or 0.0 for rank in job.ranks)
    lost = [rank for rank in job.out_of_contact if stopped_at <= rank.read_at + _LAST_PROGRESS_SECONDS]
    holdup = find_holdup(job, min(job.now, max(rank.heartbeat for rank in job.ranks)))
    if not lost or not holdup.waiters or holdup.ranks:
        return None
    since, step = min(rank.read_at for rank in lost), latest_step(lost)
    hosts = sorted({rank.host for rank in lost if rank.host})
    who = ranks_that(numbers(lost), "is out of contact", "are out of contact")
    waiters = [one.number for one in holdup.waiters]
    verbs = ("waits", "wait") if any(one.view.state == catalog.RUNNING for one in holdup.waiters) else ("waited",) * 2
    return job.finding(
        kinds.LOST,
        kinds.CRITICAL,
        numbers(lost),
        f"stopped{at_step(step, 'after')}: {who}{f', on {listed(hosts[:4])}' if hosts else ''}",
        since=since,
        evidence=(
            f"Nothing has come from there for {duration(job.now - since)}.",
            f"Since then {ranks_that(waiters, *verbs)} for another rank.",
        ),
        advice="Check whether that node is up, and whether it can reach the records folder.",
        step=step,
    )
