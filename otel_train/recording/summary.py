"""The dictionary that `Run.summary()` returns."""

from __future__ import annotations

from typing import Any

from otel_train import catalog
from otel_train.recording.probe_runner import ProbeRunner
from otel_train.recording.recorder import Recorder
from otel_train.recording.throughput import Rates

_MEMORY = {
    "gpu_allocated_bytes": catalog.GPU_ALLOCATED,
    "gpu_allocated_peak_bytes": catalog.GPU_ALLOCATED_PEAK,
    "gpu_reserved_bytes": catalog.GPU_RESERVED,
    "gpu_reserved_peak_bytes": catalog.GPU_RESERVED_PEAK,
    "host_usage_bytes": catalog.HOST_MEMORY_USAGE,
}


def training_summary(recorder: Recorder, seconds_into_step: float) -> dict[str, Any]:
    stored, totals = recorder.stored, recorder.totals()
    rates = Rates.between(recorder.throughput_start, totals, seconds_into_step)
    phases = recorder.phases.values()
    return {
        "step": _whole(stored(recorder.step_slot)),
        "num_steps": recorder.num_steps,
        "epoch": _whole(stored(recorder.epoch_slot)),
        "loss": stored(recorder.train.loss),
        "average_loss": recorder.loss_sum / recorder.loss_count if recorder.loss_count else None,
        "eval_loss": stored(recorder.phases[catalog.EVAL].loss),
        "nonfinite_losses": int(sum(stored(phase.nonfinite_losses) or 0 for phase in phases)),
        "learning_rate": stored(recorder.learning_rate_slot),
        "gradient_norm": stored(recorder.gradient_norm_slot),
        "steps_per_second": rates.steps,
        "samples_per_second": rates.samples,
        "tokens_per_second": _by_stream(rates.tokens),
        "samples": totals.samples,
        "tokens": _by_stream(totals.tokens),
        "values": {
            phase.name: {name: stored(slot) for name, slot in phase.values.items()} for phase in phases if phase.values
        },
    }


def memory_summary(probes: ProbeRunner) -> dict[str, float]:
    sizes = {name: probes.total(metric) for name, metric in _MEMORY.items()}
    return {name: int(size) for name, size in sizes.items() if size is not None}


def _whole(number: float | None) -> float | None:
    return int(number) if number is not None and number.is_integer() else number


def _by_stream(amounts: dict[str, float]) -> float | dict[str, float]:
    return amounts if any(amounts.keys()) else amounts.get("", 0.0)
