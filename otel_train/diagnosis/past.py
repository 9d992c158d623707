"""The recent past of a run, for the checks that look at trends."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from otel_train.model import thresholds
from otel_train.store.view import Gpu, HostMemory, Loss, RankView, Rates

_FINE_SPACING, _FINE_SECONDS = 2.0, 150.0
# A rank's largest recent loss covers at least 30 s, so no peak falls between two moments.
_COARSE_SPACING = 25.0
_KEPT_SECONDS = thresholds.DROP_PAST + thresholds.DROP_WINDOW + 2 * thresholds.MINUTE


class Figures(NamedTuple):
    """The part of a view that is worth keeping."""

    started: float | None
    restarts: int
    failures: float
    stage: str | None
    steps: float
    loss: Loss
    rates: Rates
    section_seconds: Mapping[str, float]
    gpus: tuple[Gpu, ...]
    host_memory: HostMemory


class Moment(NamedTuple):
    time: float
    ranks: Mapping[int, Figures]


def figures_of(rank: RankView) -> Figures:
    return Figures(
        *(rank.started, rank.restarts, rank.failures, rank.stage, rank.progress.steps_recorded or 0.0),
        *(rank.loss, rank.rates, rank.section_seconds, rank.gpus, rank.host_memory),
    )


class Past:
    def __init__(self) -> None:
        self.began: float | None = None
        self._moments: list[Moment] = []

    def add(self, ranks: Sequence[RankView], now: float) -> None:
        if self._moments and now < self._moments[-1].time - _COARSE_SPACING:
            self._moments, self.began = [], None  # The clock was set back.
        if self._moments and now - self._moments[-1].time < _FINE_SPACING:
            return
        self.began = self.began or now
        kept: list[Moment] = []
        for moment in self._moments:
            age = now - moment.time
            is_spaced = not kept or moment.time - kept[-1].time >= _COARSE_SPACING
            if age < _FINE_SECONDS or (is_spaced and age < _KEPT_SECONDS):
                kept.append(moment)
        self._moments = [*kept, Moment(now, {rank.key.rank: figures_of(rank) for rank in ranks})]

    def at(self, time: float) -> Moment | None:
        """Return the last moment up to that time, or None if the past does not reach back so far."""
        index = bisect.bisect_right(self._moments, time, key=lambda moment: moment.time)
        return self._moments[index - 1] if index else None

    def between(self, first: float, last: float) -> list[Moment]:
        return [moment for moment in self._moments if first <= moment.time <= last]
