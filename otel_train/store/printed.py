"""What the launcher has read of a rank in the job's output. It is kept beside the rank's file, and added on reading.

So it also reaches a rank that has ended, and the rank's own figures can overrule it at any time.
"""

from __future__ import annotations

import json
from typing import NamedTuple

from otel_train import catalog
from otel_train.model import roles, sources
from otel_train.model.nonfinite import FINITE_LOSSES_THAT_END_A_BOUT, onset_step
from otel_train.model.sources import Figure
from otel_train.model.text import as_label
from otel_train.model.warnings import suppress_ours
from otel_train.store.directory import PRINTED_SUFFIX, StateDirectory
from otel_train.store.journal import JournalRow
from otel_train.store.layout import MAX_FILE_BYTES
from otel_train.store.records import Attempt
from otel_train.store.snapshot import Snapshot

_ROLES = {metric.name: role for role, metric in sources.METRICS.items()}


class NonFinite(NamedTuple):
    """The printed losses of one phase that were NaN or infinite."""

    losses: float
    first_step: float
    onset_step: float
    last_step: float
    last_time: float


class Progress(NamedTuple):
    ratio: float
    last_step: float | None  # the rank's step at which training will end, if that can be told
    is_in_step: bool = False  # the printed steps are the rank's, so that the ratio follows from `last_step`
    is_last_epoch: bool = False


class Printed(NamedTuple):
    revision: int
    figures: list[tuple[Figure, float]]
    evaluations: list[tuple[float, float, float]]  # the time, step and loss of the latest ones
    evaluation_count: int
    nonfinite: dict[str, NonFinite]  # by phase
    progress: Progress | None


def write_printed(directory: StateDirectory, attempt: Attempt, printed: Printed) -> None:
    document = {"attempt": attempt.number, "since": attempt.counting_since, **printed._asdict()}
    directory.replace(attempt.key.stem + PRINTED_SUFFIX, json.dumps(document))


def with_printed(directory: StateDirectory, rank: Snapshot) -> Snapshot:
    """Return the rank with those printed figures that it lacks."""
    printed = _read(directory, rank.attempt)
    if printed is None:
        return rank
    given = {_figure(name, dict(labels)) for name, labels in rank.samples if name in _ROLES}
    for figure, number in printed.figures:
        if not sources.is_lacking(figure, given):
            continue
        rank.put(sources.METRICS[figure.role], number, **figure.labels)
        if figure.role == roles.LOSS and figure.phase in printed.nonfinite:
            _add_nonfinite(rank, figure.phase, printed.nonfinite[figure.phase])
        if figure == Figure(roles.LOSS, catalog.EVAL):
            rows = [JournalRow(at, step, None, loss, None, None, None, None) for at, step, loss in printed.evaluations]
            rank = rank._replace(evaluations=rows.copy, evaluation_count=printed.evaluation_count)
    if printed.progress and rank.value(catalog.PROGRESS) is None:
        _add_progress(rank, printed.progress)
    return rank._replace(printed_revision=printed.revision)


def _read(directory: StateDirectory, attempt: Attempt) -> Printed | None:
    """A damaged file reads as none, since the rank's series are good without it."""
    with suppress_ours(OSError, ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        with open(directory.open_for_reading(attempt.key.stem + PRINTED_SUFFIX), "rb") as file:
            saved = json.loads(file.read(MAX_FILE_BYTES))
        if (saved["attempt"], saved["since"]) != (attempt.number, attempt.counting_since):
            return None
        progress = None
        if saved["progress"]:
            ratio, last_step, is_in_step, is_last_epoch = saved["progress"]
            progress = Progress(float(ratio), float(last_step or 0) or None, bool(is_in_step), bool(is_last_epoch))
        return Printed(
            int(saved["revision"]),
            [
                (Figure(role, as_label(phase), as_label(name)), float(number))
                for (role, phase, name), number in saved["figures"]
                if role in sources.METRICS
            ],
            [(float(time), float(step), float(loss)) for time, step, loss in saved["evaluations"]],
            int(saved["evaluation_count"]),
            {phase: NonFinite(*map(float, numbers)) for phase, numbers in saved["nonfinite"].items()},
            progress,
        )
    return None


def _add_nonfinite(rank: Snapshot, phase: str, printed: NonFinite) -> None:
    earlier = rank.value(catalog.NONFINITE_LOSSES, phase=phase) or 0.0
    rank.put(catalog.NONFINITE_LOSSES, earlier + printed.losses, phase=phase)
    first, onset = rank.value(catalog.FIRST_NONFINITE_STEP), rank.value(catalog.NONFINITE_ONSET_STEP)
    last, last_time = rank.value(catalog.LAST_NONFINITE_STEP), rank.value(catalog.LAST_NONFINITE_TIME)
    if first is None or (printed.first_step < first and not rank.attempt.number):
        rank.put(catalog.FIRST_NONFINITE_STEP, printed.first_step)
    if last_time is None or last_time < printed.last_time:
        if onset is None or last is None or not onset <= printed.onset_step <= last + FINITE_LOSSES_THAT_END_A_BOUT:
            rank.put(catalog.NONFINITE_ONSET_STEP, onset_step(phase, printed.onset_step))
        rank.put(catalog.LAST_NONFINITE_STEP, printed.last_step)
        rank.put(catalog.LAST_NONFINITE_TIME, printed.last_time)


def _add_progress(rank: Snapshot, progress: Progress) -> None:
    step, last_step, ratio = rank.value(catalog.STEP) or 0.0, progress.last_step, progress.ratio
    if progress.is_in_step and last_step:
        ratio = step / last_step
    elif progress.is_last_epoch and rank.state == catalog.COMPLETE:
        ratio = 1.0
    rank.put(catalog.PROGRESS, min(ratio, 1.0))
    rate = rank.value(catalog.STEP_RATE, phase=catalog.TRAIN)
    if ratio >= 1.0:
        rank.put(catalog.ETA, 0.0)
    elif last_step and step < last_step and rate and rank.state == catalog.RUNNING:
        rank.put(catalog.ETA, (last_step - step) / rate)


def _figure(metric: str, labels: dict[str, str]) -> Figure:
    return Figure(_ROLES[metric], labels.get("phase", catalog.TRAIN), labels.get("name", ""))
