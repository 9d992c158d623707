"""A run that has stopped making progress, and the rank that the others wait for."""

from __future__ import annotations

from grafana.generator import thresholds as limits
from grafana.generator.alerts.rule import CRITICAL, STATES, WARNING, Alert
from grafana.generator.promql import RANK, RUN, RUNNING, call, join, lowest, over, per_run, while_running

_PROGRESS = "training_last_progress_timestamp_seconds"
_HEARTBEAT = "training_heartbeat_timestamp_seconds"
_SEQUENCE = "training_collective_sequence"

_SILENCE = f"timestamp({_PROGRESS}) - {_PROGRESS}"
_FROZEN = join("and", _HEARTBEAT, f"timestamp({_HEARTBEAT}) - {_HEARTBEAT} > {limits.STALE_HEARTBEAT}")
_STARTING = 'training_stage{stage="starting"} == 1'
_HAS_TRAINED = 'training_steps_total{phase="train"} > 0'


def _quiet(extra: int = 0) -> str:
    """No stall limit is under a minute. Without this test, a node whose clock is behind would look stalled."""
    return while_running(over("changes", _PROGRESS, limits.MINUTE + extra) + " == 0")


def _seconds_stalled(extra: int) -> str:
    """For each run that has a rank `extra` seconds past its limit, and no excuse."""
    limit = "training_stall_limit_seconds" + (f" + {extra}" if extra else "")
    overdue = join(f"and on ({RANK})", f"{_SILENCE} > {limit}", _quiet(extra))
    # Some scripts record steps on rank 0 alone.
    onlookers = join(f"and on ({RUN})", _STARTING, while_running(_HAS_TRAINED))
    late = join(f"unless on ({RANK})", overdue, onlookers)
    worth_waiting_for = join(f"unless on ({RANK})", _busy_elsewhere(limits.STALL_EXCUSE_LASTS + extra), overdue)
    unexcused = join(f"unless on ({RUN})", late, worth_waiting_for)
    # A rank that only waits has a heartbeat.
    return per_run("max", join("or", unexcused, join(f"and on ({RANK})", late, _FROZEN)))


def _busy_elsewhere(window: int) -> str:
    in_other_stage = over("max_over_time", 'training_stage{stage!="training"}', window) + " == 1"
    in_other_phase = over("changes", 'training_steps_total{phase!="train"}', window) + " > 0"
    busy = while_running(join("or", in_other_stage, in_other_phase))
    # Nobody waits for a rank that only ever evaluates.
    return join(f"and on ({RANK})", busy, join("or", _HAS_TRAINED, _STARTING))


def _suspect() -> str:
    """The best evidence first. Step counts and times are no evidence: all ranks stop within one step."""

    def quiet(ranks: str) -> str:
        return join(f"and on ({RANK})", ranks, _quiet())

    behind, ahead = (
        quiet(
            join(
                f"{comparison} on ({RUN}, group) group_left ()",
                _SEQUENCE,
                per_run(end, while_running(_SEQUENCE), "group"),
            )
        )
        for comparison, end in (("<", "max"), (">", "min"))
    )
    # A rank that is ahead in one group is waiting there, which is why it is behind in another.
    awaited = join(f"or on ({RUN})", join(f"unless on ({RANK})", behind, ahead), behind)
    ended = join(f"and on ({RANK})", _HEARTBEAT, 'training_rank_state{state=~"complete|terminated"} == 1')
    stall_began = per_run("min", quiet(_PROGRESS))
    ended_then = join(f"> on ({RUN}) group_left ()", ended, join("-", stall_began, limits.MINUTE))
    candidates = {
        "heartbeat": quiet(_FROZEN),
        "collectives": awaited,
        "exit": join(f"unless on ({RUN}, rank)", ended_then, RUNNING),
        "silence": quiet(_PROGRESS),
    }
    labelled = (
        call("label_replace", lowest(ranks), f'"evidence", "{name}", "", ""') for name, ranks in candidates.items()
    )
    return join(f"or on ({RUN})", *labelled)


ALERTS = tuple(
    Alert(
        name="TrainingStalled",
        severity=severity,
        query=join(f"+ on ({RUN}) group_left ()", join("*", 0, _suspect()), _seconds_stalled(extra)),
        group=STATES,
        hold=limits.STALL_HOLD,
        summary="{{ $labels.run }} ({{ $labels.run_id }}) has stalled, and rank {{ $labels.rank }} "
        '{{ if eq $labels.evidence "heartbeat" }}is frozen'
        '{{ else if eq $labels.evidence "collectives" }}has not joined a collective'
        '{{ else if eq $labels.evidence "exit" }}has ended before the others'
        "{{ else }}has been silent longest{{ end }}",
        description="No progress for {{ $value | humanizeDuration }}. That rank is on {{ $labels.instance }}.",
    )
    # Not a long hold, which one failed scrape would restart.
    for severity, extra in ((WARNING, 0), (CRITICAL, limits.STALL_CRITICAL_AFTER))
)
