"""Decides which logged ranks are served, and keeps their files."""

from __future__ import annotations

from typing import NamedTuple

from otel_train import catalog
from otel_train.logs.rank_file import RankFile
from otel_train.logs.ranks.job import Job
from otel_train.logs.ranks.open_end import is_open_ended
from otel_train.logs.ranks.rank import LoggedRank
from otel_train.logs.ranks.samples import at_standstill, evidence_of, samples_of
from otel_train.model.warnings import Warnings
from otel_train.store.directory import StateDirectory
from otel_train.store.layout import RankKey


class Served(NamedTuple):
    """A rank to serve, with what can change in its samples although its log has no news."""

    rank: LoggedRank
    is_stalled: bool
    marks_open_end: bool


class Publisher:
    def __init__(
        self,
        directory: StateDirectory,
        gpu_memory_limit: float | None,
        retain: float,
        since: float,
        warnings: Warnings,
        most_ranks: int,
    ) -> None:
        self._directory = directory
        self._gpu_memory_limit = gpu_memory_limit
        self._retain = retain
        self._since = since
        self._warnings = warnings
        self._files: dict[RankKey, RankFile] = {}
        self._shown: dict[RankKey, Served] = {}
        self._most_ranks = most_ranks

    def choose(self, jobs: list[Job], loading: set[str], now: float) -> dict[RankKey, Served]:
        """Return the ranks worth serving. Those of a loading job wait, or its old NaNs would seem to happen now."""
        chosen = {}
        for job in jobs:
            running = [number for number, rank in job.ranks.items() if rank.life.state == catalog.RUNNING]
            marked = min(running) if running and is_open_ended(job) else None
            for number, rank in job.ranks.items():
                key = RankKey(job.name, job.run_id, number)
                if job.run_id in loading:
                    chosen.update({key: self._shown[key]} if key in self._shown else {})
                elif self._is_served(job, rank, now):
                    is_stalled = rank.life.state == catalog.RUNNING and rank.stages.is_stalled(now)
                    chosen[key] = Served(rank, is_stalled, number == marked)
        return chosen

    def publish(self, chosen: dict[RankKey, Served], changed: set[str], now: float) -> None:
        """Update the files of as many of the ranks as the limit allows, and remove all others."""
        if len(chosen) > self._most_ranks:
            self._warnings.once(
                f"The logs show more than {self._most_ranks} ranks, which is all that the limit on open files allows. "
                "Those with a failure, a NaN or recent lines are served first. Raise `ulimit -Hn`, or follow less."
            )
            keys = sorted(chosen, key=lambda key: self._priority(key, chosen[key], now), reverse=True)
            chosen = {key: chosen[key] for key in keys[: self._most_ranks]}
        for key in self._files.keys() - chosen.keys():
            self._files.pop(key).remove()
        for key, served in chosen.items():
            if key not in self._files:
                self._files[key] = RankFile(self._directory, key, self._since)
            is_same = key in self._shown and self._shown[key][1:] == served[1:]
            self._refresh(self._files[key], served, now, key.run_id in changed or not is_same)
        self._shown = chosen

    def close(self) -> None:
        self.publish({}, set(), 0.0)

    def _priority(self, key: RankKey, served: Served, now: float) -> tuple[bool, bool, bool, float]:
        rank = served.rank
        is_troubled = rank.life.has_failed or now - (rank.nonfinite.time or 0.0) <= self._retain
        is_active = rank.life.state == catalog.RUNNING and not served.is_stalled
        # Among equals the served ones stay, because a rank that comes and goes would look lost.
        return is_troubled, is_active, key in self._files, rank.stages.last_progress or 0.0

    def _is_served(self, job: Job, rank: LoggedRank, now: float) -> bool:
        if rank.life.state != catalog.RUNNING:
            return now - (rank.life.ended or 0.0) <= self._retain
        job.seen_alive |= now - (rank.stages.last_progress or 0.0) <= max(self._retain, rank.stages.stall_limit)
        return job.seen_alive

    def _refresh(self, file: RankFile, served: Served, now: float, changed: bool) -> None:
        rank = served.rank
        heartbeat = now if rank.life.state == catalog.RUNNING else rank.life.ended or now
        try:
            if changed or not file.beat(heartbeat):
                samples = samples_of(rank, self._gpu_memory_limit)
                if served.is_stalled:
                    samples = at_standstill(samples)
                if served.marks_open_end:
                    samples.append((catalog.OPEN_ENDED, {}, 1.0))
                file.update(rank.life.state, heartbeat, samples, evidence_of(rank))
        except OSError as error:
            self._warnings.once(f"Cannot write a rank's file in {self._directory.path}: {error.strerror}.", error.errno)
