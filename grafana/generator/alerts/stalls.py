"""A run that has stopped making progress, and the rank that the others wait for."""

from __future__ import annotations

from grafana.generator import thresholds as limits
from grafana.generator.alerts.rule import CRITICAL, WARNING, Alert, Group, Part
from grafana.generator.promql import RANK, RUN, RUNNING, call, join, lowest, over, per_run, while_running, with_label

_STALLS = Group("stalls", limits.STATE_INTERVAL)
_LONG_STALLS = Group("long-stalls", limits.SLOW_INTERVAL)
# No stall limit is under a minute, by which time these have been scraped and recorded.
_EVIDENCE = Group("stall-evidence", limits.TREND_INTERVAL)
_COLLECTIVES = Group("collectives", limits.TREND_INTERVAL)

_PROGRESS = "training_last_progress_timestamp_seconds"
_HEARTBEAT = "training_heartbeat_timestamp_seconds"
_SEQUENCE = "training_collective_sequence"
_STARTING = 'training_stage{stage="starting"} == 1'
_HAS_TRAINED = 'training_steps_total{phase="train"} > 0'
# Larger than any time or sequence number, so that adding it puts evidence in order.
_WEAKER = 1e13


def _unchanged(seconds: int) -> str:
    """Without this test, a node whose clock is behind would look stalled."""
    return over("changes", _PROGRESS, seconds) + " == 0"


def _busy_elsewhere(window: int) -> str:
    in_other_stage = over("max_over_time", 'training_stage{stage!="training"}', window) + " == 1"
    in_other_phase = over("changes", 'training_steps_total{phase!="train"}', window) + " > 0"
    busy = while_running(call(f"group by ({RANK}) ", join("or", in_other_stage, in_other_phase)))
    # Nobody waits for a rank that only ever evaluates.
    return join(f"and on ({RANK})", busy, join("or", _HAS_TRAINED, _STARTING))


def _in_its_group(comparison: str, end: str) -> str:
    return join(
        f"{comparison} on ({RUN}, group) group_left ()", _SEQUENCE, per_run(end, while_running(_SEQUENCE), "group")
    )


def _behind() -> str:
    # A rank that is ahead in one group is waiting there, which is why it is behind in another.
    is_ahead = call(f"group by ({RANK}) ", _in_its_group(">", "min"))
    weakness = join("or", join("*", _WEAKER, is_ahead), call(f"sum by ({RANK}) ", f"0 * {_PROGRESS}"))
    return join(f"+ on ({RANK}) group_left ()", _in_its_group("<", "max"), weakness)


def _ended() -> str:
    ended = join(f"and on ({RANK})", _HEARTBEAT, 'training_rank_state{state=~"complete|terminated"} == 1')
    return join(f"unless on ({RUN}, rank)", ended, RUNNING)


_BEHIND = Part("behind", _behind(), _COLLECTIVES)
_ENDED = Part("ended_at", _ended(), _EVIDENCE)
# Some scripts record steps on rank 0 alone.
_ONLOOKERS = Part("onlookers", join(f"and on ({RUN})", _STARTING, while_running(_HAS_TRAINED)), _EVIDENCE, lingers=True)
_QUIET = Part("quiet_since", while_running(join("and", _PROGRESS, _unchanged(limits.MINUTE))), _STALLS)
_FROZEN = Part("frozen_since", f"{_HEARTBEAT} < timestamp({_HEARTBEAT}) - {limits.STALE_HEARTBEAT}", _STALLS)


def _suspect() -> str:
    """The best evidence first. Step counts and times are no evidence: all ranks stop within one step."""
    frozen_or_behind = join(
        "or",
        with_label(_FROZEN.name, "evidence", "heartbeat"),
        with_label(f"{_BEHIND.name} + {_WEAKER}", "evidence", "collectives"),
    )
    stall_began = per_run("min", _QUIET.name)
    ended_then = join(f"> on ({RUN}) group_left ()", _ENDED.name, join("-", stall_began, limits.MINUTE))
    return join(
        f"or on ({RUN})",
        lowest(join(f"and on ({RANK})", frozen_or_behind, _QUIET.name)),
        with_label(lowest(ended_then), "evidence", "exit"),
        with_label(lowest(_QUIET.name), "evidence", "silence"),
    )


_SUSPECT = Part("suspect", _suspect(), _STALLS)


def _rules(severity: str, extra: int, group: Group) -> tuple[Alert | Part, ...]:
    """For each run that has a rank `extra` seconds past its limit, and no excuse."""
    quiet = join("and", _QUIET.name, _unchanged(limits.MINUTE + extra)) if extra else _QUIET.name
    limit = "training_stall_limit_seconds" + (f" + {extra}" if extra else "")
    overdue = Part(f"overdue_{severity}", join(">", join("-", f"timestamp({_PROGRESS})", quiet), limit), group)
    excuse = _busy_elsewhere(limits.STALL_EXCUSE_LASTS + extra)
    busy = Part(f"busy_{severity}", excuse, group if extra else _EVIDENCE, lingers=not extra)
    late = join(f"unless on ({RANK})", overdue.name, _ONLOOKERS.name)
    worth_waiting_for = join(f"unless on ({RANK})", busy.name, overdue.name)
    # A rank that only waits has a heartbeat.
    frozen = join(f"unless on ({RANK})", join(f"and on ({RANK})", overdue.name, _FROZEN.name), _ONLOOKERS.name)
    seconds = join(
        "or", join("unless", per_run("max", late), per_run("group", worth_waiting_for)), per_run("max", frozen)
    )
    return (
        busy,
        overdue,
        Alert(
            name="TrainingStalled",
            severity=severity,
            query=join(f"+ on ({RUN}) group_left ()", f"0 * {_SUSPECT.name}", seconds),
            group=group,
            hold=limits.STALL_HOLD,
            summary="{{ $labels.run }} ({{ $labels.run_id }}) has stalled, and rank {{ $labels.rank }} "
            '{{ if eq $labels.evidence "heartbeat" }}is frozen'
            '{{ else if eq $labels.evidence "collectives" }}has not joined a collective'
            '{{ else if eq $labels.evidence "exit" }}has ended before the others'
            "{{ else }}has been silent longest{{ end }}",
            description="No progress for {{ $value | humanizeDuration }}. That rank is on {{ $labels.instance }}.",
        ),
    )


RULES: tuple[Alert | Part, ...] = (
    *(_BEHIND, _ENDED, _ONLOOKERS, _QUIET, _FROZEN, _SUSPECT),
    *_rules(WARNING, 0, _STALLS),
    # Not a long hold, which one failed scrape would restart.
    *_rules(CRITICAL, limits.STALL_CRITICAL_AFTER, _LONG_STALLS),
)
