"""NaN and death. These look back in time, since the job that they are about is often gone."""

from __future__ import annotations

from grafana.generator import thresholds as limits
from grafana.generator.alerts.rule import CRITICAL, EVENTS, WARNING, WHO, Alert
from grafana.generator.promql import (
    RANK,
    RUN,
    RUNNING,
    ago,
    any_one,
    call,
    duration,
    join,
    lowest,
    not_finite,
    over,
    per_run,
)


def _last(selector: str) -> str:
    return over("last_over_time", selector, limits.EVENT_MEMORY)


def _incident(timestamp: str, counter: str) -> str:
    """When each rank had its part in the run's latest incident. All ranks leave the result together."""
    latest = per_run("max", _last(timestamp))
    # The timestamp shows an event from before the first scrape. The counter shows one that is dated too early, by a
    # wrong clock or because the rank froze long before it was killed.
    counted = over("increase", counter, limits.EVENT_MEMORY) + " > 0"
    recent = join("or", f"{latest} > time() - {limits.EVENT_MEMORY}", join(f"and on ({RUN})", latest, counted))
    return join(f">= on ({RUN}) group_left ()", _last(timestamp), join("-", recent, limits.INCIDENT_SPAN))


def _first_nonfinite_step() -> str:
    """-1 for a log that prints no steps."""
    when = "training_last_nonfinite_timestamp_seconds"
    step = join("or", _last("training_nonfinite_onset_step"), f"0 * {_last(when)} - 1")
    incident = _incident(when, "training_nonfinite_losses_total")
    return call("floor", lowest(join(f"and on ({RANK})", step, incident)))


def _persists(span: int) -> str:
    loss = 'training_loss{phase!="eval"}'
    return join(
        "and",
        not_finite(ago(loss, span)),
        # These skip NaN unless there is nothing else.
        not_finite(over("min_over_time", loss, span)),
        not_finite(over("max_over_time", loss, span)),
        over("increase", 'training_nonfinite_losses_total{phase!="eval"}', span) + " >= 2",
    )


def _ended_the_job() -> str:
    raised = _last('training_last_failure_timestamp_seconds{reason="nonfinite"}') + f" > time() - {limits.EVENT_MEMORY}"
    died = _last('training_rank_state{state=~"failed|killed"}') + " == 1"
    complete = _last('training_rank_state{state="complete"}') + " == 1"
    gave_up = join(f"unless on ({RANK})", complete, _last("training_progress_ratio") + " >= 1")
    last_loss = not_finite(_last('training_loss{phase!="eval"}'))
    return join("or", raised, join(f"and on ({RANK})", last_loss, join("or", died, gave_up)))


def _steps_without_gradients() -> str:
    streak = "training_nonfinite_gradients_streak"
    # Hugging Face's Trainer prints 0 when all losses since its last line were NaN.
    hidden = join(f"and on ({RANK})", f"{streak} > 0", 'training_loss{phase="train"} == 0')
    stuck = join("or", f"{streak} >= {limits.GRADIENT_STREAK}", hidden)
    # Where the loss shows it, TrainingLossNotFinite knows the rank that came first.
    return any_one(join(f"unless on ({RUN})", stuck, not_finite('training_loss{phase="train"}')))


def _first_failure() -> str:
    when = "training_last_failure_timestamp_seconds"
    before_latest = join("-", per_run("max", _last(when)), limits.FAILURE_SPREAD)
    restart = per_run("max", _last("training_start_timestamp_seconds"))
    earlier_attempts = join(f"< on ({RUN}) group_left ()", _last(when), before_latest, restart)
    failures = join("unless", _incident(when, "training_failures_total"), earlier_attempts)
    info = "training_last_failure_info"
    # After restarts a rank has had several messages. We want the current one, or any if its exporter is gone.
    message = call(f"topk by ({RANK}, reason) ", 1, join(f"or on ({RANK})", info, _last(info)))
    explained = join(f"* on ({RANK}, reason) group_left (type, message)", failures, message)
    failures = join(f"or on ({RANK}, reason)", explained, failures)
    # A kill is dated up to a heartbeat early. These reasons cannot follow from one, so they come first.
    causes = join(f"and on ({RANK}, reason)", failures, _last(when + '{reason=~"oom|nonfinite"}'))
    return join(f"or on ({RUN})", lowest(causes), lowest(failures))


def _lost_alerts() -> list[Alert]:
    heartbeat = "training_heartbeat_timestamp_seconds"
    where_last_seen = call(f"topk by ({RUN}, rank) ", 1, _last(heartbeat))
    was_running = join(f"and on ({RANK})", where_last_seen, _last('training_rank_state{state="running"}') + " == 1")
    is_seen = f"timestamp({heartbeat}) > time() - {limits.LOST_SAMPLE_AGE}"
    missing_for = join("-", "time()", lowest(join(f"unless on ({RANK})", was_running, is_seen)))
    peers_run = join(f"and on ({RANK})", RUNNING, is_seen)
    # A pod may go before its last scrape. If a peer finished, so did this rank.
    job_finished = join(f"unless on ({RUN})", _last('training_rank_state{state="complete"}') + " == 1", peers_run)
    return [
        Alert(
            name="TrainingRankLost",
            severity=severity,
            query=query,
            group=EVENTS,
            hold=limits.LOST_HOLD,
            summary=f"{WHO} is out of contact{circumstance}",
            description="It was running on {{ $labels.instance }} {{ $value | humanizeDuration }} ago. Its node, pod "
            "or exporter is gone, or cannot be reached.",
        )
        for severity, query, circumstance in (
            (WARNING, join(f"unless on ({RUN})", missing_for, job_finished), ""),
            (CRITICAL, join(f"and on ({RUN})", missing_for, peers_run), " while other ranks still run"),
        )
    ]


_NAN_SUMMARY = WHO + ' had a NaN or infinite loss{{ if ge $value 0.0 }} at step {{ $value | printf "%.0f" }}{{ end }}'

ALERTS = (
    Alert(
        name="TrainingLossNotFinite",
        severity=WARNING,
        query=_first_nonfinite_step(),
        group=EVENTS,
        summary=_NAN_SUMMARY,
        description="No other rank had one at an earlier step. This alert ends "
        f"{duration(limits.EVENT_MEMORY)} after the run's last such loss.",
    ),
    Alert(
        name="TrainingLossNotFinite",
        severity=CRITICAL,
        query=join(
            f"and on ({RUN})",
            _first_nonfinite_step(),
            join("or", *map(_persists, limits.NONFINITE_PERSISTS), _ended_the_job()),
        ),
        group=EVENTS,
        summary=_NAN_SUMMARY + ", and the run has not recovered",
        description="The loss stays non-finite, or the job ended on it. Checkpoints from after that step are suspect.",
    ),
    Alert(
        name="TrainingGradientsNotFinite",
        severity=CRITICAL,
        query=_steps_without_gradients(),
        group=EVENTS,
        summary=f"{WHO} has gradients that stay NaN or infinite",
        description='That has lasted {{ $value | printf "%.0f" }} steps or more, so the run learns nothing. '
        "Its trainer may be hiding a NaN loss.",
    ),
    Alert(
        name="TrainingRankFailed",
        severity=CRITICAL,
        query=_first_failure(),
        group=EVENTS,
        summary=WHO + ' {{ if eq $labels.reason "killed" }}was killed{{ else }}failed: {{ $labels.reason }}{{ end }}',
        description="It was the first rank to go, on {{ $labels.instance }}."
        "{{ if $labels.type }} {{ $labels.type }}: {{ $labels.message }}{{ end }}",
    ),
    *_lost_alerts(),
)
