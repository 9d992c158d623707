"""The rank files that the launcher writes itself. Their counts go on from earlier launches of the same run."""

from __future__ import annotations

import contextlib

from otel_train import catalog
from otel_train.logs.rank_file import RankFile
from otel_train.logs.ranks.samples import Sample
from otel_train.model.endings import Ending
from otel_train.store.directory import StateDirectory
from otel_train.store.evidence import NO_EVIDENCE, Evidence
from otel_train.store.formulas import Buckets
from otel_train.store.layout import DamagedFileError, RankKey
from otel_train.store.reader import NewerFormatError, read_rank
from otel_train.store.snapshot import Snapshot
from otel_train.store.writer import RankWriter


class ContinuedFile(RankFile):
    """The file of a rank's next attempt."""

    def __init__(self, directory: StateDirectory, key: RankKey, now: float) -> None:
        super().__init__(directory, key, now)
        self.previous = _ended_attempt(directory, key, now)
        if self.previous:
            self._start_attempt(self.previous, self.previous.attempt.number + 1)

    def update(self, state: str, heartbeat: float, samples: list[Sample], evidence: Evidence = NO_EVIDENCE) -> None:
        if self.previous and not evidence.failure_stack:
            earlier = self.previous.evidence
            evidence = evidence._replace(failure_stack=earlier.failure_stack, failure_digest=earlier.failure_digest)
        super().update(state, heartbeat, _continued(self.previous, samples) if self.previous else samples, evidence)

    def withdraw(self) -> None:
        """Take this attempt back. The earlier ones' counts stay, for whoever records the rank next."""
        if self.previous and self._claim:
            earlier = self.previous
            samples = [(earlier.metrics[name], dict(labels), one) for (name, labels), one in earlier.samples.items()]
            self._start_attempt(earlier, earlier.attempt.number)
            with contextlib.suppress(OSError):
                super().update(earlier.state, earlier.heartbeat, samples, earlier.evidence)
            self.close()
        else:
            self.remove()

    def close(self) -> None:
        """Leave the file as it stands, so that the next launch can claim it while this one lingers."""
        self._writer.withdraw()
        self._release()

    def _start_attempt(self, previous: Snapshot, number: int) -> None:
        before = previous._replace(attempt=previous.attempt._replace(number=number - 1), samples={})
        self._writer.withdraw()
        self._writer, self._shown = RankWriter(self._key, self._since, before, from_log=True), set()


def record_command_end(directory: StateDirectory, run: RankKey, ending: Ending, now: float) -> str:
    """Record the failure of a command whose ranks are complete, or that an earlier such failure is over.

    Returns the path that the record's files have, if there are any, without their suffixes.
    """
    key = run._replace(rank=catalog.COMMAND_RANK)
    file = ContinuedFile(directory, key, now)
    if ending.reason:
        reason = {"reason": "exception"}
        samples: list[Sample] = [
            (catalog.FAILURES, reason, 1.0),
            (catalog.LAST_FAILURE_TIME, reason, now),
            (catalog.LAST_FAILURE_INFO, {**reason, "type": "CommandFailed", "message": ending.message}, 1.0),
        ]
        file.update(catalog.FAILED, now, samples)
    elif file.previous:
        file.update(ending.state, now, [])
    file.close()
    return directory.file(key.stem)


def _ended_attempt(directory: StateDirectory, key: RankKey, now: float) -> Snapshot | None:
    with contextlib.suppress(OSError, DamagedFileError, NewerFormatError):
        if (rank := read_rank(directory, key.stem, now)).state != catalog.RUNNING:
            return rank
    return None


def _continued(previous: Snapshot, samples: list[Sample]) -> list[Sample]:
    """Add an attempt's samples to those that survive a restart."""
    has_failed_again = any(metric == catalog.LAST_FAILURE_INFO for metric, _, _ in samples)
    merged: dict[object, Sample] = {}
    for (name, labels), value in previous.samples.items():
        metric = catalog.METRICS.get(name)
        is_replaced = has_failed_again and metric == catalog.LAST_FAILURE_INFO
        if metric and metric.survives_restart and not is_replaced:
            merged[name, labels] = (metric, dict(labels), value)
    for metric, own_labels, value in samples:
        series = (metric.name, tuple(sorted(own_labels.items())))
        if series in merged and metric.kind != catalog.GAUGE:
            value = _sum(merged[series][2], value)
            if metric == catalog.RESTARTS:
                value = _sum(value, 1.0)
        elif series in merged and metric == catalog.FIRST_NONFINITE_STEP:
            continue
        merged[series] = (metric, own_labels, value)
    return list(merged.values())


def _sum(earlier: float | Buckets, later: float | Buckets) -> float | Buckets:
    if not isinstance(earlier, Buckets) and not isinstance(later, Buckets):
        return earlier + later
    if isinstance(earlier, Buckets) and isinstance(later, Buckets) and len(earlier.counts) == len(later.counts):
        return Buckets(tuple(map(sum, zip(earlier.counts, later.counts, strict=True))), earlier.sum + later.sum)
    return later
