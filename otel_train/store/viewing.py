"""Makes a `RankView` from the samples of a snapshot."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from otel_train import catalog
from otel_train.catalog import Metric
from otel_train.model.thresholds import EVENT_MEMORY
from otel_train.store import view
from otel_train.store.formulas import Buckets
from otel_train.store.layout import Labels
from otel_train.store.scanner import Scan
from otel_train.store.snapshot import Snapshot

_TRAIN, _EVAL = ("phase", catalog.TRAIN), ("phase", catalog.EVAL)
_GPU_FIGURES = {
    "allocated_peak": catalog.GPU_ALLOCATED_PEAK,
    "allocated": catalog.GPU_ALLOCATED,
    "reserved": catalog.GPU_RESERVED,
    "reserved_peak": catalog.GPU_RESERVED_PEAK,
    "limit": catalog.GPU_LIMIT,
    "allocation_retries": catalog.GPU_RETRIES,
    "ooms": catalog.GPU_OOMS,
    "device_used": catalog.GPU_DEVICE_USED,
    "device_capacity": catalog.GPU_DEVICE_CAPACITY,
    "utilization": catalog.GPU_UTILIZATION,
    "temperature": catalog.GPU_TEMPERATURE,
}


class _Samples:
    """A rank's gauges and counters, by metric. A `having` argument selects the series with that label and value."""

    def __init__(self, samples: Mapping[tuple[str, Labels], float | Buckets]) -> None:
        self._series: dict[str, list[tuple[Labels, float]]] = defaultdict(list)
        for (name, labels), sample in samples.items():
            if isinstance(sample, float):
                self._series[name].append((labels, sample))

    def each(self, metric: Metric) -> list[tuple[dict[str, str], float]]:
        return [(dict(labels), number) for labels, number in self._series.get(metric.name, ())]

    def total(self, metric: Metric, having: tuple[str, str] | None = None) -> float | None:
        """Return the sum of the series, or None if there is none."""
        total = None
        for labels, number in self._series.get(metric.name, ()):
            if having is None or having in labels:
                total = number if total is None else total + number
        return total

    def totals_by(self, label: str, metric: Metric, having: tuple[str, str | None] | None = None) -> dict[str, float]:
        totals: dict[str, float] = {}
        for labels, number in self._series.get(metric.name, ()):
            if (having is None or having in labels) and (name := dict(labels).get(label)) is not None:
                totals[name] = totals.get(name, 0.0) + number
        return totals

    def labels(self, metric: Metric, having: tuple[str, str | None] | None = None) -> dict[str, str]:
        """Return the labels of the first series that is not 0."""
        for labels, number in self._series.get(metric.name, ()):
            if number and (having is None or having in labels):
                return dict(labels)
        return {}


def views_of(scan: Scan) -> list[view.RankView]:
    return [view_of(rank, scan.time) for rank in scan.ranks]


def view_of(rank: Snapshot, now: float) -> view.RankView:
    """Return the view of a snapshot that was read at the wall time `now`."""
    samples = _Samples(rank.samples)
    info = samples.labels(catalog.RANK_INFO)
    world_size = info.get("world_size", "")
    last_nan = samples.total(catalog.LAST_NONFINITE_TIME)
    is_nan_recent = last_nan is not None and rank.heartbeat - last_nan < EVENT_MEMORY
    return view.RankView(
        key=rank.attempt.key,
        state=rank.state,
        read_at=now,
        heartbeat=rank.heartbeat,
        restarts=rank.attempt.number,
        started=samples.total(catalog.START_TIME),
        counting_since=rank.attempt.counting_since,
        failures=samples.total(catalog.FAILURES) or 0.0,
        from_log=rank.attempt.from_log,
        is_open_ended=bool(samples.total(catalog.OPEN_ENDED)),
        host=info.get("host"),
        launcher=info.get("launcher"),
        world_size=int(world_size) if world_size.isdecimal() else None,
        last_failure=_last_failure(samples, rank.state),
        stage=samples.labels(catalog.STAGE).get("stage"),
        stage_seconds=samples.totals_by("stage", catalog.STAGE_TIME),
        progress=_progress(samples),
        loss=_loss(samples, _TRAIN),
        eval_loss=_loss(samples, _EVAL),
        nonfinite=_nonfinite(samples),
        idle_steps=samples.totals_by("reason", catalog.IDLE_STEPS),
        learning_rate=samples.total(catalog.LEARNING_RATE),
        gradient_norm=samples.total(catalog.GRADIENT_NORM),
        rates=_rates(samples),
        # A log's rates are the ones that it printed last, until it stalls.
        last_rates=_rates(samples if rank.attempt.from_log else _Samples(rank.last_rates())),
        section_seconds=samples.totals_by("section", catalog.SECTION_TIME),
        section_group=_section_group(samples),
        collectives=_collectives(samples),
        gpus=_gpus(samples),
        gpu_faults=_gpu_faults(samples),
        gpu_ooms=_gpu_ooms(samples),
        host_memory=_host_memory(samples),
        stack=rank.stack,
        evidence=rank.evidence,
        # The steps before a NaN tell how it came about.
        journal=tuple(rank.journal()) if is_nan_recent else None,
    )


