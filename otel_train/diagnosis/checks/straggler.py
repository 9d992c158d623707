"""The rank that the others wait for in every step. Step times cannot show it, as all ranks end a step together."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from otel_train.diagnosis.finding import JOB_ENDED, Finding
from otel_train.diagnosis.job import Job, latest_step
from otel_train.diagnosis.past import Figures, Moment, figures_of
from otel_train.diagnosis.wording import at_step, duration, ranks_named, sentence
from otel_train.model import kinds, thresholds
from otel_train.store.view import RankView

_THROTTLES = {"thermal": "heat", "power_brake": "the power brake"}
_CAUSES = {
    "data": ("waits longer for its data", "Check that rank's storage, its shard and its DataLoader's workers."),
    "compute": ("computes more slowly", "Check that rank's GPU and CPU, and whether its batches are larger."),
    "unknown": ("is slower in data or compute", "Wrap the loader in run.batches() to tell data from compute."),
}


class _Pace(NamedTuple):
    """Seconds for each step."""

    own: float
    data: float | None
    sync: float


class _Lag(NamedTuple):
    share: float  # of the step
    pace: _Pace
    peers: _Pace


def check(job: Job) -> Finding | None:
    if len(job.ranks) < 2:
        return None
    now = Moment(job.now, {rank.key.rank: figures_of(rank) for rank in job.ranks})
    if not job.running:
        return _of_whole_run(job, now)
    for window in thresholds.STRAGGLER_FINDING_WINDOWS:
        middle = job.past.at(job.now - window)
        start = middle and job.past.at(middle.time - window)
        if not middle or not start:
            break
        lags = _lags(job, middle.ranks, now.ranks)
        # Two windows in a row are needed, so that one hiccup is not enough. Longer ones are for slow steps.
        if lags is not None and (earlier := _lags(job, start.ranks, middle.ranks) if lags else {}) is not None:
            lasting = {number: lag for number, lag in lags.items() if number in earlier}
            return _finding(job, kinds.WARNING, lasting, start) if lasting else None
    return None


def _of_whole_run(job: Job, end: Moment) -> Finding | None:
    """Judge an ended job by its totals, as it may have been too short for two windows. This gives only a notice."""
    began, ended = min(rank.started or job.now for rank in job.ranks), max(rank.heartbeat for rank in job.ranks)
    if min(one.steps for one in end.ranks.values()) < 4 * thresholds.STRAGGLER_STEPS:
        return None
    if min(sum(one.section_seconds.values()) for one in end.ranks.values()) < thresholds.STRAGGLER_SHORTEST_RUN:
        return None
    start = Moment(began, {number: one._replace(steps=0.0, section_seconds={}) for number, one in end.ranks.items()})
    lags = _lags(job, start.ranks, end.ranks)
    return _finding(job, kinds.NOTICE, lags, start)._replace(ended=ended, outcome=JOB_ENDED) if lags else None


def _lags(job: Job, before: Mapping[int, Figures], after: Mapping[int, Figures]) -> dict[int, _Lag] | None:
    """Return the ranks that are slower than their peers, or None if too few steps came to tell."""
    groups: dict[str, dict[int, _Pace]] = defaultdict(dict)
    for rank in job.ranks:
        number = rank.key.rank
        pace = _pace(before[number], after[number]) if number in before and number in after else None
        if pace and rank.section_group is not None:
            groups[rank.section_group][number] = pace
    if not groups:
        return None
    lags = {}
    # Ranks are compared only with those that have the same part of the model.
    for paces in (paces for paces in groups.values() if len(paces) > 1):
        usual = statistics.quantiles((pace.own for pace in paces.values()), method="inclusive")[0]
        peers = max((pace for pace in paces.values() if pace.own <= usual), key=lambda pace: pace.own)
        for number, pace in paces.items():
            if (share := (pace.own - usual) / (pace.own + pace.sync)) > thresholds.STRAGGLER_SHARE:
                lags[number] = _Lag(share, pace, peers)
    return lags


def _pace(before: Figures, after: Figures) -> _Pace | None:
    steps = after.steps - before.steps
    if steps < thresholds.STRAGGLER_STEPS:
        return None
    each = {
        name: (total - before.section_seconds.get(name, 0.0)) / steps for name, total in after.section_seconds.items()
    }
    own = each.get("data", 0.0) + each.get("compute", 0.0)
    return _Pace(own, each.get("data"), each.get("sync", 0.0)) if own > 0 else None


def _finding(job: Job, severity: str, lags: Mapping[int, _Lag], start: Moment) -> Finding:
    number = max(lags, key=lambda one: lags[one].share)
    _, pace, peers = lags[number]
    extra = pace.own - peers.own
    section = "unknown" if pace.data is None else "data" if 2 * (pace.data - (peers.data or 0.0)) > extra else "compute"
    cause, advice = _CAUSES[section]
    evidence = [f"It takes {_parts(pace)} in each step, and its peers {_parts(peers)}."]
    evidence.append(f"They wait {duration(peers.sync)} of each step's {duration(peers.own + peers.sync)}.")
    if others := lags.keys() - {number}:
        evidence.append(sentence(f"{ranks_named(others)} {'is' if len(others) == 1 else 'are'} slow too"))
    rank = next(rank for rank in job.ranks if rank.key.rank == number)
    step = latest_step(job.ranks)
    return job.finding(
        kinds.STRAGGLER,
        severity,
        lags,
        f"is held up by rank {number}{at_step(step)}: it {cause} than its peers, by {duration(extra)} a step",
        since=start.time,
        evidence=(*evidence, *_throttling(rank, start, job.now if job.running else rank.heartbeat)),
        advice=advice,
        step=step,
    )


def _parts(pace: _Pace) -> str:
    if pace.data is None:
        return duration(pace.own)
    return f"{duration(pace.data)} for data and {duration(pace.own - pace.data)} for compute"


def _throttling(rank: RankView, start: Moment, now: float) -> Iterator[str]:
    """Say which of the rank's GPUs are throttled. The power cap is left out, as it is normal under load."""
    is_whole_run = not start.ranks[rank.key.rank].steps
    before = {} if is_whole_run else {gpu.number: gpu.throttled_seconds for gpu in start.ranks[rank.key.rank].gpus}
    for gpu in rank.gpus:
        for reason, cause in _THROTTLES.items():
            seconds = gpu.throttled_seconds.get(reason, 0.0) - before.get(gpu.number, {}).get(reason, 0.0)
            if (share := seconds / max(now - start.time, 1.0)) > thresholds.THROTTLED_SHARE:
                yield f"Its GPU {gpu.number} is throttled by {cause} for {min(share, 1.0):.0%} of the time."
