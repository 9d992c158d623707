"""Jobs whose logs would not show that they have finished."""

from __future__ import annotations

from otel_train import catalog
from otel_train.logs.formats import FORMATS
from otel_train.logs.ranks.job import Job
from otel_train.logs.ranks.rank import LoggedRank

# Keras, which heads its epochs, prints a closing line only when it stops early.
_CLOSING_FORMATS = {one.name for one in FORMATS if one.finished and not one.headed_epochs}


def is_open_ended(job: Job) -> bool:
    """Whether the job's logs have neither a total nor a format with a closing line."""
    return not job.has_closing_line and not any(map(_shows_end, job.ranks.values()))


def sources_of_steps(job: Job) -> set[str]:
    """Return the sources from which the running ranks' steps come."""
    return {_source(rank) for rank in job.ranks.values() if rank.life.state == catalog.RUNNING} - {""}


def end_with_writers(job: Job, exited: set[str], now: float) -> None:
    """Complete the ranks whose writers have exited. The exit's status is unknown, so no failure is assumed."""
    if not any(rank.life.has_failed or rank.life.suspicion for rank in job.ranks.values()):
        for rank in job.ranks.values():
            if _source(rank) in exited:
                rank.life.end(catalog.COMPLETE, now, _source(rank))


def _shows_end(rank: LoggedRank) -> bool:
    has_total = rank.course.total_steps or rank.course.total_epochs
    return bool(has_total) or any(owner[1] in _CLOSING_FORMATS for owner in rank.owners.values())


def _source(rank: LoggedRank) -> str:
    return str(rank.owners.get(catalog.TRAIN, [""])[0])
