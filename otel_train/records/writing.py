"""Puts a chapter into its files. Points are collected under the keeper's lock, and written without it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from otel_train.records import format
from otel_train.records.chapter import Chapter, CurveKey
from otel_train.records.folder import RecordFolder
from otel_train.records.format import Head, Point, Stretch

# Kept points wait in the tail until there are this many, since small pieces compress badly.
_POINTS_TO_APPEND = 5000


class Points(NamedTuple):
    to_append: Mapping[CurveKey, list[Point]]
    tail: Mapping[CurveKey, list[Point]]


class ChapterFiles:
    def __init__(self, folder: RecordFolder, name: str) -> None:
        self._folder = folder
        self._name = name
        self._appended: dict[CurveKey, int] = {}
        self._to_skip: dict[CurveKey, int] = {}
        self._length = 0

    def collect(self, chapter: Chapter) -> Points:
        waiting = {key: curve.kept(self._appended.get(key, 0)) for key, curve in chapter.curves()}
        undecided = {key: curve.undecided() for key, curve in chapter.curves()}
        if sum(map(len, waiting.values())) >= _POINTS_TO_APPEND:
            return Points(waiting, undecided)
        return Points({}, {key: waiting[key] + points for key, points in undecided.items()})

    def skip(self, chapter: Chapter) -> None:
        """Leave out the points that were there at the last call, since another process has written them."""
        self._appended, self._to_skip = self._to_skip, {key: len(curve) for key, curve in chapter.curves()}

    def write(self, head: Head, points: Points | None) -> None:
        self._folder.create()
        if points and points.to_append:
            data = _encode(points.to_append)
            if self._folder.append(self._name + format.CURVES, data, self._length):
                self._length += len(data)
                for key, appended in points.to_append.items():
                    self._appended[key] = self._appended.get(key, 0) + len(appended)
            else:  # The record was deleted, so the next write begins it again.
                self._length, self._appended = 0, {}
        # The head comes first, as a nearly full disk should hold the findings.
        self._folder.replace(self._name, format.HEAD, format.encode_head(head))
        if points:
            self._folder.replace(self._name, format.TAIL, _encode(points.tail))


def stretch_of(key: CurveKey, points: Iterable[Point]) -> Stretch:
    """Return the points once each and in order of time, with no more digits than a 32-bit float has."""
    rounded = (
        Point(round(time, 4), step, value if value is None or not math.isfinite(value) else float(f"{value:.8g}"))
        for time, step, value in points
    )
    # `repr` makes one NaN equal to another.
    distinct = {(point.time, point.step, repr(point.value)): point for point in rounded}
    ordered = sorted(distinct.values(), key=Point.order)
    return Stretch(*key, *(zip(*ordered, strict=True) if ordered else ((), (), ())))


def _encode(curves: Mapping[CurveKey, list[Point]]) -> bytes:
    return format.encode_stretches([stretch_of(key, points) for key, points in curves.items() if points])
