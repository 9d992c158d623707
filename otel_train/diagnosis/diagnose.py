"""`diagnose`: from the views of a run's ranks to what is wrong with it now."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from otel_train.diagnosis.checks import (
    checkpoints,
    failure,
    gpu_fault,
    lost,
    memory,
    nonfinite,
    not_learning,
    stall,
    straggler,
    trends,
)
from otel_train.diagnosis.finding import Finding
from otel_train.diagnosis.job import Job
from otel_train.diagnosis.past import Past
from otel_train.model import kinds
from otel_train.store.view import RankView

CHECKS: dict[str, Callable[[Job], Finding | None]] = {
    kinds.GPU_FAULT: gpu_fault.check,
    kinds.NONFINITE_LOSS: nonfinite.check_loss,
    kinds.NONFINITE_GRADIENTS: nonfinite.check_gradients,
    kinds.LOST: lost.check,
    kinds.FAILURE: failure.check,
    kinds.RESTART_LOOP: trends.check_restarts,
    kinds.STALL: stall.check,
    kinds.CHECKPOINT_FAILED: checkpoints.check,
    kinds.NOT_LEARNING: not_learning.check,
    kinds.GPU_MEMORY: memory.check_gpus,
    kinds.HOST_MEMORY: memory.check_host,
    kinds.STRAGGLER: straggler.check,
    kinds.LOSS_SPIKE: trends.check_loss_spike,
    kinds.THROUGHPUT_DROP: trends.check_throughput,
}


def diagnose(
    ranks: Sequence[RankView],
    now: float,
    past: Past | None = None,
    on_error: Callable[[str, Exception], None] | None = None,
    out_of_contact: Sequence[RankView] = (),
) -> list[Finding]:
    """Return the findings of one run. Without its past, trends are not seen.

    With `on_error`, a check that raises is reported there by its kind, and the others still run.
    """
    job, findings = Job(ranks, now, past or Past(), out_of_contact), []
    for kind, check in CHECKS.items():
        try:
            if finding := check(job):
                findings.append(finding)
        except Exception as error:
            if not on_error:
                raise
            on_error(kind, error)
    return causes_first(findings)


def causes_first(findings: Iterable[Finding]) -> list[Finding]:
    """Order the findings of one run: the gravest first, but each after the finding that explains it."""

    def own_place(finding: Finding) -> tuple[object, ...]:
        is_over = finding.ended is not None
        gravity = -kinds.SEVERITIES.index(finding.severity)
        return is_over, gravity, -finding.since if is_over else 0.0, kinds.KINDS.index(finding.kind)

    ordered = sorted(findings, key=own_place)
    for effect in list(ordered):
        causes = (one for one in ordered[ordered.index(effect) :] if _explains(one, effect))
        if cause := next(causes, None):
            ordered.remove(cause)
            ordered.insert(ordered.index(effect), cause)
    return ordered


def _explains(cause: Finding, effect: Finding) -> bool:
    return cause.kind == effect.follows and (cause.ended is None or cause.ended >= effect.since)
