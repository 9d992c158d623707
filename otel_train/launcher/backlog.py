"""Holds the output that is yet to be parsed, and keeps the parsing within a share of a core."""

from __future__ import annotations

import itertools
import re
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

CPU_SHARE = 0.05
KEPT_WHOLE = 1 << 18
# Unused time is saved up to this much. Half of it is kept for the search for results in a flood.
_MOST_SECONDS = 0.2
_SLICE = 1 << 12
_RESULTS = [re.compile(word) for word in (rb"val(?!ue)", rb"test")]
_RESULTS_PER_PIECE, _MAX_RESULTS, _LONGEST_RESULT = 4, 256, 1000


class Piece(NamedTuple):
    stream: int
    data: bytes
    written: tuple[float, float]  # It was written between these wall times.
    follows_gap: bool = False


class Budget:
    """The processor time that the calling thread may still use."""

    def __init__(self, cpu: Callable[[], float] = time.thread_time, wall: Callable[[], float] = time.monotonic) -> None:
        self._cpu, self._wall = cpu, wall
        self._seconds, self._used, self._at = _MOST_SECONDS, cpu(), wall()

    def left(self) -> float:
        """Return the share of the most that can be saved up. It is negative after an overrun."""
        used, now = self._cpu(), self._wall()
        seconds = self._seconds + (now - self._at) * CPU_SHARE - (used - self._used)
        # A flood through a pipe must be drained at any cost, and that debt must not outlast it by much.
        self._seconds, self._used, self._at = min(max(seconds, -_MOST_SECONDS / 2), _MOST_SECONDS), used, now
        return self._seconds / _MOST_SECONDS


class Backlog:
    """The newest output is kept whole. Of what is older, only lines that may be results are, if there is time."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._newest: deque[Piece] = deque()
        self._newest_bytes = 0
        self._results: deque[Piece] = deque(maxlen=_MAX_RESULTS)
        self._cut: set[int] = set()  # the streams whose next piece begins in the middle of a line

    def add(self, piece: Piece) -> None:
        self._newest.append(piece)
        self._newest_bytes += len(piece.data)
        while self._newest_bytes > KEPT_WHOLE:
            oldest = self._take_oldest(len(self._newest[0].data))
            self._cut.add(oldest.stream)
            if self._budget.left() > 0:
                self._results.extend(oldest._replace(data=line, follows_gap=True) for line in _results_in(oldest.data))

    def take(self, *, everything: bool = False) -> Iterator[Piece]:
        """Yield pieces for as long as the caller's work on them fits the budget."""
        while self._results and (everything or self._budget.left() > 0):
            yield self._results.popleft()
        while self._newest and not self._results and (everything or self._budget.left() > 0.5):
            piece = self._take_oldest(_SLICE)
            if piece.follows_gap:
                self._cut.add(piece.stream)
            if piece.stream not in self._cut:
                yield piece
            elif end := re.search(rb"[\r\n]", piece.data):
                self._cut.discard(piece.stream)
                yield piece._replace(data=piece.data[end.start() :], follows_gap=True)

    def _take_oldest(self, size: int) -> Piece:
        piece = self._newest.popleft()
        if len(piece.data) > size:
            self._newest.appendleft(piece._replace(data=piece.data[size:], follows_gap=False))
            piece = piece._replace(data=piece.data[:size])
        self._newest_bytes -= len(piece.data)
        return piece


def _results_in(data: bytes) -> Iterator[bytes]:
    """Yield the lines that may hold an evaluation's result. The first and last are skipped, as they may be cut."""
    text = data.lower().replace(b"\r", b"\n")
    starts = {
        text.rfind(b"\n", 0, found.start()) + 1
        for word in _RESULTS
        for found in itertools.islice(word.finditer(text), _RESULTS_PER_PIECE)
    }
    for start in sorted(starts - {0}):
        if 0 < (end := text.find(b"\n", start)) < start + _LONGEST_RESULT:
            yield data[start:end] + b"\n"
