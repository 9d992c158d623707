"""Writes one rank's series.

Callers ask for slots once and then store to `writer.slots[index]` directly. An aligned store through that
view is never seen half done. The slots live in private memory until the file is published and after it is
withdrawn, so recording works the same with no directory at all. Callers serialise their calls.
"""

from __future__ import annotations

import errno
import os

from otel_train import catalog
from otel_train.catalog import Metric
from otel_train.model.warnings import pass_on_if_scripts_own
from otel_train.store import layout, records
from otel_train.store.directory import DRAFT_SUFFIX, RANK_SUFFIX, StateDirectory
from otel_train.store.formulas import Buckets
from otel_train.store.journal import PLACES
from otel_train.store.layout import UNSET, Labels, RankKey
from otel_train.store.open_file import OpenFile
from otel_train.store.records import Attempt, Series
from otel_train.store.snapshot import Snapshot

_RECORDS_AT = layout.HEADER.size + layout.SLOT_COUNT * layout.SLOT_SIZE
# The last slots take whatever no longer fits. No series points at them.
_OVERFLOW_SLOT = layout.SERIES_SLOTS - 64


class RankWriter:
    def __init__(
        self, key: RankKey, wall_time: float, previous: Snapshot | None = None, *, from_log: bool = False
    ) -> None:
        number, since = (previous.attempt.number + 1, previous.attempt.counting_since) if previous else (0, wall_time)
        self.attempt = Attempt(key, number, since, from_log)
        self.slots = memoryview(bytearray(layout.SLOT_COUNT * layout.SLOT_SIZE)).cast("d")
        self.full = False
        self._file: OpenFile | None = None
        self._next_slot = layout.FIRST_FREE_SLOT
        journals = () if from_log else PLACES
        self._records = bytearray(self.attempt.encode() + b"".join(map(records.encode_journal, journals)))
        self._metrics: dict[str, Metric] = {}
        self._series: dict[tuple[str, Labels], Series] = {}
        if previous:
            self._continue_from(previous)

    def allocate(self, count: int = 1, initial: float = 0.0) -> int:
        """The index of the first of `count` new slots."""
        first = self._next_slot
        if first + count > _OVERFLOW_SLOT:
            self.full = True
            return _OVERFLOW_SLOT
        self._next_slot += count
        for slot in range(first, first + count):
            self.slots[slot] = float(initial)
        return first

    def series(self, metric: Metric, labels: dict[str, str] | None = None) -> int:
        """The first slot of a stored series. Gauges start with no value, and the other kinds at 0."""
        if known := self._series.get((metric.name, _sorted(labels))):
            return known.slots[0]
        if metric.kind == catalog.HISTOGRAM:
            first = self.allocate(len(metric.bounds) + 2)
            self.derive(metric, labels, "buckets", first, first + len(metric.bounds) + 1)
        else:
            first = self.allocate(initial=UNSET if metric.kind == catalog.GAUGE else 0.0)
            self.derive(metric, labels, "value", first)
        return first

    def derive(self, metric: Metric, labels: dict[str, str] | None, formula: str, *slots: int) -> None:
        """Declare a series that the reader computes from these slots with one of `formulas.BY_NAME`."""
        if _OVERFLOW_SLOT in slots:
            return
        if metric.name not in self._metrics:
            self._metrics[metric.name] = metric
            self._records += records.encode_metric(metric)
        series = Series(metric.name, _sorted(labels), formula, slots)
        self._series[series.metric, series.labels] = series
        self._records += series.encode()
        self.flush()

    def invite_additions(self, slot: int) -> None:
        """Tell readers to add figures from the job's output for as long as this slot is 1."""
        self.slots[slot] = 1.0
        self._records += records.Additions(slot).encode()
        self.flush()

    def clear(self, metric: Metric) -> None:
        """Take the value from every series of a stored gauge."""
        for series in self._series.values():
            if series.metric == metric.name:
                self.slots[series.slots[0]] = UNSET

    def flush(self) -> bool:
        """Write the records that the file lacks. False on a full disk; they are kept for the next try."""
        written = int(self.slots[layout.RECORD_BYTES])
        if self._file is not None and written < len(self._records):
            try:
                _write_all(self._file, self._records[written:], _RECORDS_AT + written)
            except OSError as error:
                pass_on_if_scripts_own(error)
                return False
            self.slots[layout.RECORD_BYTES] = float(len(self._records))
        return True

    def publish(self, directory: StateDirectory) -> None:
        """Put the file in place, whole or not at all, and map its slots."""
        self.withdraw()
        self.slots[layout.RECORD_BYTES] = float(len(self._records))
        stem = self.attempt.key.stem
        header = layout.HEADER.pack(layout.MAGIC, layout.VERSION, layout.SLOT_COUNT)
        directory.remove(stem + DRAFT_SUFFIX)
        file = OpenFile(directory, stem + DRAFT_SUFFIX, os.O_EXCL)
        try:
            # Writing every byte reserves the blocks. A store to a mapped hole on a full tmpfs is a SIGBUS.
            image = header + self.slots.tobytes() + self._records.ljust(layout.RESERVED_RECORD_BYTES, b"\0")
            _write_all(file, image, 0)
            mapped = file.map(_RECORDS_AT)
            file.rename(stem + RANK_SUFFIX)
        except BaseException:
            file.close()
            directory.remove(stem + DRAFT_SUFFIX)
            raise
        self._file = file
        self.slots = memoryview(mapped)[layout.HEADER.size :].cast("d")

    def free_descriptor(self) -> None:
        """Close the file until a new series needs it. The slots stay mapped."""
        if self._file is not None:
            self._file.close()

    def is_published(self, directory: StateDirectory) -> bool:
        return self._file is not None and self._file.is_in(directory)

    def withdraw(self) -> None:
        """Leave the file as it stands, and go on in private memory."""
        if self._file is not None:
            # The mapping goes with its last view, so a store that is under way stays valid.
            self.slots = memoryview(bytearray(self.slots)).cast("d")
            self._file.close()
            self._file = None

    def _continue_from(self, previous: Snapshot) -> None:
        for (name, labels), sample in previous.samples.items():
            metric = previous.metrics[name]
            ours = catalog.METRICS.get(name, metric)
            same_shape = (ours.kind, ours.bounds) == (metric.kind, metric.bounds)
            # Names that differ with every attempt must not crowd out this attempt's own series.
            if metric.survives_restart and same_shape and self._next_slot < layout.SERIES_SLOTS // 4:
                first = self.series(ours, dict(labels))
                numbers = (*sample.counts, sample.sum) if isinstance(sample, Buckets) else (sample,)
                for offset, number in enumerate(numbers):
                    self.slots[first + offset] = float(number)


def _sorted(labels: dict[str, str] | None) -> Labels:
    return tuple(sorted(labels.items())) if labels else ()


def _write_all(file: OpenFile, content: bytes | bytearray, offset: int) -> None:
    if os.pwrite(file.descriptor(), content, offset) < len(content):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
