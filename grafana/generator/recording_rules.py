"""Series for each run, which keep the dashboards quick however many ranks there are."""

from __future__ import annotations

from grafana.generator.alerts.rule import Group
from grafana.generator.promql import RANK, RUN, call, host_memory_used, join, not_finite, per_run, seconds_per_step

_ENDED = "otel_train:ended"


def _unless_ended(expression: str) -> str:
    """Few ranks have ended, so leaving those out costs half as much as joining with all that run."""
    return join(f"unless on ({RANK})", expression, _ENDED)


def _latest(expression: str) -> str:
    """Of each rank once, whether it runs or has ended: where it had its last heartbeat."""
    where = call(f"topk by ({RUN}, rank) ", 1, "training_heartbeat_timestamp_seconds")
    return join(f"and on ({RANK})", expression, where)


def _of_running(metric: str, aggregates: str, *labels: str) -> dict[str, str]:
    return {
        f"run:{metric}:{aggregate}": per_run(aggregate, _unless_ended(metric), *labels)
        for aggregate in aggregates.split()
    }


_NONFINITE = join(
    f"or on ({RANK})",
    "training_last_nonfinite_timestamp_seconds > time() - 60",
    _unless_ended(not_finite('training_loss{phase="train"}')),
)


def _goodput() -> str:
    """New steps at their usual duration, as a share of the last hour. Steps that a restart repeats are not new."""
    step, start = "run:training_step:max", "run:training_start_timestamp_seconds:max"
    before = join("or", f"max_over_time({step}[1d] offset 1h)", f"min_over_time({step}[1h])")
    new_steps = join("-", f"max_over_time({step}[1d])", before)
    # The median, so that a stall within a step is lost time too.
    usual = "quantile_over_time(0.5, run:training_step_duration_seconds:mean2m[1h])"
    elapsed = call("clamp_max", f"time() - min_over_time({start}[1d])", 3600)
    share = call("clamp_max", join("/", join("*", new_steps, usual), join(">", elapsed, 0)), 1)
    return join(f"and on ({RUN})", share, 'run:training_rank_state:sum{state="running"} > 0')


def _top(count: int, expression: str) -> str:
    return call(f"topk by ({RUN}) ", count, _unless_ended(expression))


def _mean_step() -> str:
    seconds, steps = (per_run("sum", f"rate(training_step_duration_seconds_{part}[2m])") for part in ("sum", "count"))
    return join("/", seconds, join(">", steps, 0))


_STATES = {
    _ENDED: 'training_rank_state{state="running"} == 0',
    "run:training_rank_state:sum": per_run("sum", _latest("training_rank_state"), "state"),
    "run:training_step:max": per_run("max", _latest("training_step")),
    "run:training_last_nonfinite_timestamp_seconds:max": per_run("max", "training_last_nonfinite_timestamp_seconds"),
    "run:training_start_timestamp_seconds:max": per_run("max", "training_start_timestamp_seconds"),
    "run:training_nonfinite_ranks:count": per_run("count", _NONFINITE),
    **_of_running("training_stage", "sum", "stage"),
}

_TIME = {
    "run:training_progress_ratio:min": per_run(
        "min", _latest(join("or", "training_progress_ratio", "training_stage_progress_ratio"))
    ),
    "run:training_eta_seconds:max": per_run(
        "max",
        _unless_ended(join("or", "training_eta_seconds", "training_stage_eta_seconds unless training_progress_ratio")),
    ),
    "run:training_stage_time_seconds:avg_rate2m": per_run(
        "avg", _unless_ended("rate(training_stage_time_seconds_total[2m])"), "stage"
    ),
    "run:training_section_time_seconds:avg_rate2m": per_run(
        "avg", _unless_ended("rate(training_section_time_seconds_total[2m])"), "section"
    ),
    "otel_train:longest_data_waits": _top(3, "rate(training_data_wait_seconds_sum[5m])"),
    "otel_train:slowest_ranks": _top(10, seconds_per_step('section=~"data|compute"')),
    "run:training_last_checkpoint_timestamp_seconds:max": per_run("max", "training_last_checkpoint_timestamp_seconds"),
    "run:training_step_duration_seconds:mean2m": _mean_step(),
    "run:training_goodput:ratio1h": _goodput(),
    **_of_running("training_mfu_ratio", "avg"),
}

_LEARNING = {
    **_of_running("training_loss", "avg min max", "phase"),
    **_of_running("training_learning_rate", "max"),
    **_of_running("training_gradient_norm", "avg max"),
    "run:training_nonfinite_gradients:sum_rate2m": per_run("sum", "rate(training_nonfinite_gradients_total[2m])"),
    **_of_running("training_tokens_per_second", "sum", "phase", "stream"),
    **_of_running("training_samples_per_second", "sum", "phase"),
    **_of_running("training_steps_per_second", "avg", "phase"),
    **_of_running("training_value", "avg", "phase", "name"),
}

_MEMORY = {
    "otel_train:fullest_gpus": _top(3, "training_gpu_memory_allocated_peak_bytes / training_gpu_memory_limit_bytes"),
    **_of_running("training_gpu_memory_allocated_bytes", "max"),
    **_of_running("training_gpu_memory_allocated_peak_bytes", "max"),
    **_of_running("training_gpu_memory_reserved_bytes", "max"),
    **_of_running("training_gpu_memory_reserved_peak_bytes", "max"),
    **_of_running("training_gpu_memory_limit_bytes", "min"),
    "run:training_gpu_memory_headroom_ratio:min": per_run(
        "min", _unless_ended("1 - training_gpu_memory_allocated_peak_bytes / training_gpu_memory_limit_bytes")
    ),
    "run:training_host_memory_headroom_ratio:min": per_run(
        "min", _unless_ended(join("-", 1, join("/", host_memory_used(), "training_host_memory_limit_bytes")))
    ),
}

_HISTOGRAMS = {
    "run:training_step_duration_seconds_bucket:sum_rate2m": per_run(
        "sum", "rate(training_step_duration_seconds_bucket[2m])", "le"
    ),
}

BY_GROUP = {
    Group("run-states", 30): _STATES,
    Group("run-time", 60): _TIME,
    Group("run-learning", 30): _LEARNING,
    Group("run-memory", 60): _MEMORY,
    Group("run-histograms", 60): _HISTOGRAMS,
}
