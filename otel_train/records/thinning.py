"""Chooses which points of a curve are kept. Each is a figure as it was recorded, and never an average."""

from __future__ import annotations

import math
from array import array
from collections import deque
from collections.abc import Iterable

from otel_train.records.format import Point
from otel_train.store.layout import UNSET

# A curve keeps its lowest and its highest point of each span. A span is this share of the run's age, so a chart of the
# whole run always has enough points, while their number grows only slowly.
_SPAN_SHARE, _LONGEST_SPAN = 1 / 200, 3600.0
# A spike lies this many mean deviations from the running mean, in which each point has this weight.
_SPIKE_DEVIATIONS, _WEIGHT, _SETTLING_POINTS = 6.0, 0.02, 10
# Spikes, and likewise the steps before findings, get this many points at once, and one more each time this has passed.
_ALLOWANCE, _SECONDS_FOR_A_POINT = 3000.0, 300.0


class Spans:
    """The lengths of the stretches of time in which a curve keeps only its lowest and its highest point."""

    def __init__(self, began: float) -> None:
        self.run_began = self._began = began

    def at(self, time: float) -> float:
        """Return the span's length at that time. It is short again for a while after a restart on another node."""
        return min((time - self.run_began) * _SPAN_SHARE, (time - self._began) * 10 * _SPAN_SHARE, _LONGEST_SPAN)


class _Allowance:
    """Keeps a curve that is all spikes from filling the disk."""

    def __init__(self) -> None:
        self._left, self._time = _ALLOWANCE, math.inf

    def take(self, count: int, time: float) -> bool:
        self._left = min(self._left + max(time - self._time, 0.0) / _SECONDS_FOR_A_POINT, _ALLOWANCE)
        self._time = time
        if has_room := self._left >= count:
            self._left -= count
        return has_room


class Curve:
    def __init__(self, spans: Spans, latest: int, *, has_spikes: bool = False) -> None:
        """The `latest` points are there in full until later ones replace them."""
        self.latest: deque[Point] = deque(maxlen=latest)
        self._spans = spans
        self._has_spikes = has_spikes
        self._kept = array("d")  # three figures for each point, which take a sixth of the memory of a tuple
        self._extremes: dict[str, Point] = {}
        self._span_ends = -math.inf
        self._mean = self._deviation = 0.0
        self._count = 0
        self._was_spike = False
        self._kept_in_full_until = -math.inf
        self._for_spikes, self._for_findings = _Allowance(), _Allowance()

    def __len__(self) -> int:
        return len(self._kept) // 3

    def add(self, point: Point) -> None:
        value, before = point.value, self.latest[-1] if self.latest else None
        assert value is not None
        if point.time >= self._span_ends:
            self._end_span()
            self._span_ends = point.time + self._spans.at(point.time)
        is_finite = math.isfinite(value)
        if not before or before.value is None:
            self._keep([point])
        else:
            # A spike's neighbours show how narrow it was. Of a bout of NaN, the start and the end are enough.
            is_spike = self._has_spikes and is_finite and self._is_spike(value)
            is_edge = is_spike or self._was_spike or is_finite != math.isfinite(before.value)
            if is_edge and self._for_spikes.take(2, point.time):
                self._keep([before, point])
            self._was_spike = is_spike
        extremes = self._extremes
        if not is_finite:
            extremes.setdefault("nonfinite", point)
        elif "low" not in extremes:
            extremes["low"] = extremes["high"] = point
        elif value < extremes["low"].value:  # type: ignore[operator]
            extremes["low"] = point
        elif value > extremes["high"].value:  # type: ignore[operator]
            extremes["high"] = point
        self.latest.append(point)

    def interrupt(self) -> None:
        """Break the line after the last point."""
        if self.latest and (last := self.latest[-1]).value is not None:
            self._end_span()
            self.latest.append(last._replace(value=None))
            self._keep([last, self.latest[-1]])

    def keep_latest(self) -> None:
        """Keep the latest points for good, as they led up to a finding."""
        points = [point for point in self.latest if point.time > self._kept_in_full_until]
        if points and self._for_findings.take(len(points), points[-1].time):
            self._keep(points)
            self._kept_in_full_until = points[-1].time

    def kept(self, first: int = 0) -> list[Point]:
        """Return the points that stay for good, in the order in which that was decided. Some may come twice."""
        figures = [None if figure == UNSET else figure for figure in self._kept[3 * first :]]
        return list(map(Point, self._kept[3 * first :: 3], figures[1::3], figures[2::3]))

    def undecided(self) -> list[Point]:
        """Return the points that later ones may still replace."""
        return [*self._extremes.values(), *self.latest]

    def _end_span(self) -> None:
        self._keep(sorted(set(self._extremes.values()), key=lambda point: point.time))
        self._extremes.clear()

    def _keep(self, points: Iterable[Point]) -> None:
        for time, step, value in points:
            self._kept.extend((time, UNSET if step is None else step, UNSET if value is None else value))

    def _is_spike(self, value: float) -> bool:
        self._count += 1
        if self._count <= _SETTLING_POINTS:
            self._mean += (value - self._mean) / self._count
            self._deviation += (abs(value - self._mean) - self._deviation) / self._count
            return False
        usual = _SPIKE_DEVIATIONS * self._deviation + 1e-3 * abs(self._mean) + 1e-12
        # A spike counts only as far as the usual range goes, or it would hide the next one.
        distance = min(max(value - self._mean, -usual), usual)
        self._mean += _WEIGHT * distance
        self._deviation += _WEIGHT * (abs(distance) - self._deviation)
        return abs(distance) == usual
