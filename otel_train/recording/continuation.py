"""Lets a process go on with a rank that another has completed, as when Lightning spawns anew for `test`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from otel_train import catalog
from otel_train.recording.series.steps import StepRecorder
from otel_train.store.layout import UNSET
from otel_train.store.snapshot import Snapshot
from otel_train.store.writer import RankWriter

_KEPT_GAUGES = (
    *(catalog.STEP, catalog.EPOCH, catalog.PROGRESS, catalog.LEARNING_RATE, catalog.GRADIENT_NORM),
    *(catalog.LOSS, catalog.LOSS_AVERAGE, catalog.LOSS_MAX, catalog.VALUE),
)

# Whether the work that is under way trains, while a framework has told us.
_work: list[bool] = []


@contextlib.contextmanager
def expected(*, trains: bool) -> Iterator[None]:
    """Have a run that begins within the block go on with its completed rank, unless both of them train."""
    _work.append(trains)
    try:
        yield
    finally:
        _work.pop()


def goes_on_with(previous: Snapshot) -> bool:
    if not _work or previous.state != catalog.COMPLETE or previous.attempt.from_log:
        return False
    return not (_work[-1] and previous.value(catalog.STEPS, phase=catalog.TRAIN))


def writer_after(previous: Snapshot, wall_time: float) -> RankWriter:
    """Return a writer for the same attempt, with the figures that it had reached."""
    before = previous._replace(attempt=previous.attempt._replace(number=previous.attempt.number - 1))
    writer = RankWriter(previous.attempt.key, wall_time, before)
    kept = {metric.name: metric for metric in _KEPT_GAUGES}
    # A series that is declared again later takes the place of such a one as soon as it has a value.
    for (name, labels), sample in previous.samples.items():
        if name in kept and isinstance(sample, float):
            writer.slots[writer.series(kept[name], dict(labels))] = sample
    for (name, labels), rate in previous.last_rates().items():
        if dict(labels).get("phase", catalog.TRAIN) == catalog.TRAIN and name != catalog.STAGE_RATE.name:
            windows = [writer.allocate(2) for _ in ("amount", "seconds", "updates")]
            for window, number in zip(windows, (rate, 1.0, 1.0), strict=True):
                writer.slots[window] = number
            writer.derive(previous.metrics[name], dict(labels), "rate", *windows, writer.allocate(initial=UNSET))
    return writer


def take_up_step(steps: StepRecorder) -> None:
    """Date what is recorded next by the step that the rank had reached."""
    steps.step = steps.stored(steps.step_slot) or 0.0
