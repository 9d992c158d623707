"""The ranks of one job. A log often fails to say whose end it tells of, so that is decided here."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from otel_train import catalog
from otel_train.logs.origins import Origin
from otel_train.logs.ranks.life import AFTERMATH_SECONDS, Life
from otel_train.logs.ranks.rank import LoggedRank
from otel_train.logs.record import Record
from otel_train.model import roles as role

MAX_RANKS = 1024
# This many more ranks are taken if they have a failure or a NaN, so that neither is missed in a large job.
_MAX_TROUBLED_RANKS = 64
# How long an error waits for its launcher's account, and for lines that show that training goes on.
SETTLE_SECONDS = 3.0


@dataclass
class Job:
    name: str
    run_id: str
    ranks: dict[int, LoggedRank] = field(default_factory=dict)
    # It has been active lately, at some time when we looked. Without that, a quiet log is history and not a stall.
    seen_alive: bool = False
    has_closing_line: bool = False  # its kind of file, or the user's own format, has a way to say that it has finished

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> Job:
        return cls(
            **{**saved, "ranks": {int(number): LoggedRank.restore(rank) for number, rank in saved["ranks"].items()}}
        )

    def add(self, record: Record, origin: Origin, now: float) -> None:
        stated = origin.rank if record.rank is None else record.rank
        if stated is None and record.named_rank in self.ranks:
            stated = record.named_rank
        if stated is None and record.phase != catalog.TRAIN:
            stated = min(self.ranks, default=None)
        if record.ending:
            self._add_ending(record, stated, origin.source, now)
        elif record.aside and stated is None and (record.stage or record.ends_epoch):
            for rank in self.ranks.values():
                rank.add(record, origin.source, now)
        elif speaker := self.ranks.get(stated or 0) or (None if record.aside else self._new_rank(stated or 0, record)):
            speaker.add(record, origin.source, now)

    def settle(self, now: float, *, final: bool = False) -> bool:
        """Draws the conclusions that come with time. Returns whether there were any."""
        before = self._states()
        for number, rank in list(self.ranks.items()):
            suspicion = rank.life.suspicion
            if suspicion and (final or now - suspicion["seen"] >= SETTLE_SECONDS):
                # Where errors have a file of their own, only the times tell whether training went on.
                if rank.life.is_after_end(rank.stages.last_progress, ""):
                    rank.life.suspicion = None
                else:
                    self._move_to_named_rank(number).count_failure()
        failed_at = max((rank.life.ended or 0.0 for rank in self.ranks.values() if rank.life.has_failed), default=0.0)
        if failed_at and now - failed_at > AFTERMATH_SECONDS:
            for rank in self.ranks.values():
                silent_since = rank.stages.last_progress or 0.0
                if silent_since < failed_at + AFTERMATH_SECONDS < now - AFTERMATH_SECONDS:
                    rank.life.end(catalog.TERMINATED, failed_at + AFTERMATH_SECONDS, "")
        return before != self._states()

    def _states(self) -> list[tuple[str, bool]]:
        return [(rank.life.state, bool(rank.life.suspicion)) for rank in self.ranks.values()]

    def _new_rank(self, number: int, record: Record) -> LoggedRank | None:
        is_troubled = record.ending or not math.isfinite(record.numbers.get(role.LOSS, record.loss_parts or 0.0))
        limit = MAX_RANKS + (_MAX_TROUBLED_RANKS if is_troubled else 0)
        return self.ranks.setdefault(number, LoggedRank()) if len(self.ranks) < limit else None

    def _add_ending(self, record: Record, stated: int | None, source: str, now: float) -> None:
        assert record.ending
        state = record.ending.state
        if state in (catalog.COMPLETE, catalog.TERMINATED):
            alone = stated is not None and state == catalog.TERMINATED and not record.from_launcher
            for number, ended in self.ranks.items():
                if not alone or number == stated:
                    ended.life.end(state, record.time, source)
            return
        if record.aside and not self.ranks:
            return
        # An exception long after the end is that of a new attempt, which did not reach its first step.
        if record.ending.type and not record.from_launcher:
            for ended in self.ranks.values():
                if ended.life.ended_long_before(record.time) and ended.life.state != catalog.COMPLETE:
                    ended.restart(record.time)
        # A scheduler's report of an OOM explains a failed rank. An unlabelled exception may be any rank's.
        if stated is None and record.ending.reason == "oom" and not record.ending.type and not record.from_launcher:
            stated = self._rank_that_needs_a_reason()
        if self._is_explained(record, stated):
            return
        guess = self._take_guess() if stated is not None and record.from_launcher else None
        number = min(self.ranks, default=0) if stated is None else stated
        rank = self.ranks.get(number) or self._new_rank(number, record)
        if rank is None or rank.life.has_failed or rank.life.state == catalog.TERMINATED:
            return
        if guess:
            rank.life.suspicion = guess
            # Only the scheduler knows that a process was killed for its memory.
            if record.ending.reason != "oom":
                return
        # Errors that are read together keep their order, since the first is the one to name.
        earlier = sum(bool(other.life.suspicion) for other in self.ranks.values())
        time = None if record.time is None else record.time + 0.001 * earlier
        rank.life.suspect(
            record.ending,
            time=time,
            seen=now,
            source=source,
            step=record.numbers.get(role.STEP),
            guessed=stated is None,
            named=record.named_rank if stated is None else None,
            hearsay=record.from_launcher,
        )

    def _rank_that_needs_a_reason(self) -> int | None:
        """Return a rank that has an error of its own with no known reason."""
        for number, rank in self.ranks.items():
            suspicion = rank.life.suspicion
            if suspicion and not suspicion["guessed"] and suspicion["reason"] == "exception":
                return number
        return None

    def _is_explained(self, record: Record, stated: int | None) -> bool:
        """Whether an error only repeats a known failure, as a launcher's does, or one of no known rank."""
        if stated is not None and not record.from_launcher:
            return False
        for rank in self.ranks.values():
            suspicion = rank.life.suspicion
            if rank.life.has_failed or (
                suspicion and (not suspicion["guessed"] or (record.from_launcher and stated is None))
            ):
                return True
        return False

    def _take_guess(self) -> dict[str, Any] | None:
        """Take an error away from the rank that we had guessed, now that the launcher has named the right one."""
        for number, rank in self.ranks.items():
            if suspicion := rank.life.suspicion:
                self._drop_suspicion(number)
                return None if suspicion["hearsay"] else {**suspicion, "guessed": False, "named": None}
        return None

    def _move_to_named_rank(self, number: int) -> LoggedRank:
        """Move a settled error to the rank that the script named, if any, and return the rank that now has it.

        The error of a rank that prints no steps waits on the lowest rank, whose steps show whether the job goes on.
        """
        suspicion = self.ranks[number].life.suspicion or {}
        if (named := suspicion.get("named")) is None or named in self.ranks:
            return self.ranks[number]
        self._drop_suspicion(number)
        self.ranks[named] = LoggedRank(life=Life(suspicion=suspicion))
        return self.ranks[named]

    def _drop_suspicion(self, number: int) -> None:
        """Take a rank's error away, and forget the rank if it was known only by that error."""
        rank = self.ranks[number]
        rank.life.suspicion = None
        if not rank.steps and rank.course.shown_step is None and not rank.life.failures:
            del self.ranks[number]
