"""GPU and host memory that is near its limit, or growing towards it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from otel_train.diagnosis.finding import Finding
from otel_train.diagnosis.job import Job, host_memory_used
from otel_train.diagnosis.past import Figures, figures_of
from otel_train.diagnosis.wording import at_step, duration, size
from otel_train.model import kinds, thresholds
from otel_train.store.view import Gpu, RankView

_Reading = Callable[[Figures], float | None]


class _Risk(NamedTuple):
    severity: str
    share: float
    rank: RankView
    text: str


def check_gpus(job: Job) -> Finding | None:
    risks = [risk for rank in job.running for gpu in rank.gpus for risk in _gpu_risks(job, rank, gpu)]
    if not risks:
        return None
    worst = _worst(risks)
    at_risk = list({risk.rank.key: risk.rank for risk in risks}.values())
    return job.finding(
        kinds.GPU_MEMORY,
        worst.severity,
        job.singled_out(at_risk, job.running),
        f"may run out of GPU memory{at_step(worst.rank.progress.step)}: on rank {worst.rank.key.rank}, {worst.text}",
        since=job.now,
        evidence=(f"{len(at_risk):,} ranks are at risk.",) if len(at_risk) > 1 else (),
        advice="If it grows, look for tensors that are kept between steps. Otherwise lower the batch size.",
        step=worst.rank.progress.step,
    )


def check_host(job: Job) -> Finding | None:
    risks = [risk for rank in job.running for risk in _host_risks(job, rank)]
    if not risks:
        return None
    worst = _worst(risks)
    # Ranks share a cgroup, so only their own processes can show which of them grows.
    growth = {risk.rank.key.rank: _growth(job, risk.rank, lambda one: one.host_memory.resident) for risk in risks}
    total = _growth(job, worst.rank, _host_used)
    growing = [number for number, amount in growth.items() if amount > total / 2 > 0]
    evidence = [f"The process of rank {number} has grown by {size(growth[number])}." for number in growing[:1]]
    return job.finding(
        kinds.HOST_MEMORY,
        worst.severity,
        growth if job.size == 1 else growing if len(growing) < len(job.running) else (),
        f"may run out of host memory{at_step(worst.rank.progress.step)}: {worst.text}",
        since=job.now,
        evidence=tuple(evidence) or ("No rank's own process explains it. Data workers count too.",),
        advice="Look for lists that grow with each step, or use fewer data workers.",
        step=worst.rank.progress.step,
    )


def _worst(risks: Sequence[_Risk]) -> _Risk:
    return max(risks, key=lambda risk: (kinds.SEVERITIES.index(risk.severity), risk.share))


def _gpu_risks(job: Job, rank: RankView, gpu: Gpu) -> Iterator[_Risk]:
    if not gpu.limit or gpu.allocated_peak is None:
        return
    peak, allocated, retries, ooms = (
        functools.partial(_of_gpu, gpu.number, field)
        for field in ("allocated_peak", "allocated", "allocation_retries", "ooms")
    )
    share, window = gpu.allocated_peak / gpu.limit, thresholds.RETRY_WINDOW
    usage = f"the peak is {size(gpu.allocated_peak)}, or {share:.0%} of the limit"
    # An early spike keeps the peak flat, so a leak must also be looked for below it.
    left = min(_seconds_left(job, rank, reading, gpu.limit) for reading in (peak, allocated))
    if left < thresholds.GROWTH_HORIZON:
        severity = kinds.CRITICAL if left < thresholds.GPU_CRITICAL_HORIZON else kinds.WARNING
        yield _Risk(severity, share, rank, f"{usage}, and it will reach that in about {duration(left)}")
    if gpu.ooms and _growth(job, rank, ooms, thresholds.EVENT_MEMORY) > 0:
        yield _Risk(kinds.WARNING, share, rank, f"the script has caught an OOM error, and {usage}")
    if share <= thresholds.GPU_NEAR_LIMIT:
        return
    if _growth(job, rank, retries, window) > 0:
        is_lasting = _growth(job, rank, retries, 2 * window) > _growth(job, rank, retries, window)
        yield _Risk(
            kinds.CRITICAL if is_lasting else kinds.WARNING, share, rank, f"{usage}, and allocations need retries"
        )
    is_settled = _then(job, rank, peak, thresholds.MEMORY_SETTLES) == gpu.allocated_peak
    has_lasted = (_then(job, rank, peak, thresholds.MEMORY_HOLD) or 0.0) / gpu.limit > thresholds.GPU_NEAR_LIMIT
    if has_lasted and (not is_settled or (gpu.allocated or 0.0) / gpu.limit > thresholds.GPU_NEAR_LIMIT):
        yield _Risk(kinds.WARNING, share, rank, usage)


def _host_risks(job: Job, rank: RankView) -> Iterator[_Risk]:
    used, limit = host_memory_used(rank.host_memory), rank.host_memory.limit
    if used is None or not limit:
        return
    share = used / limit
    usage = f"{size(used)} is in use, or {share:.0%} of the limit"
    if (left := _seconds_left(job, rank, _host_used, limit)) < thresholds.GROWTH_HORIZON:
        yield _Risk(kinds.WARNING, share, rank, f"{usage}, and it will reach that in about {duration(left)}")
    if share > thresholds.HOST_NEAR_LIMIT and _growth(job, rank, _host_used) >= thresholds.HOST_NOISE * limit:

        def has_been_above(level: float, seconds: float) -> bool:
            return min(used, _then(job, rank, _host_used, seconds) or 0.0) / limit > level

        if has_been_above(thresholds.HOST_AT_LIMIT, thresholds.HOST_AT_LIMIT_HOLD) and _is_filling(
            job, rank, used, limit
        ):
            yield _Risk(kinds.CRITICAL, share, rank, f"{usage}, after growing")
        elif has_been_above(thresholds.HOST_NEAR_LIMIT, thresholds.MEMORY_HOLD):
            yield _Risk(kinds.WARNING, share, rank, f"{usage}, after growing")


def _is_filling(job: Job, rank: RankView, used: float, limit: float) -> bool:
    """Return whether the host's memory grows fast enough to be full within two more windows."""

    def in_training(first: float, last: float) -> list[float]:
        past = (moment.ranks.get(rank.key.rank) for moment in job.past.between(job.now - first, job.now - last))
        return [amount for one in past if one and one.steps and (amount := _host_used(one)) is not None]

    window = thresholds.GROWTH_WINDOW
    # Memory that goes up and down has only grown if it tops its earlier highs.
    growth = used - max(in_training(2 * window, window), default=min(in_training(window, 0), default=used))
    return growth >= thresholds.HOST_NOISE * limit and used + 2 * growth >= limit


