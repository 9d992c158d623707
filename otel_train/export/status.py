"""Each rank's state in plain fields, for the status page and `otel-train status`."""

from __future__ import annotations

import math
import re
from typing import Any

from otel_train import catalog
from otel_train.catalog import Metric
from otel_train.store.reader import Snapshot
from otel_train.store.scanner import Scan

# As long as the alert for a NaN lasts.
_NONFINITE_IS_NEWS_SECONDS = 600.0
_LIBRARY = re.compile(r"-packages/|/lib/python3|^<frozen|/otel_train/(recording|integrations)/")
_STATE_ORDER = (catalog.KILLED, catalog.FAILED, catalog.RUNNING, catalog.TERMINATED, catalog.COMPLETE)


def node_status(scan: Scan) -> dict[str, Any]:
    """Strict JSON: an unknown value is None, and a loss that is not finite is "NaN", "Infinity" or "-Infinity"."""
    ranks = [rank_status(rank, scan.time) for rank in scan.ranks]
    _excuse_waiting(ranks)
    for rank in ranks:
        if rank["stalled_seconds"]:
            rank["problem"] = "; ".join(
                filter(None, (rank["problem"], f"no progress for {rank['stalled_seconds']} s{_where(rank['stack'])}"))
            )
    ranks.sort(key=_worst_first)
    return {"time": scan.time, "ranks": ranks, "files_skipped": sum(scan.skipped.values())}


def _excuse_waiting(ranks: list[dict[str, Any]]) -> None:
    """Ranks may wait for one that evaluates or saves alone."""
    running = [rank for rank in ranks if rank["state"] == catalog.RUNNING]
    busy = {(r["run"], r["run_id"]) for r in running if r["stage"] != catalog.TRAINING and not r["stalled_seconds"]}
    for rank in running:
        if (rank["run"], rank["run_id"]) in busy:
            rank["stalled_seconds"] = None


def _where(stack: list[str]) -> str:
    """The innermost line of the user's own code, which says more than a library's."""
    own = next((frame for frame in stack if not _LIBRARY.search(frame)), stack[0] if stack else None)
    return f", at {own.rpartition('/')[2]}" if own else ""


def _worst_first(rank: dict[str, Any]) -> tuple[bool, int, float]:
    onset = rank["nonfinite_onset_step"] if rank["problem"] else None
    return not rank["problem"], _STATE_ORDER.index(rank["state"]), math.inf if onset is None else onset


def rank_status(rank: Snapshot, now: float) -> dict[str, Any]:
    values = _Values(rank)
    has_run_progress = values.total(catalog.PROGRESS) is not None
    gpu = values.fullest_gpu()
    status = {
        **rank.attempt.key._asdict(),
        "state": rank.state,
        "stage": values.labels(catalog.STAGE).get("stage"),
        "step": values.total(catalog.STEP),
        "progress": values.total(catalog.PROGRESS if has_run_progress else catalog.STAGE_PROGRESS),
        "eta_seconds": values.total(catalog.ETA if has_run_progress else catalog.STAGE_ETA),
        "loss": values.total(catalog.LOSS, catalog.TRAIN),
        "eval_loss": values.total(catalog.LOSS, catalog.EVAL),
        "nonfinite_losses": values.total(catalog.NONFINITE_LOSSES),
        "nonfinite_onset_step": values.total(catalog.NONFINITE_ONSET_STEP),
        "tokens_per_second": values.total(catalog.TOKEN_RATE, catalog.TRAIN),
        "steps_per_second": values.total(catalog.STEP_RATE, catalog.TRAIN),
        "gpu_allocated_bytes": values.total(catalog.GPU_ALLOCATED, gpu=gpu),
        "gpu_peak_bytes": values.total(catalog.GPU_ALLOCATED_PEAK, gpu=gpu),
        "gpu_limit_bytes": values.total(catalog.GPU_LIMIT, gpu=gpu),
        "host_resident_bytes": values.total(catalog.HOST_MEMORY_RESIDENT),
        "host_usage_bytes": values.total(catalog.HOST_MEMORY_USAGE),
        "host_limit_bytes": values.total(catalog.HOST_MEMORY_LIMIT),
        "restarts": rank.attempt.number,
        "stalled_seconds": _stalled_seconds(values, now) if rank.state == catalog.RUNNING else None,
        "stack": [f"{frame.file}:{frame.line} in {frame.function}" for frame in rank.stack],
        "problem": "; ".join(_problems(rank, values)) or None,
    }
    return {name: _for_json(field) for name, field in status.items()}


class _Values:
    def __init__(self, rank: Snapshot) -> None:
        self._series: dict[str, list[tuple[dict[str, str], float]]] = {}
        for (name, labels), sample in rank.samples.items():
            if isinstance(sample, float):
                self._series.setdefault(name, []).append((dict(labels), sample))

    def total(self, metric: Metric, phase: str | None = None, gpu: str | None = None) -> float | None:
        """The sum over streams or phases."""
        series = self._series.get(metric.name, ())
        numbers = [n for labels, n in series if phase in (None, labels.get("phase")) and gpu == labels.get("gpu")]
        return sum(numbers) if numbers else None

    def fullest_gpu(self) -> str | None:
        peaks = {labels.get("gpu"): peak for labels, peak in self._series.get(catalog.GPU_ALLOCATED_PEAK.name, ())}
        return max(peaks, key=lambda gpu: peaks[gpu] / (self.total(catalog.GPU_LIMIT, gpu=gpu) or 1), default=None)

    def labels(self, metric: Metric) -> dict[str, str]:
        """The labels of the series that is set."""
        return next((labels for labels, number in self._series.get(metric.name, ()) if number), {})


def _problems(rank: Snapshot, values: _Values) -> list[str]:
    problems = []
    if rank.state == catalog.KILLED:
        problems.append("vanished without an exception (SIGKILL, host OOM or a crash)")
    elif rank.state == catalog.FAILED:
        failure = values.labels(catalog.LAST_FAILURE_INFO)
        problems.append(": ".join(filter(None, map(failure.get, ("reason", "type", "message")))) or "failed")

    nonfinite_at = values.total(catalog.LAST_NONFINITE_TIME)
    if nonfinite_at and rank.heartbeat - nonfinite_at < _NONFINITE_IS_NEWS_SECONDS:
        onset = values.total(catalog.NONFINITE_ONSET_STEP)
        when = "" if onset is None else f" {'after' if onset % 1 else 'at'} step {onset // 1:.0f}"
        problems.append(f"loss not finite{when}")
    return problems


def _stalled_seconds(values: _Values, now: float) -> int | None:
    silence = now - (values.total(catalog.LAST_PROGRESS_TIME) or now)
    return round(silence) if silence > (values.total(catalog.STALL_LIMIT) or math.inf) else None


def _for_json(field: object) -> object:
    if not isinstance(field, float):
        return field
    if math.isfinite(field):
        return int(field) if field.is_integer() and abs(field) < 2**53 else field
    return "NaN" if math.isnan(field) else "Infinity" if field > 0 else "-Infinity"
