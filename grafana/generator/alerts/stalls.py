"""A run that has stopped making progress, and the rank that the others wait for."""

from __future__ import annotations

from grafana.generator import thresholds as limits
from grafana.generator.alerts.rule import CRITICAL, STATES, WARNING, Alert
from grafana.generator.promql import RANK, RUN, call, join, lowest, over, per_run, while_running

_PROGRESS = "training_last_progress_timestamp_seconds"
_HEARTBEAT = "training_heartbeat_timestamp_seconds"
_SEQUENCE = "training_collective_sequence"

_SILENCE = f"timestamp({_PROGRESS}) - {_PROGRESS}"
# No stall limit is under a minute. Without this test, a node whose clock is behind would look stalled.
_QUIET = while_running(over("changes", _PROGRESS, limits.MINUTE) + " == 0")
_OVERDUE = join(f"and on ({RANK})", f"{_SILENCE} > training_stall_limit_seconds", _QUIET)


def _seconds_stalled() -> str:
    elsewhere = over("max_over_time", 'training_stage{stage!="training"}', limits.STALL_EXCUSE_LASTS) + " == 1"
    worth_waiting_for = join(f"unless on ({RANK})", while_running(elsewhere), _OVERDUE)
    return join(f"unless on ({RUN})", per_run("max", _OVERDUE), worth_waiting_for)


def _suspect() -> str:
    """The best evidence first. Step counts and times are no evidence: all ranks stop within one step."""
    frozen = join("and", _HEARTBEAT, f"timestamp({_HEARTBEAT}) - {_HEARTBEAT} > {limits.STALE_HEARTBEAT}")
    furthest = per_run("max", while_running(_SEQUENCE), "group")
    behind = join(f"< on ({RUN}, group) group_left ()", _SEQUENCE, furthest)
    candidates = {"heartbeat": frozen, "collectives": behind, "silence": _PROGRESS}
    return join(
        f"or on ({RUN})",
        *(
            call("label_replace", lowest(join(f"and on ({RANK})", ranks, _QUIET)), f'"evidence", "{name}", "", ""')
            for name, ranks in candidates.items()
        ),
    )


ALERTS = tuple(
    Alert(
        name="TrainingStalled",
        severity=severity,
        query=join(f"+ on ({RUN}) group_left ()", join("*", 0, _suspect()), _seconds_stalled()),
        group=STATES,
        hold=hold,
        summary="{{ $labels.run }} ({{ $labels.run_id }}) has stalled, and rank {{ $labels.rank }} "
        '{{ if eq $labels.evidence "heartbeat" }}is frozen'
        '{{ else if eq $labels.evidence "collectives" }}has not joined a collective'
        "{{ else }}has been silent longest{{ end }}",
        description="No progress for {{ $value | humanizeDuration }}. That rank is on {{ $labels.instance }}.",
    )
    for severity, hold in ((WARNING, limits.STALL_HOLD), (CRITICAL, limits.STALL_CRITICAL_HOLD))
)
