"""Keeps a logged rank's file in the state directory, where every reader finds it like any other."""

from __future__ import annotations

import contextlib
import errno

from otel_train import catalog
from otel_train.logs.ranks.samples import Sample
from otel_train.store.claim import Claim
from otel_train.store.directory import EVIDENCE_SUFFIX, LOCK_SUFFIX, RANK_SUFFIX, StateDirectory
from otel_train.store.evidence import NO_EVIDENCE, Evidence, write_evidence
from otel_train.store.formulas import Buckets
from otel_train.store.layout import BUSY, HEARTBEAT, STATE, UNSET, RankKey
from otel_train.store.writer import RankWriter


class RankFile:
    def __init__(self, directory: StateDirectory, key: RankKey, since: float) -> None:
        self._directory = directory
        self._key = key
        self._since = since
        self._claim: Claim | None = None
        self._writer = RankWriter(key, since, from_log=True)
        self._shown: set[int] = set()
        self._evidence: Evidence | None = None  # as it was last written

    def beat(self, heartbeat: float) -> bool:
        """False if the file is not in place, and needs an `update`."""
        self._writer.slots[HEARTBEAT] = heartbeat
        return bool(self._claim and self._claim.renew() and self._writer.is_published(self._directory))

    def update(self, state: str, heartbeat: float, samples: list[Sample], evidence: Evidence = NO_EVIDENCE) -> None:
        self._store(state, samples)
        if self._writer.full:  # of names that are no longer in use
            self._writer.withdraw()
            self._writer, self._shown = RankWriter(self._key, self._since, from_log=True), set()
            self._store(state, samples)
        if not self.beat(heartbeat):
            self._release()
            self._claim = Claim.take(self._directory, self._key)
            if self._claim is None:
                raise OSError(errno.EBUSY, f"Another process records rank {self._key.rank} of {self._key.run!r}")
            self._claim.publish(self._writer)
            self._evidence = None
        self._writer.free_descriptor()
        if evidence != self._evidence:
            write_evidence(self._directory, self._key.stem, evidence._replace(attempt=self._writer.attempt.number))
            self._evidence = evidence

    def remove(self) -> None:
        self._writer.withdraw()
        if self._claim:
            with contextlib.suppress(OSError):
                for suffix in (RANK_SUFFIX, EVIDENCE_SUFFIX, LOCK_SUFFIX):
                    self._directory.remove(self._key.stem + suffix)
        self._release()

    def _store(self, state: str, samples: list[Sample]) -> None:
        writer, slots = self._writer, self._writer.slots
        stored: dict[int, float] = {}
        for metric, labels, value in samples:
            numbers = (*value.counts, value.sum) if isinstance(value, Buckets) else (value,)
            stored.update(enumerate(map(float, numbers), writer.series(metric, labels)))
        slots[BUSY] = 1.0
        for slot in self._shown - stored.keys():
            slots[slot] = UNSET
        for slot, number in stored.items():
            slots[slot] = number
        slots[STATE] = float(catalog.STATES.index(state))
        slots[BUSY] = 0.0
        self._shown = set(stored)

    def _release(self) -> None:
        if self._claim:
            self._claim.release()
            self._claim = None
