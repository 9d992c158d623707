"""The series that carry a rank's evidence to the alert rules, which then only have to compare ranks.

A healthy rank has none, unless it mutes something. No label holds what changes from one scrape to the next.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator

from otel_train import catalog
from otel_train.catalog import Metric
from otel_train.model import thresholds
from otel_train.model.causes import CONSEQUENCES
from otel_train.model.places import place_of
from otel_train.model.stall_limit import SHORTEST_STALL_LIMIT, STALL_FACTOR, UNKNOWN_STAGE_STALL_LIMIT
from otel_train.model.text import as_label, error_text, shorten
from otel_train.store import activity
from otel_train.store.directory import RANK_SUFFIX, StateDirectory
from otel_train.store.evidence import RENDEZVOUS, Collective, Silence
from otel_train.store.snapshot import Snapshot

Sample = tuple[Metric, dict[str, str], float]

_LONGEST_LABEL = 300
_MAX_ABSENT = 64


def evidence_samples(directory: StateDirectory, rank: Snapshot, now: float) -> Iterator[Sample]:
    evidence = rank.evidence
    for kind in evidence.muted:
        yield _sample(catalog.MUTED, 1.0, kind=kind)
    if rank.state == catalog.RUNNING and now - rank.heartbeat > thresholds.STALE_HEARTBEAT:
        yield _sample(catalog.SILENCE_TIME, now, activity=activity.FROZEN, where=place_of(rank.stack))
    elif evidence.silence and rank.state != catalog.COMPLETE and _is_unusual(rank, evidence.silence):
        yield from _of_silence(directory, rank, evidence.silence)
    if evidence.failure_stack and (failure := rank.failure_labels):
        time = rank.value(catalog.LAST_FAILURE_TIME, reason=failure.get("reason", ""))
        if time and (where := place_of(evidence.failure_stack)):
            yield _sample(catalog.FAILURE_PLACE_TIME, time, where=where)
    if cell := evidence.cell_error:
        error = error_text(cell.type, cell.message)
        yield _sample(catalog.CELL_ERROR_TIME, cell.time, error=error, where=place_of(cell.stack))
    if evidence.sigterm_time:
        where = place_of(evidence.sigterm_stack)
        yield _sample(catalog.SIGTERM_TIME, evidence.sigterm_time, where=where, has_job_failed=evidence.has_job_failed)
    yield from _of_nonfinite_losses(rank)
    if origin := evidence.nan_origin:
        last_time = max(origin.time, rank.value(catalog.LAST_NONFINITE_TIME) or 0.0)
        if rank.heartbeat - last_time < thresholds.EVENT_MEMORY:
            yield _sample(
                catalog.NONFINITE_ORIGIN_TIME,
                origin.time,
                source=origin.source,
                module=origin.module,
                operation=origin.operation,
                where=place_of(origin.stack),
            )
    if (saves := evidence.failed_saves) and saves.last.reason not in CONSEQUENCES:
        ended_by = rank.failure_labels.get("type") if rank.state == catalog.FAILED else None
        if not activity.has_save_ended_rank(saves, ended_by, rank.value(catalog.LAST_PROGRESS_TIME)):
            error = error_text(saves.last.type, saves.last.message)
            yield _sample(catalog.FAILED_SAVES, saves.in_a_row, error=error, where=place_of(saves.last.stack))


def _of_nonfinite_losses(rank: Snapshot) -> Iterator[Sample]:
    for (name, labels), count in rank.samples.items():
        if (
            name == catalog.NONFINITE_LOSSES.name
            and count
            and (loss := rank.value(catalog.LOSS, **dict(labels))) is not None
        ):
            yield catalog.LOSS_NONFINITE, dict(labels), float(not math.isfinite(loss))


def _is_unusual(rank: Snapshot, silence: Silence) -> bool:
    """Whether the silence is longer than the rank's usual gaps, so that slow steps make no series."""
    limit = rank.value(catalog.STALL_LIMIT) or UNKNOWN_STAGE_STALL_LIMIT
    usual = (SHORTEST_STALL_LIMIT if limit == UNKNOWN_STAGE_STALL_LIMIT else limit) / STALL_FACTOR
    return silence.sampled - silence.began >= min(usual, SHORTEST_STALL_LIMIT)


def _of_silence(directory: StateDirectory, rank: Snapshot, silence: Silence) -> Iterator[Sample]:
    has_followed = rank.state == catalog.FAILED and rank.failure_labels.get("reason") in CONSEQUENCES
    doing = activity.WAITING if has_followed else activity.activity_of(silence)
    error = silence.handling if doing == activity.RAISING else None
    wait = silence.collective if doing == activity.WAITING else None
    yield _sample(
        catalog.SILENCE_TIME,
        silence.sampled,
        activity=doing,
        # A busy rank is on another line at each scrape.
        where=None if doing == activity.BUSY else place_of(activity.telling_stack(silence, doing)),
        error=error and error_text(error.type, error.message),
        operation=wait and wait.operation,
        group=wait and wait.group,
        call=wait and _call(wait),
        can_tell_waits=silence.can_tell_waits,
        has_left_loop=silence.has_left_loop or silence.is_exiting,
        has_own_limit=rank.evidence.has_own_stall_limit,
    )
    if doing == activity.WAITING and not rank.value(catalog.STEPS, phase=catalog.TRAIN):
        for number in _absent(directory, rank, silence)[:_MAX_ABSENT]:
            yield _sample(catalog.ABSENT_PEER_TIME, silence.sampled, peer=str(number))
    # The probe that writes these knows nothing of a wait for the process group to form.
    if wait and rank.state == catalog.RUNNING and not rank.value(catalog.COLLECTIVE_WAIT):
        yield _sample(catalog.COLLECTIVE_WAIT, max(silence.sampled - wait.since, 0.0))
        if wait.timeout:
            yield _sample(catalog.COLLECTIVE_TIMEOUT, wait.timeout)


def _call(wait: Collective) -> str | None:
    """Return what tells this call from another of its operation. Its number would make a new series for each wait."""
    return wait.shape if wait.sequence is not None or wait.operation == RENDEZVOUS else place_of(wait.stack)


def _absent(directory: StateDirectory, rank: Snapshot, silence: Silence) -> list[int]:
    files = {number: rank.attempt.key._replace(rank=number).stem + RANK_SUFFIX for number in silence.local_ranks}
    absent = [number for number, name in files.items() if not os.path.lexists(directory.file(name))]
    # A script may make its Run on rank 0 alone, and then the lack of the others means nothing.
    return absent if silence.is_launched or len(files) - len(absent) > 1 else []


def _sample(metric: Metric, value: float, **labels: str | bool | None) -> Sample:
    """A label that is unknown or false is left out."""
    texts = {name: "true" if text is True else text for name, text in labels.items() if text}
    return metric, {name: shorten(as_label(text), _LONGEST_LABEL) for name, text in texts.items()}, float(value)
