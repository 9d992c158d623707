"""Reads one rank file into a snapshot. Uses `pread`, since a mapped file that is truncated raises SIGBUS."""

import functools
import math
import os
import struct
import time
from collections.abc import Sequence

from otel_train import catalog
from otel_train.catalog import Metric
from otel_train.model.endings import STOPPED_STATUSES
from otel_train.store import formulas, layout, locks, records, stacks
from otel_train.store.directory import LOCK_SUFFIX, RANK_SUFFIX, StateDirectory
from otel_train.store.evidence import Evidence, failure_digest, read_evidence
from otel_train.store.evidence_series import evidence_samples
from otel_train.store.exit_file import read_exit_status
from otel_train.store.formulas import Buckets, Moment
from otel_train.store.journal import EVALUATIONS, PEAKS, JournalPlace, read_rows
from otel_train.store.layout import DamagedFileError, Labels
from otel_train.store.printed import with_printed
from otel_train.store.records import Additions, Attempt, Series
from otel_train.store.snapshot import Snapshot

_READ_TRIES = 12
_SAME_MOMENT_SECONDS = 1.0
_SYSTEM_EXIT = ("type", "SystemExit")
_WATCHDOG_MESSAGES = {
    "collective_timeout": "NCCL's watchdog saw a collective time out, and then the process ended",
    "network": "NCCL's watchdog saw a connection to another rank fail, and then the process ended",
}


class NewerFormatError(Exception):
    """The file comes from a later release, whose format this one cannot know."""


class AbandonedError(FileNotFoundError):
    """The exporter that followed this rank's log is gone, which says nothing about the rank."""


def read_rank(directory: StateDirectory, stem: str, now: float) -> Snapshot:
    """The rank as it stands at the wall time `now`."""
    name = stem + RANK_SUFFIX
    while True:
        descriptor = directory.open_for_reading(name)
        try:
            snapshot = _read(directory, stem, descriptor, now)
            # A restart replaces the file and then its SIGTERM evidence, which we may have misread.
            if directory.holds(name, descriptor):
                return snapshot
        except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise DamagedFileError(f"its content is invalid ({error})") from error
        finally:
            os.close(descriptor)


def asked_to_stop(directory: StateDirectory, stem: str, ended_at: float) -> bool:
    sigterm_time = stacks.sigterm_time(directory, stem)
    return sigterm_time is not None and ended_at - sigterm_time < stacks.SIGTERM_GRACE_SECONDS


def _read(directory: StateDirectory, stem: str, descriptor: int, now: float) -> Snapshot:
    slot_bytes = _read_header(descriptor) * layout.SLOT_SIZE
    records_at = layout.HEADER.size + slot_bytes
    attempt = records.parse(os.pread(descriptor, 8192, records_at).partition(b"\n")[0])
    if not isinstance(attempt, Attempt) or attempt.key.stem != stem:
        raise DamagedFileError("it is not the file of the rank that its name says")

    # The lock comes first: a rank writes its final state and then lets go, so this order invents no kill.
    alive = locks.is_locked(directory, stem + LOCK_SUFFIX, 1 + attempt.number)
    slots = _read_slots(descriptor, slot_bytes, alive)
    heartbeat = slots[layout.HEARTBEAT] + slots[layout.CLOCK_OFFSET]
    if not 0 < heartbeat < 2**33 or slots[layout.STATE] not in range(len(catalog.STATES)):
        raise DamagedFileError("its state is invalid")
    state = catalog.STATES[int(slots[layout.STATE])]
    if state == catalog.RUNNING and not alive and attempt.from_log:
        raise AbandonedError
    if state == catalog.RUNNING and not alive:
        state = catalog.TERMINATED if asked_to_stop(directory, stem, heartbeat) else catalog.KILLED

    rates: list[Series] = []
    snapshot = Snapshot(attempt, state, heartbeat, {}, {}, last_rates=functools.partial(_last_rates, slots, rates))
    moment = Moment(slots, now - slots[layout.CLOCK_OFFSET], state != catalog.RUNNING)
    for line in _read_records(descriptor, records_at, int(slots[layout.RECORD_BYTES])):
        record = records.parse(line)
        if isinstance(record, Series):
            _add_sample(snapshot, record, moment)
            if record.formula == "rate" and record.metric in snapshot.metrics:
                rates.append(record)
        elif isinstance(record, Metric):
            snapshot.metrics[record.name] = record
        elif isinstance(record, JournalPlace):
            snapshot = _with_journal(snapshot, slots, record)
        elif isinstance(record, Additions):
            snapshot = snapshot._replace(takes_additions=slots[record.slot] == 1.0)
    if snapshot.takes_additions:
        snapshot = with_printed(directory, snapshot)
    if state == catalog.KILLED:
        snapshot = _with_watchdogs_reason(snapshot)
    if state != catalog.RUNNING and (status := read_exit_status(directory, attempt)) is not None:
        was_replaced = state == catalog.TERMINATED and read_evidence(directory, stem, attempt.number).was_replaced
        snapshot = _with_exit_status(snapshot, status, was_replaced)
    add_state(snapshot)
    has_recorded_end = catalog.STATES[int(slots[layout.STATE])] != catalog.RUNNING
    evidence = _evidence(directory, snapshot, has_recorded_end)
    snapshot = snapshot._replace(evidence=evidence)
    progress = snapshot.value(catalog.LAST_PROGRESS_TIME)
    if state == catalog.RUNNING and progress is not None and now - progress > stacks.SILENCE_SECONDS:
        sample = evidence.silence
        # The stack file is newer than the sample if the rank is frozen, and has answered a signal.
        stack = stacks.read_stack(directory, stem, sample.sampled if sample else progress)
        snapshot = snapshot._replace(stack=stack or (sample.stack if sample else ()))
    for metric, labels, number in list(evidence_samples(directory, snapshot, now)):
        snapshot.put(metric, number, **labels)
    return snapshot


