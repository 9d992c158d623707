"""When a run that makes no progress warns. This follows otel_train/diagnosis/checks/stall.py."""

from __future__ import annotations

from grafana.generator.alerts import holdups
from grafana.generator.alerts.contact import PROGRESS
from grafana.generator.alerts.holdups import (
    EVIDENCE,
    FROZEN,
    HAS_TRAINED,
    HOLDERS,
    PROGRESSING,
    QUIET,
    SILENCE,
    SILENCES,
    STALLS,
    STARTING,
    WAIT,
    WAITING,
    doing,
    unchanged,
)
from grafana.generator.alerts.rule import CRITICAL, WARNING, Alert, Group, Part
from grafana.generator.alerts.signals import UNLESS_ENDED
from grafana.generator.alerts.texts import HOST, RUN_NAME, cases, note_if
from grafana.generator.promql import OF_RUN, RANK, RUN, ranks_in
from grafana.generator.tunables import SLACK, Amount, limits
from otel_train.model.stall_limit import UNKNOWN_STAGE_STALL_LIMIT
from otel_train.store import activity

_LONG_STALLS = Group("long-stalls", limits.SLOW_INTERVAL)
_PATIENCE = Group("stall-patience", limits.TREND_INTERVAL)

_LIMIT = "training_stall_limit_seconds"
# This has one series for a followed log's whole run, and none for other runs. It must outlast a failed scrape.
_OPEN_ENDED = f"last_over_time(training_open_ended[{limits.EVENT_MEMORY:span}])"
_TIMEOUT = "training_collective_timeout_seconds"
_HAS_OWN_LIMIT = SILENCE + '{has_own_limit="true"}'


def _busy_elsewhere(seconds: Amount) -> str:
    window = seconds + 2 * SLACK
    in_other_stage = f'max_over_time(training_stage{{stage!="training"}}[{window:span}]) == 1'
    in_other_phase = f'changes(training_steps_total{{phase!="train"}}[{window:span}]) > 0'
    busy = f"group by ({RANK}) ({in_other_stage} or {in_other_phase}) {UNLESS_ENDED}"
    # Nobody waits for a rank that only ever evaluates.
    return f"{busy} and on ({RANK}) ({HAS_TRAINED} or {STARTING})"


def _finished() -> str:
    """Return the runs in which every rank is past its last step, and not all wait."""
    is_past = f'({SILENCE}{{has_left_loop="true"}} or training_progress_ratio >= 1)'
    return f"group by ({RUN}) ({HOLDERS}) unless on ({RUN}) (({HOLDERS} or {WAITING}) unless on ({RANK}) {is_past})"


def _long_wait() -> str:
    """Return how long ranks have waited for ones at rest, in a stage of unknown length or after the last step."""
    waited = f"max by ({RUN}) ({WAIT} and on ({RANK}) {WAITING})"
    # The rank that they wait for may have made progress for most of that time.
    rested = f"min by ({RUN}) (timestamp({PROGRESS}) - {PROGRESS} and on ({RANK}) {HOLDERS})"
    has_known_length = f"{HOLDERS} and on ({RANK}) {_LIMIT} != {UNKNOWN_STAGE_STALL_LIMIT:g}"
    return f"({rested} < {waited} or {waited}) unless on ({RUN}) ({has_known_length} unless on ({RUN}) {_FINISHED})"


_BUSY = Part("busy_warning", _busy_elsewhere(limits.STALL_EXCUSE_LASTS), EVIDENCE, lingers=True)
# Some scripts record steps on rank 0 alone.
_ONLOOKERS = Part("onlookers", f"{STARTING} and on ({RUN}) ({HAS_TRAINED} {UNLESS_ENDED})", EVIDENCE, lingers=True)
_FINISHED = Part("finished", _finished(), EVIDENCE, lingers=True)
_LONG_WAIT = Part("long_wait", _long_wait(), _PATIENCE)
_WAS_BUSY = f"last_over_time({doing(activity.BUSY)}[{limits.BUSY_WITHIN + 2 * SLACK:span}])"
_AT_WORK = Part("at_work", f"group by ({RUN}) ({_WAS_BUSY} and on ({RANK}) {HOLDERS})", STALLS)


def _near_timeout() -> str:
    def past(share: Amount) -> str:
        return f"max by ({RUN}) ({WAIT} > {share} * {_TIMEOUT} and on ({RANK}) {QUIET})"

    early = f"{past(limits.STALL_TIMEOUT_SHARE)} unless on ({RUN}) ({_AT_WORK} or {PROGRESSING})"
    return f"{early} or {past(limits.BUSY_TIMEOUT_SHARE)}"


def _hopeless() -> str:
    """Return how long every waiting rank has waited, where the wait can never end."""
    runs = f"({holdups.MISMATCH} or {doing(activity.RAISING)} {UNLESS_ENDED})"
    return f"min by ({RUN}) ({WAIT} and on ({RANK}) {WAITING}) and on ({RUN}) {runs}"