def _last_failure(samples: _Samples, state: str) -> view.Failure | None:
    times = samples.totals_by("reason", catalog.LAST_FAILURE_TIME)
    details = samples.labels(catalog.LAST_FAILURE_INFO)
    # The times come last, since a kill is dated early and the wall clock can be set back.
    reason = details.get("reason") or (catalog.KILLED if state == catalog.KILLED else None)
    reason = reason or max(times, key=times.__getitem__, default=None)
    if reason is None:
        return None
    return view.Failure(reason, times.get(reason), details.get("type", ""), details.get("message", ""))


def _progress(samples: _Samples) -> view.Progress:
    return view.Progress(
        step=samples.total(catalog.STEP),
        epoch=samples.total(catalog.EPOCH),
        steps_recorded=samples.total(catalog.STEPS, _TRAIN),
        ratio=samples.total(catalog.PROGRESS),
        eta=samples.total(catalog.ETA),
        stage_ratio=samples.total(catalog.STAGE_PROGRESS),
        stage_eta=samples.total(catalog.STAGE_ETA),
        last_time=samples.total(catalog.LAST_PROGRESS_TIME),
        stall_limit=samples.total(catalog.STALL_LIMIT),
        last_checkpoint_time=samples.total(catalog.LAST_CHECKPOINT_TIME),
    )


def _loss(samples: _Samples, phase: tuple[str, str]) -> view.Loss:
    return view.Loss(
        last=samples.total(catalog.LOSS, phase),
        average=samples.total(catalog.LOSS_AVERAGE, phase),
        maximum=samples.total(catalog.LOSS_MAX, phase),
    )


def _nonfinite(samples: _Samples) -> view.NonFinite:
    return view.NonFinite(
        losses=samples.total(catalog.NONFINITE_LOSSES),
        first_step=samples.total(catalog.FIRST_NONFINITE_STEP),
        onset_step=samples.total(catalog.NONFINITE_ONSET_STEP),
        last_step=samples.total(catalog.LAST_NONFINITE_STEP),
        last_time=samples.total(catalog.LAST_NONFINITE_TIME),
        gradients=samples.total(catalog.NONFINITE_GRADIENTS),
        gradient_streak=samples.total(catalog.NONFINITE_GRADIENT_STREAK),
    )


def _rates(samples: _Samples) -> view.Rates:
    return view.Rates(
        steps=samples.total(catalog.STEP_RATE, _TRAIN),
        samples=samples.total(catalog.SAMPLE_RATE, _TRAIN),
        tokens=samples.total(catalog.TOKEN_RATE, _TRAIN),
        mfu=samples.total(catalog.MFU),
    )


def _section_group(samples: _Samples) -> str | None:
    """Return the group, unless a restart has changed it. The counters then hold both, and do not say which is new."""
    groups = samples.totals_by("group", catalog.SECTION_TIME)
    return next(iter(groups)) if len(groups) == 1 else None


def _collectives(samples: _Samples) -> view.Collectives:
    return view.Collectives(
        sequences=samples.totals_by("group", catalog.COLLECTIVE_SEQUENCE),
        wait=samples.total(catalog.COLLECTIVE_WAIT),
        timeout=samples.total(catalog.COLLECTIVE_TIMEOUT),
        error=samples.labels(catalog.COLLECTIVE_ERROR).get("reason"),
    )


def _gpus(samples: _Samples) -> tuple[view.Gpu, ...]:
    figures: dict[str | None, dict[str, float]] = defaultdict(dict)
    for field, metric in _GPU_FIGURES.items():
        for labels, amount in samples.each(metric):
            figures[labels.get("gpu")][field] = amount
    gpus = []
    for number, own in figures.items():
        info = samples.labels(catalog.GPU_INFO, ("gpu", number))
        throttled = samples.totals_by("reason", catalog.GPU_THROTTLED_TIME, ("gpu", number))
        gpus.append(view.Gpu(number, info.get("uuid"), info.get("model"), **own, throttled_seconds=throttled))
    return tuple(gpus)


def _gpu_faults(samples: _Samples) -> tuple[view.GpuFault, ...]:
    return tuple(
        view.GpuFault(labels.get("gpu"), labels.get("uuid"), labels.get("fault", ""), time)
        for labels, time in samples.each(catalog.GPU_LAST_FAULT_TIME)
    )


def _gpu_ooms(samples: _Samples) -> tuple[view.GpuOom, ...]:
    requests = samples.totals_by("gpu", catalog.GPU_OOM_REQUEST)
    return tuple(
        view.GpuOom(gpu, request, samples.totals_by("holder", catalog.GPU_OOM_HELD, ("gpu", gpu)))
        for gpu, request in requests.items()
    )


def _host_memory(samples: _Samples) -> view.HostMemory:
    return view.HostMemory(
        usage=samples.total(catalog.HOST_MEMORY_USAGE),
        limit=samples.total(catalog.HOST_MEMORY_LIMIT),
        active_cache=samples.total(catalog.HOST_MEMORY_CACHE),
        resident=samples.total(catalog.HOST_MEMORY_RESIDENT),
    )