def _evidence(directory: StateDirectory, rank: Snapshot, has_recorded_end: bool) -> Evidence:
    """Return the rank's evidence with what it could not add itself, and without what has been overtaken."""
    stem = rank.attempt.key.stem
    evidence = read_evidence(directory, stem, rank.attempt.number)
    if evidence.failure_stack:
        details = rank.failure_labels
        if evidence.failure_digest != failure_digest(details.get("type", ""), details.get("message", "")):
            evidence = evidence._replace(failure_stack=())
    times = [evidence.sigterm_time]
    if rank.state != catalog.RUNNING and not rank.attempt.from_log:
        times.append(stacks.sigterm_time(directory, stem))
    # The runs of one process share the file, so it may tell of a SIGTERM that came after this one had ended.
    latest = rank.heartbeat + _SAME_MOMENT_SECONDS if has_recorded_end else math.inf
    first = next((one for one in times if one and rank.heartbeat - stacks.SIGTERM_GRACE_SECONDS < one <= latest), None)
    if first or evidence.sigterm_time:
        stack = stacks.read_sigterm_stack(directory, stem) if first else ()
        evidence = evidence._replace(sigterm_time=first, sigterm_stack=stack)
    # Only the next heartbeat takes a sample back, and the rank may have died or frozen before that.
    if (sample := evidence.silence) and not has_recorded_end and not (first and stacks.was_taken_at(sample, first)):
        progress = rank.value(catalog.LAST_PROGRESS_TIME)
        if progress is not None and progress > sample.began + _SAME_MOMENT_SECONDS:
            evidence = evidence._replace(silence=None)
    return evidence


def _with_journal(rank: Snapshot, slots: Sequence[float], place: JournalPlace) -> Snapshot:
    """A damaged journal reads as empty, since the rank's series are good without it."""
    if not (place.slot + place.rows * len(place.columns) < len(slots) and 0 <= slots[place.slot] < 2**53):
        return rank
    rows, count = functools.partial(read_rows, slots, place), int(slots[place.slot])
    if place.kind == PEAKS.kind:
        return rank._replace(peaks=rows)
    if place.kind == EVALUATIONS.kind:
        return rank._replace(evaluations=rows, evaluation_count=count)
    return rank._replace(journal=rows, journal_length=count)


def _with_watchdogs_reason(snapshot: Snapshot) -> Snapshot:
    """NCCL's watchdog aborts the process from C++, which looks like a kill unless the rank saw its error first."""
    for reason, message in _WATCHDOG_MESSAGES.items():
        if snapshot.value(catalog.COLLECTIVE_ERROR, reason=reason) is not None:
            _add_failure(snapshot, reason, message)
            return snapshot._replace(state=catalog.FAILED)
    return snapshot


