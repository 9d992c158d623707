"""A logged rank as the metrics that `Run` would give."""

from __future__ import annotations

import math
import socket
from collections.abc import Iterator

from otel_train import catalog
from otel_train.catalog import Metric
from otel_train.logs.ranks.rank import LoggedRank
from otel_train.model import roles as role
from otel_train.model.places import tidy_stack
from otel_train.model.text import as_label
from otel_train.store.evidence import Evidence, failure_fields
from otel_train.store.formulas import Buckets

Sample = tuple[Metric, dict[str, str], float | Buckets]
_MaybeSample = tuple[Metric, dict[str, str], float | Buckets | None]

_OF_TRAINING = {
    role.LEARNING_RATE: catalog.LEARNING_RATE,
    role.GRADIENT_NORM: catalog.GRADIENT_NORM,
    role.MFU: catalog.MFU,
    role.GPU_USAGE: catalog.GPU_ALLOCATED,
    role.GPU_PEAK: catalog.GPU_ALLOCATED_PEAK,
    role.GPU_CACHE: catalog.GPU_RESERVED,
    role.GPU_CACHE_PEAK: catalog.GPU_RESERVED_PEAK,
}
_RATES = (catalog.STEP_RATE, catalog.SAMPLE_RATE, catalog.TOKEN_RATE, catalog.STAGE_RATE, catalog.MFU)
_STREAMS = {role.TOKEN_RATE: {}, role.SOURCE_RATE: {"stream": "source"}, role.TARGET_RATE: {"stream": "target"}}


def samples_of(rank: LoggedRank, gpu_memory_limit: float | None) -> list[Sample]:
    found = (*_life(rank), *_course(rank), *_stages(rank), *_nonfinite(rank), *_figures(rank, gpu_memory_limit))
    return [(metric, labels, value) for metric, labels, value in found if value is not None]


def at_standstill(samples: list[Sample]) -> list[Sample]:
    """Return the samples of a stalled rank, whose rates are 0 and whose time left is unknown."""
    kept = [sample for sample in samples if sample[0] not in (catalog.ETA, catalog.STAGE_ETA)]
    return [(metric, labels, 0.0 if metric in _RATES else value) for metric, labels, value in kept]


def evidence_of(rank: LoggedRank) -> Evidence:
    failure, stack = rank.life.last_failure, tidy_stack(rank.life.failure_stack)
    return Evidence(**failure_fields(failure.get("type", ""), failure.get("message", ""), stack))


def _life(rank: LoggedRank) -> Iterator[_MaybeSample]:
    life = rank.life
    yield catalog.RANK_INFO, {"host": as_label(socket.gethostname()), "launcher": "log"}, 1.0
    yield catalog.START_TIME, {}, life.started
    yield catalog.RESTARTS, {}, life.restarts
    for reason in catalog.FAILURE_REASONS:
        yield catalog.FAILURES, {"reason": reason}, life.failures.get(reason, 0)
        yield catalog.LAST_FAILURE_TIME, {"reason": reason}, life.failed_at.get(reason)
    if life.last_failure:
        yield catalog.LAST_FAILURE_INFO, life.last_failure, 1.0


def _course(rank: LoggedRank) -> Iterator[_MaybeSample]:
    course, training = rank.course, rank.figures.numbers.get(catalog.TRAIN, {})
    yield catalog.STEP, {}, course.shown_step
    yield catalog.EPOCH, {}, course.epoch
    at_end = rank.life.state == catalog.COMPLETE and course.progress() is not None and course.in_last_epoch
    yield catalog.PROGRESS, {}, 1.0 if at_end else course.progress()
    step_time = training.get(role.STEP_TIME, 0.0)
    rate = training.get(role.STEP_RATE, 1 / step_time if step_time > 0 else course.rate)
    yield catalog.STEP_RATE, {"phase": catalog.TRAIN}, rate
    # The rate that we saw is in the unit of the steps that are counted. A printed one may not be.
    pace, left = course.rate or rate, course.steps_left()
    if rank.life.state == catalog.RUNNING and left is not None and pace and 0 < pace < math.inf:
        yield catalog.ETA, {}, left / pace