def _of_gpu(number: str | None, field: str, figures: Figures) -> float | None:
    return next((getattr(gpu, field) for gpu in figures.gpus if gpu.number == number), None)


def _host_used(figures: Figures) -> float | None:
    return host_memory_used(figures.host_memory)


def _then(job: Job, rank: RankView, reading: _Reading, seconds_ago: float) -> float | None:
    moment = job.past.at(job.now - seconds_ago)
    figures = moment.ranks.get(rank.key.rank) if moment else None
    return reading(figures) if figures and figures.started == rank.started else None


def _growth(job: Job, rank: RankView, reading: _Reading, seconds: float = thresholds.MEMORY_SETTLES) -> float:
    """Return the rise over that time, or over as much of it as is known."""
    past = (moment.ranks.get(rank.key.rank) for moment in job.past.between(job.now - seconds, job.now))
    first = next((amount for one in past if one and (amount := reading(one)) is not None), None)
    latest = reading(figures_of(rank))
    return 0.0 if first is None or latest is None else latest - first


def _seconds_left(job: Job, rank: RankView, reading: _Reading, limit: float) -> float:
    """Return the time until the limit, if memory rose in each of several windows. One jump is no leak."""
    window = thresholds.GROWTH_WINDOW
    if not job.past.at(job.now - thresholds.GROWTH_WINDOWS * window):
        return math.inf
    earlier = (_then(job, rank, reading, number * window) for number in range(1, thresholds.GROWTH_WINDOWS + 1))
    amounts: Sequence[float] = [one for one in (reading(figures_of(rank)), *earlier) if one is not None]
    if len(amounts) <= thresholds.GROWTH_WINDOWS:
        return math.inf
    slowest = min(later - before for later, before in itertools.pairwise(amounts))
    return max(limit - amounts[0], 0.0) / slowest * window if slowest > 0 else math.inf
