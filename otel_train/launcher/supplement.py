"""Gives each printed line to the rank that it tells of, once the job has ranks that record by themselves."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from otel_train import catalog
from otel_train.launcher.printed_figures import Line, PrintedFigures
from otel_train.launcher.ranks import LaunchedRanks
from otel_train.logs.record import Record
from otel_train.model import roles
from otel_train.store.directory import StateDirectory
from otel_train.store.printed import write_printed
from otel_train.store.records import Attempt
from otel_train.store.snapshot import Snapshot

_MAX_WAITING = 4096
_PAUSE_SECONDS = 0.5

_Found = tuple[StateDirectory, Snapshot]


class Supplement:
    def __init__(self, ranks: LaunchedRanks) -> None:
        self._ranks = ranks
        self._waiting: deque[Line] = deque(maxlen=_MAX_WAITING)
        self._figures: dict[Attempt, PrintedFigures] = {}
        self._heading: dict[str, float] = {}
        self._last: Line | None = None
        self._due = 0.0

    def add(self, record: Record, written: tuple[float, float], heading: dict[str, float]) -> None:
        self.add_heading(heading, written)
        if record.ending or not (record.numbers or record.values):
            return
        # The transcript changes the records that it gets.
        record = replace(record, numbers=dict(record.numbers), values=dict(record.values))
        step, before = record.numbers.get(roles.STEP), self._last
        if record.follows and before:
            step = before.printed_step if step is None else step
            if roles.EPOCH in before.record.numbers:
                record.numbers.setdefault(roles.EPOCH, before.record.numbers[roles.EPOCH])
        is_headed = roles.EPOCH in heading and heading[roles.EPOCH] == record.numbers.get(roles.EPOCH)
        self._last = Line(record, written, step, is_headed)
        self._waiting.append(self._last)
        if record.phase != catalog.TRAIN and not record.redrawn:
            self._due = 0.0  # A result needs the step at which it came.

    def add_heading(self, heading: dict[str, float], written: tuple[float, float]) -> None:
        if heading != self._heading:
            self._heading = heading
            self._waiting.append(Line(Record(numbers=heading), written, None, True))

    def publish(self, *, is_last: bool = False) -> None:
        if not self._waiting or not (is_last or time.monotonic() >= self._due):
            return
        self._due = time.monotonic() + _PAUSE_SECONDS
        runs = _by_run(self._ranks.recording())
        if not runs:
            return
        is_first, changed = not self._figures, {}
        # Many lines share a moment, and the journal is slow to read.
        steps: dict[tuple[Attempt, float], float] = {}
        while self._waiting:
            line = self._waiting.popleft()
            if not (found := _subject(runs, line)) or not found[1].takes_additions:
                continue
            rank, read_at = found[1], line.written[1]
            # Before its rank, a job prints its settings and perhaps a first evaluation. Or it is an earlier attempt.
            is_early = read_at < (rank.value(catalog.START_TIME) or 0.0)
            if is_early and (line.record.aside or not is_first):
                continue
            figures = self._figures.get(rank.attempt) or self._figures.setdefault(rank.attempt, PrintedFigures())
            at = read_at if rank.state == catalog.RUNNING else min(read_at, rank.heartbeat)
            if (rank.attempt, read_at) not in steps:
                steps[rank.attempt, read_at] = 0.0 if is_early else _step_at(rank, read_at)
            figures.add(line, steps[rank.attempt, read_at], at)
            changed[rank.attempt] = found
        for attempt, (directory, rank) in changed.items():
            with contextlib.suppress(OSError):  # The rank reports a directory that cannot be written.
                write_printed(directory, attempt, self._figures[attempt].result(rank.value(catalog.STEP) or 0.0))


def _by_run(ranks: Sequence[_Found]) -> list[list[_Found]]:
    """Return each run's ranks, the lowest first, and the runs in the order of their starts."""
    runs: dict[tuple[str, str], list[_Found]] = {}
    for found in sorted(ranks, key=lambda found: found[1].attempt.key):
        runs.setdefault(found[1].attempt.key[:2], []).append(found)
    return sorted(runs.values(), key=_start_of)


def _subject(runs: list[list[_Found]], line: Line) -> _Found | None:
    """Return the rank that the line names, else the lowest. There is none if it may be of either of two runs."""
    earliest, latest = line.written
    *earlier, run = [one for one in runs if _start_of(one) <= latest] or runs[:1]
    if earlier and _start_of(run) > earliest:
        return None
    if any(_last_step_time(one) > _start_of(run) for one in earlier):
        return None
    return next((found for found in run if found[1].attempt.key.rank == line.record.rank), run[0])


def _start_of(run: list[_Found]) -> float:
    return min((rank.value(catalog.START_TIME) or 0.0) for _, rank in run)


def _last_step_time(run: list[_Found]) -> float:
    rank = run[0][1]
    return max((row.time for row in rank.journal(rank.journal_length - 1)), default=0.0)


def _step_at(rank: Snapshot, moment: float) -> float:
    """Return the rank's step at that moment, since the rank may have gone on while a line waited to be parsed."""
    if (rank.value(catalog.LAST_PROGRESS_TIME) or 0.0) > moment:
        for skipped in (max(rank.journal_length - 16, 0), 0):
            if earlier := [row.step for row in rank.journal(skipped) if row.time <= moment]:
                return earlier[-1]
    return rank.value(catalog.STEP) or 0.0