def _stages(rank: LoggedRank) -> Iterator[_MaybeSample]:
    stages, progress = rank.stages, rank.stages.progress
    for stage in sorted({stages.current, *stages.seconds}):
        yield catalog.STAGE, {"stage": stage}, float(stage == stages.current)
        yield catalog.STAGE_TIME, {"stage": stage}, stages.seconds.get(stage, 0.0)
    yield catalog.LAST_PROGRESS_TIME, {}, stages.last_progress
    yield catalog.STALL_LIMIT, {}, stages.stall_limit
    yield catalog.LAST_CHECKPOINT_TIME, {}, stages.last_checkpoint
    if 0 <= progress.get(role.DONE, -1) < math.inf and 0 < progress.get(role.TOTAL, 0) < math.inf:
        share = min(progress[role.DONE] / progress[role.TOTAL], 1.0)
        yield catalog.STAGE_PROGRESS, {}, 1.0 if rank.life.state == catalog.COMPLETE else share
    yield catalog.STAGE_RATE, {}, progress.get(role.ITEM_RATE)
    yield catalog.STAGE_ETA, {}, progress.get(role.ETA)


def _nonfinite(rank: LoggedRank) -> Iterator[_MaybeSample]:
    nonfinite = rank.nonfinite
    for phase in sorted({catalog.TRAIN, catalog.EVAL, *rank.steps}):
        yield catalog.STEPS, {"phase": phase}, rank.steps.get(phase, 0)
        yield catalog.NONFINITE_LOSSES, {"phase": phase}, nonfinite.losses.get(phase, 0)
    yield catalog.FIRST_NONFINITE_STEP, {}, nonfinite.first_step
    yield catalog.NONFINITE_ONSET_STEP, {}, nonfinite.onset_step
    yield catalog.LAST_NONFINITE_STEP, {}, nonfinite.last_step
    yield catalog.LAST_NONFINITE_TIME, {}, nonfinite.time
    yield catalog.NONFINITE_GRADIENTS, {}, nonfinite.gradients
    yield catalog.NONFINITE_GRADIENT_STREAK, {}, nonfinite.gradient_streak


def _figures(rank: LoggedRank, gpu_memory_limit: float | None) -> Iterator[_MaybeSample]:
    figures = rank.figures
    training = figures.numbers.get(catalog.TRAIN, {})
    for name, metric in _OF_TRAINING.items():
        yield metric, {}, training.get(name)
    if any(name in training for name in role.MEMORY):
        yield catalog.GPU_LIMIT, {}, gpu_memory_limit
    for phase, numbers in figures.numbers.items():
        labels = {"phase": phase}
        yield catalog.LOSS, labels, numbers.get(role.LOSS)
        yield catalog.SAMPLE_RATE, labels, numbers.get(role.SAMPLE_RATE)
        if phase != catalog.TRAIN:
            yield catalog.STEP_RATE, labels, numbers.get(role.STEP_RATE)
        has_streams = role.SOURCE_RATE in numbers or role.TARGET_RATE in numbers
        for name, stream in _STREAMS.items():
            # A total beside its streams would count twice in a sum.
            yield catalog.TOKEN_RATE, {**labels, **stream}, numbers.get(name) if stream or not has_streams else None
        for name, value in figures.values[phase].items():
            yield catalog.VALUE, {**labels, "name": name}, value
    for phase, (_, *recent) in figures.recent.items():
        yield catalog.LOSS_AVERAGE, {"phase": phase}, sum(recent[0::3]) / sum(recent[1::3])
        yield catalog.LOSS_MAX, {"phase": phase}, max(recent[2::3])
    if figures.durations:
        yield catalog.STEP_DURATION, {}, Buckets(tuple(map(int, figures.durations[:-1])), figures.durations[-1])
    yield catalog.VALUES_DROPPED, {"reason": "limit"}, figures.dropped