def _with_exit_status(snapshot: Snapshot, status: int, was_replaced: bool) -> Snapshot:
    """The process's real status decides over what the rank could tell from inside."""
    if snapshot.state == catalog.KILLED:  # A process that leaves a status has exited, although its rank saw no end.
        snapshot = snapshot._replace(state=catalog.COMPLETE)
    if status in STOPPED_STATUSES and (snapshot.state == catalog.COMPLETE or was_replaced):
        return snapshot._replace(state=catalog.TERMINATED)
    if status and (snapshot.state == catalog.COMPLETE or was_replaced):
        message = f"Exit status {status}" if status > 0 else f"Signal {-status}"
        _add_failure(snapshot, "exception", message)
        return snapshot._replace(state=catalog.FAILED)
    exits = [key for key in snapshot.samples if key[0] == catalog.LAST_FAILURE_INFO.name and _SYSTEM_EXIT in key[1]]
    if status == 0 and snapshot.state == catalog.FAILED and exits:
        # The script caught the SystemExit that the rank took for its end.
        reason = dict(exits[0][1])["reason"]
        count = snapshot.value(catalog.FAILURES, reason=reason) or 0.0
        snapshot.put(catalog.FAILURES, max(count - 1, 0.0), reason=reason)
        del snapshot.samples[exits[0]], snapshot.samples[catalog.LAST_FAILURE_TIME.name, (("reason", reason),)]
        return snapshot._replace(state=catalog.COMPLETE)
    return snapshot


def _read_header(descriptor: int) -> int:
    try:
        magic, version, slot_count = layout.HEADER.unpack(os.pread(descriptor, layout.HEADER.size, 0))
    except struct.error:
        raise DamagedFileError("it is cut short") from None
    if magic != layout.MAGIC or version == 0:
        raise DamagedFileError("it is not a rank file")
    if version > layout.VERSION:
        raise NewerFormatError(f"it has format {version}. Upgrade otel-train where the exporter runs")
    if slot_count * layout.SLOT_SIZE > layout.MAX_FILE_BYTES:
        raise DamagedFileError("its header is invalid")
    return int(slot_count)


def _read_slots(descriptor: int, size: int, alive: bool) -> Sequence[float]:
    """The slots between two updates, so that a sum and its count belong together."""
    image = os.pread(descriptor, size, layout.HEADER.size)
    for tries in range(_READ_TRIES if alive else 0):
        earlier, image = image, os.pread(descriptor, size, layout.HEADER.size)
        if image == earlier and not memoryview(image).cast("d")[layout.BUSY]:
            break
        if tries:
            time.sleep(0.001)
    if len(image) < size:
        raise DamagedFileError("it is cut short")
    return memoryview(image).cast("d")


def _last_rates(slots: Sequence[float], rates: list[Series]) -> dict[tuple[str, Labels], float]:
    nothing_overdue = Moment(slots, now=0.0, ended=False)
    found = {(one.metric, one.labels): formulas.rate(nothing_overdue, *one.slots) for one in rates}
    return {key: rate for key, rate in found.items() if rate is not None}


def _read_records(descriptor: int, offset: int, size: int) -> list[bytes]:
    if not 0 < size <= layout.MAX_FILE_BYTES:
        raise DamagedFileError("its records are missing")
    text = os.pread(descriptor, size, offset)
    if len(text) < size:
        raise DamagedFileError("it is cut short")
    return text.splitlines()


def _add_sample(snapshot: Snapshot, series: Series, moment: Moment) -> None:
    formula, metric = formulas.BY_NAME.get(series.formula), snapshot.metrics.get(series.metric)
    if formula is None or metric is None:
        return  # from a later release; the rest of the file is still good
    sample = formula(moment, *series.slots)
    if sample is None:
        return
    bucket_count = len(sample.counts) if isinstance(sample, Buckets) else 0
    if bucket_count != (len(metric.bounds) + 1 if metric.kind == catalog.HISTOGRAM else 0):
        raise DamagedFileError(f"a series does not fit {metric.name}")
    snapshot.samples[series.metric, series.labels] = sample


def add_state(snapshot: Snapshot) -> None:
    """Add the series that the rank could not write itself, because it may have died without warning."""
    for state in catalog.STATES:
        snapshot.put(catalog.RANK_STATE, float(state == snapshot.state), state=state)
    snapshot.put(catalog.HEARTBEAT_TIME, snapshot.heartbeat)
    if snapshot.state == catalog.KILLED and not snapshot.attempt.from_log:
        _add_failure(snapshot, catalog.KILLED, None)


def _add_failure(snapshot: Snapshot, reason: str, message: str | None) -> None:
    snapshot.put(catalog.FAILURES, (snapshot.value(catalog.FAILURES, reason=reason) or 0.0) + 1, reason=reason)
    snapshot.put(catalog.LAST_FAILURE_TIME, snapshot.heartbeat, reason=reason)
    for key in [key for key in snapshot.samples if key[0] == catalog.LAST_FAILURE_INFO.name]:
        del snapshot.samples[key]
    if message:
        snapshot.put(catalog.LAST_FAILURE_INFO, 1.0, message=message, reason=reason, type="")
