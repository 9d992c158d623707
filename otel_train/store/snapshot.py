"""One rank as its files showed it at one moment."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from otel_train import catalog
from otel_train.catalog import Metric
from otel_train.model.places import Frame
from otel_train.store.evidence import Evidence
from otel_train.store.formulas import Buckets
from otel_train.store.journal import JournalRow
from otel_train.store.layout import Labels
from otel_train.store.records import Attempt


class Snapshot(NamedTuple):
    attempt: Attempt
    state: str
    heartbeat: float  # wall time; for an ended rank, its end
    metrics: dict[str, Metric]
    samples: dict[tuple[str, Labels], float | Buckets]
    stack: tuple[Frame, ...] = ()  # of a rank that has made no progress for a while
    # The rank's latest training steps. Few readers want them, so they are worked out only on request.
    journal: Callable[..., list[JournalRow]] = lambda skipped=0: []
    # The rates as they stood at their last step. In `samples` they fall once the next step is overdue.
    last_rates: Callable[[], dict[tuple[str, Labels], float]] = dict
    evidence: Evidence = Evidence()
    journal_length: int = 0  # the rows that were ever written
    evaluations: Callable[[], list[JournalRow]] = list
    evaluation_count: int = 0
    peaks: Callable[[], list[JournalRow]] = list
    takes_additions: bool = False
    printed_revision: int = 0  # This rises with each change in what the job's output adds.

    @property
    def failure_labels(self) -> dict[str, str]:
        """The reason, type and message of the last failure, or nothing if there was none or it was a kill."""
        return next((dict(labels) for name, labels in self.samples if name == catalog.LAST_FAILURE_INFO.name), {})

    def value(self, metric: Metric, /, **labels: str) -> float | None:
        sample = self.samples.get((metric.name, tuple(sorted(labels.items()))))
        return sample if isinstance(sample, float) else None

    def put(self, metric: Metric, sample: float | Buckets, /, **labels: str) -> None:
        """Add a series that the rank has not written itself."""
        self.metrics.setdefault(metric.name, metric)
        self.samples[metric.name, tuple(sorted(labels.items()))] = sample