_NEAR_TIMEOUT = Part("wait_near_timeout", _near_timeout(), SILENCES)
_HOPELESS = Part("hopeless_wait", _hopeless(), _PATIENCE)

_FINDINGS = {
    "heartbeat": "is frozen",
    "exception": "is still handling an exception",
    "exit": "has ended before the others",
    "lost": "is out of contact",
    "absent": "has never arrived",
    "collectives": "has not joined a collective",
    "minority": "is in another collective than most",
    "silence": "is silent",
}
_WITHOUT_RANK = {
    "all_waiting": ("all ranks wait in a collective", "That points to a GPU, the network or mismatched collectives."),
    "mismatch": ("its ranks wait in different collectives", "We cannot tell which is wrong."),
    "silence": ("we cannot tell which rank is at fault", "Compare the ranks' stacks."),
}
_SUMMARY = (
    f"{RUN_NAME} has stalled, and "
    "{{ if $labels.rank }}rank {{ $labels.rank }} "
    + cases("$labels.evidence", _FINDINGS)
    + "{{ else }}"
    + cases("$labels.evidence", {name: texts[0] for name, texts in _WITHOUT_RANK.items()})
    + "{{ end }}"
)
_DESCRIPTION = (
    "No progress for {{ $value | humanizeDuration }}. "
    "{{ if $labels.rank }}That rank is on "
    + HOST
    + ".{{ else }}"
    + cases("$labels.evidence", {name: texts[1] for name, texts in _WITHOUT_RANK.items()})
    + "{{ end }}"
)
_NOTE = (
    "{{ if $labels.rank }}"
    + note_if(f"topk(1, {SILENCE}{{SAME}})", f"It {holdups.DEED}", RANK)
    + "{{ else }}"
    + note_if(
        f"topk(3, {ranks_in(SILENCE + '{SAME}', 'activity', 'where', 'error', 'operation')})",
        '{{ .Value | printf "%.0f" }} of them ' + holdups.DEED,
        RUN,
    )
    + "{{ end }}"
    + note_if(
        _NEAR_TIMEOUT.name + "{SAME}",
        f"A rank has waited for more than {limits.STALL_TIMEOUT_SHARE:percent} of its collective's timeout.",
        RUN,
    )
)


def _rules(severity: str, extra: Amount | int, group: Group) -> tuple[Alert | Part, ...]:
    """Return the rules for runs that have been stalled for `extra` seconds. A near timeout only ever warns."""
    quiet = f"{QUIET} and {unchanged(60 + extra)}" if extra else QUIET
    limit = f"{_LIMIT} + {extra}" if extra else _LIMIT
    overdue = Part(
        f"overdue_{severity}", f"timestamp({PROGRESS}) - {PROGRESS} > {limit} and {quiet}", group, is_wide=True
    )
    busy = Part(f"busy_{severity}", _busy_elsewhere(limits.STALL_EXCUSE_LASTS + extra), group) if extra else _BUSY
    late = f"{overdue} unless on ({RANK}) {_ONLOOKERS}"
    worth_waiting_for = f"({busy} unless on ({RANK}) {overdue})"
    past_limit = Part(
        f"past_limit_{severity}",
        f"max by ({RUN}) ({late}) unless on ({RUN}) {worth_waiting_for} "
        # A rank that only waits has a heartbeat.
        f"or max by ({RUN}) ({late} and on ({RANK}) {FROZEN})",
        group,
    )
    is_patient = f"(({_AT_WORK} or {_FINISHED}) unless on ({RUN}) {_HAS_OWN_LIMIT})"
    in_vain = f"({_HOPELESS} > {limits.DEADLOCK_WARNING + extra} or {_LONG_WAIT} > {limits.WAITED_FOR_WARNING + extra})"
    reasons = (
        f"{past_limit} unless {is_patient}",
        f"{past_limit} > {limits.BUSY_WARNING + extra}",
        *([] if extra else [_NEAR_TIMEOUT.name]),
        f"{in_vain} unless on ({RUN}) ({_AT_WORK} or {PROGRESSING} or {_HAS_OWN_LIMIT})",
    )
    stalled = " or ".join(reasons)
    if severity == CRITICAL:
        stalled = f"({stalled}) unless on ({RUN}) {_OPEN_ENDED}"
    return (
        busy,
        overdue,
        past_limit,
        Alert(
            name="TrainingStalled",
            severity=severity,
            query=f"{holdups.SUSPECT} + {OF_RUN} ({stalled})",
            group=group,
            hold=limits.STALL_HOLD,
            summary=_SUMMARY,
            description=_DESCRIPTION,
            note=_NOTE,
        ),
    )


RULES: tuple[Alert | Part, ...] = (
    *holdups.PARTS,
    *(_ONLOOKERS, _FINISHED, _LONG_WAIT, _HOPELESS, _AT_WORK, _NEAR_TIMEOUT),
    *_rules(WARNING, 0, STALLS),
    # This is no long hold, which one failed scrape would restart.
    *_rules(CRITICAL, limits.STALL_CRITICAL_AFTER, _LONG_STALLS),
)
