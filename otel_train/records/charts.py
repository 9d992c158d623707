"""Turns the stretches of a record into the curves of a report: a line for each of a few ranks, or else a band."""

from __future__ import annotations

import bisect
import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from otel_train import catalog
from otel_train.records import format
from otel_train.records.format import Point, Stretch
from otel_train.store import strict_json

_TITLES = {
    format.LOSS: "Loss",
    format.EVAL_LOSS: "Evaluation loss",
    format.LEARNING_RATE: "Learning rate",
    format.GRADIENT_NORM: "Gradient norm",
    format.TOKEN_RATE: "Tokens per second of a rank",
    format.SAMPLE_RATE: "Samples per second of a rank",
    format.STEP_RATE: "Steps per second",
    format.GPU_MEMORY: "GPU memory in use",
    format.HOST_MEMORY: "Host memory of a rank",
}
_MOST_LINES, _LINES_BESIDE_A_BAND, _BAND_POINTS, _MOST_MARKS = 4, 3, 1000, 2000
# Two processes read the same step's time a little differently, as it is worked out from the monotonic clock.
_SAME_MOMENT = 1.0
_UNWATCHED_SECONDS = 15.0

# The stretches of one rank and name, by their chapter.
Pieces = Mapping[str, Sequence[Stretch]]


def by_curve(chapters: Mapping[str, Iterable[Stretch]]) -> dict[str, dict[int, Pieces]]:
    """Sort each chapter's stretches by their name and rank."""
    curves: Any = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for chapter, stretches in chapters.items():
        for stretch in stretches:
            curves[stretch.name][stretch.rank][chapter].append(stretch)
    return dict(curves)


def line_of(pieces: Pieces) -> list[Point]:
    """Return a rank's points once each, in order of time, with a break where no chapter has any."""
    chapters = [
        [point for one in stretches for point in map(Point, one.time, one.step, one.value)]
        for stretches in pieces.values()
    ]
    points, watched_until = [], None
    for own in sorted((sorted(own, key=Point.order) for own in chapters if own), key=lambda own: own[0].time):
        if watched_until and own[0].time - watched_until.time > _UNWATCHED_SECONDS:
            points.append(watched_until._replace(value=None))
        points += own
        watched_until = max(own[-1], watched_until or own[-1], key=Point.order)
    line: list[Point] = []
    seen: dict[tuple[float | None, object], float] = {}
    for point in sorted(points, key=Point.order):
        # NaN is the one value that differs from itself.
        same = (point.step, point.value if point.value == point.value else "NaN")
        if point.time - seen.get(same, -math.inf) >= _SAME_MOMENT:
            seen[same] = point.time
            line.append(point)
    return line


def curves_of(chapters: Mapping[str, Iterable[Stretch]], named: Collection[int]) -> Iterator[dict[str, Any]]:
    """Yield the curves as strict JSON. The ranks that a finding has `named` keep their lines beside a band."""
    curves = by_curve(chapters)
    values = sorted(name for name in curves if name.startswith(format.VALUE_PREFIX))
    for name in (*(name for name in _TITLES if name in curves), *values):
        lines = {rank: line_of(pieces) for rank, pieces in sorted(curves[name].items())}
        has_band = len(lines) > _MOST_LINES
        drawn = [rank for rank in named if rank in lines][:_LINES_BESIDE_A_BAND] if has_band else lines
        marks = sorted(
            ((point.time, rank, point.step) for rank, line in lines.items() for point in line if _is_nonfinite(point)),
            key=lambda mark: mark[:2],
        )
        curve = {
            "name": name,
            "title": _TITLES.get(name) or _title_of_value(name),
            "unit": "bytes" if name in (format.GPU_MEMORY, format.HOST_MEMORY) else "",
            "lines": [{"rank": rank, **_columns(Point._fields, lines[rank])} for rank in drawn],
            "band": _band(lines) if has_band else None,
            "nonfinite": [
                {"rank": rank, "time": time, "step": step}
                for time, rank, step in marks[:: len(marks) // _MOST_MARKS + 1]
            ],
        }
        yield strict_json.encode(curve)


def _band(lines: Mapping[int, Sequence[Point]]) -> dict[str, Any]:
    """Return the lowest, middle and highest value of all ranks over time.

    The longest line sets the moments, so the band is as fine as the record, and breaks where that line does.
    """
    longest = max(lines.values(), key=len)
    breaks = [index for index, point in enumerate(longest[:-1]) if point.value is None]
    stride = max(len(longest) // _BAND_POINTS, 1)
    starts = sorted({*range(stride, len(longest), stride), *(index + 1 for index in breaks)})
    edges = [(longest[index - 1].time + longest[index].time) / 2 for index in starts]
    gaps = {bisect.bisect_left(starts, index + 1) for index in breaks}
    groups: list[list[tuple[float, int, Point]]] = [[] for _ in range(len(edges) + 1)]
    for rank, line in lines.items():
        for point in line:
            if point.value is not None and math.isfinite(point.value):
                groups[bisect.bisect_left(edges, point.time)].append((point.value, rank, point))
    rows: list[tuple[float | None, ...]] = []
    for number, group in enumerate(groups):
        if group:
            rows.append(_spread(group))
        is_nonfinite = not group and _is_nonfinite(longest[starts[number - 1] if number else 0])
        if rows and rows[-1][2] is not None and (number in gaps or is_nonfinite):
            rows.append((*rows[-1][:2], *[None] * 5))
    return _columns(("time", "step", "low", "middle", "high", "high_rank", "high_step"), rows)


def _spread(group: list[tuple[float, int, Point]]) -> tuple[float | None, ...]:
    group.sort(key=lambda entry: entry[0])
    low, middle, (high, rank, highest) = group[0][0], group[(len(group) - 1) // 2][0], group[-1]
    time = statistics.median_low(point.time for *_, point in group)
    steps = [point.step for *_, point in group if point.step is not None]
    return time, statistics.median_low(steps) if steps else None, low, middle, high, rank, highest.step


def _columns(names: Sequence[str], rows: Sequence[tuple[float | None, ...]]) -> dict[str, list[float | None]]:
    return {name: [row[index] for row in rows] for index, name in enumerate(names)}


def _title_of_value(name: str) -> str:
    phase, _, own = name.removeprefix(format.VALUE_PREFIX).partition(":")
    return own if phase == catalog.TRAIN else f"{own} ({phase})"


def _is_nonfinite(point: Point) -> bool:
    return point.value is not None and not math.isfinite(point.value)
