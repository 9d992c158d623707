"""Running out of GPU or host memory."""

from __future__ import annotations

from collections.abc import Callable

from grafana.generator import thresholds as limits
from grafana.generator.alerts.rule import CRITICAL, WARNING, WHO, Alert, Group, Part
from grafana.generator.promql import RANK, ago, call, highest, host_memory_used, join, over, while_running

_GPUS = Group("gpu-memory", limits.SLOW_INTERVAL)
_HOST_GROWTH = Group("host-memory-growth", limits.SLOW_INTERVAL)
_HOST_NOW = Group("host-memory", limits.STATE_INTERVAL)

_ALLOCATED = "training_gpu_memory_allocated_bytes"
_PEAK = "training_gpu_memory_allocated_peak_bytes"
_GPU_LIMIT = "training_gpu_memory_limit_bytes"
_HOST_LIMIT = "training_host_memory_limit_bytes"

_PEAK_SHARE = f"{_PEAK} / ({_GPU_LIMIT} > 0)"
_HOST_SHARE = join("/", host_memory_used(), f"{_HOST_LIMIT} > 0")
_AT_HOST_LIMIT = Part("at_host_limit", join(">", _HOST_SHARE, limits.HOST_AT_LIMIT), _HOST_NOW)


def _reaches(level: str, growing: Callable[[int], str], limit: str, horizon: int) -> str:
    """`growing(seconds ago)` rose in each window, fast enough to take `level` past the limit. One jump does not."""
    window = limits.GROWTH_WINDOW
    rises = (join("-", growing(n * window), growing((n + 1) * window)) for n in range(limits.GROWTH_WINDOWS))
    projections = (join("+", level, join("*", f"{horizon / window:g}", rise)) for rise in rises)
    return join("and", *(join(">", projection, limit) for projection in projections))


def _worst(share: str, at_risk: str, blame: str) -> str:
    """`share` of the rank at risk with the most `blame`, in steps of 5%: a change of rank would restart the hold."""
    candidates = while_running(join("and", call("floor", join("*", 20, blame)), at_risk))
    return join("and", share, highest(candidates))


def _gpu_growth(horizon: int) -> str:
    def floor(seconds: int) -> str:
        return over("min_over_time", _ALLOCATED, limits.GROWTH_WINDOW, seconds)

    # An early spike keeps the peak flat, so a leak must also be looked for below it.
    recent_high = over("max_over_time", _ALLOCATED, limits.GROWTH_WINDOW)
    return join(
        "or",
        _reaches(_PEAK, lambda seconds: ago(_PEAK, seconds), _GPU_LIMIT, horizon),
        _reaches(recent_high, floor, _GPU_LIMIT, horizon),
    )


def _gpu_queries() -> dict[str, str]:
    near = f"{_PEAK_SHARE} > {limits.GPU_NEAR_LIMIT}"
    retries, retries_before = (
        over("increase", "training_gpu_allocation_retries_total", limits.RETRY_WINDOW, offset) + " > 0"
        for offset in (0, limits.RETRY_WINDOW)
    )
    # The limit can also come to the peak, as when another process takes memory.
    old_peak, old_limit = (ago(metric, limits.MEMORY_SETTLES) for metric in (_PEAK, _GPU_LIMIT))
    settled = join("and", f"{_PEAK} == {old_peak}", f"{old_peak} / {old_limit} > {limits.GPU_NEAR_LIMIT}")
    warning = join(
        "or",
        join("unless", near, settled),
        f"{_ALLOCATED} / {_GPU_LIMIT} > {limits.GPU_NEAR_LIMIT}",
        join("and", near, retries),
        over("increase", "training_gpu_ooms_total", limits.EVENT_MEMORY) + " > 0",
        _gpu_growth(limits.GROWTH_HORIZON),
    )
    critical = join("or", join("and", near, retries, retries_before), _gpu_growth(limits.GPU_CRITICAL_HORIZON))
    return {WARNING: _worst(_PEAK_SHARE, warning, _PEAK_SHARE), CRITICAL: _worst(_PEAK_SHARE, critical, _PEAK_SHARE)}


def _host_queries() -> dict[str, str]:
    growth = join("-", host_memory_used(), host_memory_used(limits.MEMORY_SETTLES))
    settled = join("<", growth, f"{limits.HOST_NOISE} * {_HOST_LIMIT}")
    warning = join(
        "or",
        join("unless", join(">", _HOST_SHARE, limits.HOST_NEAR_LIMIT), settled),
        _reaches(host_memory_used(), host_memory_used, _HOST_LIMIT, limits.GROWTH_HORIZON),
    )
    # Ranks share a cgroup, so the one to name is the one with the largest process.
    resident = over("max_over_time", "training_host_memory_resident_bytes", limits.GROWTH_WINDOW)
    blame = join(f"or on ({RANK})", f"{resident} / {_HOST_LIMIT}", f"0 * {_HOST_LIMIT}")
    at_limit = _AT_HOST_LIMIT.name
    return {WARNING: _worst(_HOST_SHARE, warning, blame), CRITICAL: _worst(at_limit, at_limit, blame)}


_GPU, _HOST = _gpu_queries(), _host_queries()
_GPU_FACTS = (
    "Its peak on {{ with $labels.gpu }}GPU {{ . }} of {{ end }}{{ $labels.instance }} is "
    "{{ $value | humanizePercentage }} of the limit."
)
_HOST_FACTS = (
    "On {{ $labels.instance }}, {{ $value | humanizePercentage }} of the limit is in use, not counting file cache. "
    "This rank is among the largest processes under that limit."
)

RULES: tuple[Alert | Part, ...] = (
    _AT_HOST_LIMIT,
    Alert(
        name="TrainingGpuOomRisk",
        severity=WARNING,
        query=_GPU[WARNING],
        group=_GPUS,
        hold=limits.MEMORY_HOLD,
        summary=f"{WHO} may run out of GPU memory",
        description=f"{_GPU_FACTS} It has come near the limit, is growing towards it, or has caught an OOM error.",
    ),
    Alert(
        name="TrainingGpuOomRisk",
        severity=CRITICAL,
        query=_GPU[CRITICAL],
        group=_GPUS,
        hold=limits.MEMORY_HOLD,
        summary=f"{WHO} is about to run out of GPU memory",
        description=f"{_GPU_FACTS} Allocations keep needing retries, or growth reaches the limit within minutes.",
    ),
    Alert(
        name="TrainingHostOomRisk",
        severity=WARNING,
        query=_HOST[WARNING],
        group=_HOST_GROWTH,
        hold=limits.MEMORY_HOLD,
        summary=f"{WHO} is growing towards its host memory limit",
        description=_HOST_FACTS,
    ),
    Alert(
        name="TrainingHostOomRisk",
        severity=CRITICAL,
        query=_HOST[CRITICAL],
        group=_HOST_NOW,
        hold=limits.HOST_AT_LIMIT_HOLD,
        summary=f"{WHO} is at its host memory limit",
        description=_HOST_FACTS,
    ),
)
