"""The rank that the others wait for."""

from __future__ import annotations

from grafana.generator import thresholds as limits
from grafana.generator.alerts.rule import TRENDS, WARNING, WHO, Alert
from grafana.generator.promql import RANK, RUN, call, highest, join, over, per_run, while_running

_STEPS = 'training_steps_total{phase="train"}'
# Ranks are compared only with those that have the same part of the model.
_PEERS = f"on ({RUN}, group) group_left ()"


def _per_step(sections: str, window: int, offset: int) -> str:
    """Not a share of the step, which would rise on all the others while one rank evaluates alone."""
    seconds = over("rate", f'training_section_time_seconds_total{{section=~"{sections}"}}', window, offset)
    steps = over("rate", _STEPS, window, offset) + f" >= {limits.STRAGGLER_STEPS} / {window}"
    return join(f"/ on ({RANK}) group_left ()", call("sum without (section) ", seconds), steps)


def _excess(sections: str, window: int, offset: int = 0) -> str:
    own = _per_step(sections, window, offset)
    return join(f"- {_PEERS}", own, call(f"quantile by ({RUN}, group) ", 0.25, own))


def _share_lost(window: int, offset: int = 0) -> str:
    share = join("/", _excess("data|compute", window, offset), _per_step(".+", window, offset))
    return join(">", share, limits.STRAGGLER_SHARE)


def _slow_through(window: int) -> str:
    """In two windows in a row, so that one hiccup is not enough."""
    slow = while_running(join("and", _share_lost(window), _share_lost(window, window)))
    # In steps of 10%, as a change of rank would be a new alert.
    worst = join("and", slow, highest(call("floor", join("*", 10, slow))))
    in_data = join(">", _excess("data", window), _excess("compute", window))
    in_compute = join(f"and on ({RANK})", worst, 'training_section_time_seconds_total{section="data"}')
    labelled = (
        call("label_replace", ranks, f'"section", "{section}", "", ""')
        for section, ranks in (("data", join("and", worst, in_data)), ("compute", in_compute), ("unknown", worst))
    )
    return join(f"or on ({RUN})", *labelled)


def _straggler() -> str:
    short, long = limits.STRAGGLER_WINDOWS
    has_quick_steps = (
        per_run("max", over("increase", _STEPS, long)) + f" > {2 * limits.STRAGGLER_STEPS * long // short}"
    )
    return join(
        f"or on ({RUN})", _slow_through(short), join(f"unless on ({RUN})", _slow_through(long), has_quick_steps)
    )


ALERTS = (
    Alert(
        name="TrainingStraggler",
        severity=WARNING,
        query=_straggler(),
        group=TRENDS,
        summary=WHO + " holds the others up with slow "
        '{{ if eq $labels.section "unknown" }}data or compute{{ else }}{{ $labels.section }}{{ end }}',
        description="It takes {{ $value | humanizePercentage }} of each step longer than its peers, which wait for it. "
        "It is on {{ $labels.instance }}.",
    ),
)
