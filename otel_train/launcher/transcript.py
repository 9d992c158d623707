"""Reads the job's output as a log, for as long as none of its processes records by itself."""

from __future__ import annotations

import dataclasses
import time

from otel_train import catalog, settings
from otel_train.launcher.attempts import ContinuedFile
from otel_train.launcher.parser import ERRORS
from otel_train.logs.logbook import LogOptions
from otel_train.logs.origins import Origin
from otel_train.logs.ranks.job import Job
from otel_train.logs.ranks.rank import LoggedRank
from otel_train.logs.ranks.samples import Sample, evidence_of, samples_of
from otel_train.logs.record import Record
from otel_train.model.endings import Ending
from otel_train.model.tuning import own_stall_limit
from otel_train.model.warnings import Warnings
from otel_train.store.directory import StateDirectory
from otel_train.store.evidence import tuned_evidence
from otel_train.store.layout import RankKey

_MAX_HELD_ERRORS = 1000


class Transcript:
    def __init__(self, key: RankKey, directory: StateDirectory, options: LogOptions) -> None:
        self._key = key
        self._directory = directory
        self._gpu_memory_limit = options.gpu_memory_limit
        self._job = Job(key.run, key.run_id)
        self._origin = Origin("", "output", key.run, key.rank or None)
        self._began = time.time()
        self._warnings = Warnings()
        self._files: dict[int, ContinuedFile] = {}
        self._total_steps = settings.count(settings.TOTAL_STEPS_VARIABLE)
        self._tokens_per_step = settings.count(settings.TOKENS_PER_STEP_VARIABLE)
        # If an error overtook earlier steps on standard output, training would seem to have outlived it.
        self._held_errors: list[Record] = []
        self._has_news = False

    @property
    def paths(self) -> list[str]:
        """The paths of the published ranks' files, without their suffixes."""
        return [self._directory.file(self._key._replace(rank=number).stem) for number in self._files]

    def add(self, stream: int, record: Record) -> None:
        if stream == ERRORS and record.ending and len(self._held_errors) < _MAX_HELD_ERRORS:
            self._held_errors.append(record)
            return
        if stream == ERRORS:
            self.release_errors()
        self._apply(record)

    def release_errors(self) -> None:
        """Take in the errors that are held back. Call this when standard output has been read to its end."""
        records, self._held_errors = self._held_errors, []
        for record in records:
            self._apply(record)

    def publish(self) -> None:
        now, ranks = time.time(), self._job.ranks
        has_news, self._has_news = self._has_news, False
        for number in self._files.keys() - ranks.keys():
            self._files.pop(number).withdraw()
        for number, rank in ranks.items():
            if number not in self._files:
                self._files[number] = ContinuedFile(self._directory, self._key._replace(rank=number), self._began)
            heartbeat = now if rank.life.state == catalog.RUNNING else rank.life.ended or now
            try:
                if has_news or not self._files[number].beat(heartbeat):
                    evidence = tuned_evidence(evidence_of(rank))
                    self._files[number].update(rank.life.state, heartbeat, self._samples(rank), evidence)
            except OSError as error:
                self._warnings.once(f"Cannot write a rank's file in {self._directory.path}: {error.strerror}.")

    def withdraw(self) -> None:
        for file in self._files.values():
            file.withdraw()

    def end(self, ending: Ending) -> None:
        """Settle by the command's status what its output left in doubt."""
        self.release_errors()
        job, now = self._job, time.time()
        if not job.ranks:
            job.ranks[self._key.rank] = LoggedRank()
        for rank in job.ranks.values():
            rank.life.started = rank.life.started or self._began
            if not ending.reason:
                rank.life.suspicion = None
        lives = [rank.life for rank in job.ranks.values()]
        unfinished = [number for number, rank in job.ranks.items() if rank.life.state != catalog.COMPLETE]
        if ending.reason and unfinished and not any(life.suspicion or life.has_failed for life in lives):
            job.add(Record(time=now, ending=ending, rank=min(unfinished)), self._origin, now)
        job.settle(now, final=True)
        for life in lives:
            life.end(catalog.TERMINATED if ending.reason else ending.state, now, "")
        self._has_news = True
        self.publish()
        for file in self._files.values():
            file.close()

    def _samples(self, rank: LoggedRank) -> list[Sample]:
        if self._total_steps:
            # The user's total must not decide when the rank has ended, so it goes into a copy.
            rank = dataclasses.replace(rank, course=dataclasses.replace(rank.course, total_steps=self._total_steps))
        samples = samples_of(rank, self._gpu_memory_limit)
        if self._tokens_per_step:
            samples = _with_token_rate(samples, self._tokens_per_step)
        if limit := own_stall_limit():
            return [
                (metric, labels, limit if metric == catalog.STALL_LIMIT else one) for metric, labels, one in samples
            ]
        return samples

    def _apply(self, record: Record) -> None:
        record.time, self._has_news = time.time(), True
        self._job.add(record, self._origin, record.time)


def _with_token_rate(samples: list[Sample], tokens_per_step: int) -> list[Sample]:
    training = {"phase": catalog.TRAIN}
    for metric, labels, rate in samples:
        if (metric, labels) == (catalog.STEP_RATE, training) and isinstance(rate, (int, float)):
            others = [one for one in samples if (one[0], one[1].get("phase")) != (catalog.TOKEN_RATE, catalog.TRAIN)]
            return [*others, (catalog.TOKEN_RATE, training, rate * tokens_per_step)]
    return samples
