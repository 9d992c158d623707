"""Losses and gradients that are NaN or infinite."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence

from otel_train import catalog
from otel_train.diagnosis.finding import RESTARTED, Finding
from otel_train.diagnosis.job import Job, latest_step, numbers
from otel_train.diagnosis.wording import at_place, at_step, ranks_named, ranks_that, sentence, stack_lines, where_of
from otel_train.model import kinds, thresholds
from otel_train.store import evidence
from otel_train.store.evidence import NanOrigin
from otel_train.store.view import RankView

# The last gradient norms count as rising if they top the median of those before by this factor.
_RISE, _LAST_NORMS = 5.0, 3
_FROM_THE_BATCH = (evidence.INPUT, evidence.TARGET)
_BATCH_ADVICE = "Check the samples of that step, and how they are prepared."
_ADVICE = {
    **dict.fromkeys(_FROM_THE_BATCH, _BATCH_ADVICE),
    evidence.WEIGHT: "An earlier update spoiled the weights. Clip the gradients, and skip updates whose norm is NaN.",
    evidence.LAYER: "Look in that module for a logarithm, a root, a division or an overflow in half precision.",
    evidence.LOSS_FUNCTION: "Look for a logarithm of 0, or a mean over a batch whose targets are all masked.",
}


def check_loss(job: Job) -> Finding | None:
    last_time = max((rank.nonfinite.last_time or 0.0 for rank in job.ranks), default=0.0)
    if not last_time:
        return None
    struck = [rank for rank in job.ranks if (rank.nonfinite.last_time or 0.0) >= last_time - thresholds.INCIDENT_SPAN]
    onset = min(map(_onset, struck))
    first = [rank for rank in struck if _onset(rank) == onset]
    culprits = _culprits(job, first)
    shown = [rank for rank in first if rank.key.rank in culprits] or first
    origin = shown[0].evidence.nan_origin
    where = where_of(origin.stack) if origin else None
    step = None if onset == math.inf else onset // 1
    when = at_step(step, "in the evaluation after" if step != onset else "at")
    who = ranks_named(numbers(shown))
    if not culprits:
        who = "every rank at once" if len(first) >= job.size else f"{who}, and we cannot tell where it began"
    ended, outcome = _end(job, struck, last_time)
    return job.finding(
        kinds.NONFINITE_LOSS,
        kinds.CRITICAL if any(map(_has_not_recovered, struck)) else kinds.WARNING,
        culprits,
        f"had a NaN or infinite loss{when} on {who}{_source(origin)}{at_place(where)}",
        since=origin.time if origin else min(rank.nonfinite.last_time or last_time for rank in first),
        where=where,
        evidence=(*_spread(struck, onset), *_lead_up(shown[0], step), *_hints(origin)),
        advice=_ADVICE.get(origin.source if origin else "", "Resume from a checkpoint from before that step."),
        step=step,
        ended=ended,
        outcome=outcome,
        stacks=stack_lines([(f"rank {shown[0].key.rank}", origin.stack if origin else ())]),
    )


def check_gradients(job: Job) -> Finding | None:
    def is_stuck(rank: RankView) -> bool:
        streak = rank.nonfinite.gradient_streak or 0.0
        # Hugging Face's Trainer prints 0 when all losses since its last line were NaN.
        return streak >= thresholds.GRADIENT_STREAK or (streak > 0 and rank.loss.last == 0)

    stuck = [rank for rank in job.ranks if is_stuck(rank)]
    if not stuck or any(_is_nonfinite(rank.loss.last) for rank in job.ranks):
        return None
    steps, step = max(rank.nonfinite.gradient_streak or 0.0 for rank in stuck), latest_step(stuck)
    scale = stuck[0].evidence.loss_scale
    return job.finding(
        kinds.NONFINITE_GRADIENTS,
        kinds.CRITICAL,
        job.singled_out(stuck, [rank for rank in job.ranks if rank.gradient_norm is not None]),
        f"has had NaN or infinite gradients for {steps:,.0f} steps{at_step(step, 'up to')}, "
        f"on {ranks_named(numbers(stuck))}",
        since=min(rank.progress.last_time or job.now for rank in stuck),
        evidence=() if scale is None else (f"GradScaler's scale has fallen to {scale:g}.",),
        advice="The run learns nothing. Try bf16, or torch.autograd.set_detect_anomaly(True) to find the operation.",
        step=step,
    )


def _is_nonfinite(loss: float | None) -> bool:
    return loss is not None and not math.isfinite(loss)


def _onset(rank: RankView) -> float:
    return math.inf if rank.nonfinite.onset_step is None else rank.nonfinite.onset_step


def _culprits(job: Job, first: Sequence[RankView]) -> list[int]:
    """Return the ranks on which the NaN arose, or none if we cannot tell.

    One rank's NaN reaches the others' weights through the gradients, so their losses show it a step later.
    """
    sources = {rank.key.rank: origin.source for rank in first if (origin := rank.evidence.nan_origin)}
    if job.size > 1:
        from_batch = [number for number, source in sources.items() if source in _FROM_THE_BATCH]
        own = from_batch or [
            number for number, source in sources.items() if source in _ADVICE.keys() - {evidence.WEIGHT}
        ]
        if 0 < len(own) < job.size and (from_batch or len(job.ranks) == 1 or len(own) < len(job.ranks)):
            return own
        if set(sources.values()) == {evidence.WEIGHT}:
            return []
    return job.singled_out(first, [rank for rank in job.ranks if _reports_loss(rank)])


def _reports_loss(rank: RankView) -> bool:
    """Whether the rank has a loss, or has yet to end a step. In a pipeline only the last stage has one."""
    return rank.loss.last is not None or bool(rank.nonfinite.last_time) or not rank.progress.steps_recorded


def _has_not_recovered(rank: RankView) -> bool:
    if rank.state == catalog.FAILED and rank.last_failure and rank.last_failure.reason == "nonfinite":
        return True
    if not _is_nonfinite(rank.loss.last):
        return False
    # The average is of the finite losses of the last minute or so.
    persists = rank.loss.average is None and (rank.nonfinite.last_step or 0.0) >= _onset(rank) + 1
    return persists or rank.state not in (catalog.RUNNING, catalog.TERMINATED)


def _end(job: Job, struck: Sequence[RankView], last_time: float) -> tuple[float | None, str | None]:
    if restarts := [start for rank in struck if (start := rank.started or 0.0) > last_time and not rank.from_log]:
        return min(restarts), RESTARTED
    if any(_is_nonfinite(rank.loss.last) or _has_not_recovered(rank) for rank in struck):
        return None, None
    # It stays open for a while, so that a loss which overflows now and then makes one finding and not many.
    end = last_time + thresholds.EVENT_MEMORY
    if not job.running:
        end = min(end, max(last_time, *(rank.heartbeat for rank in job.ranks)))
    return (end, "the training loss is finite") if end <= job.now else (None, None)


def _source(origin: NanOrigin | None) -> str:
    if not origin or origin.source == evidence.HIDDEN:
        return ""
    operation = f" ({origin.operation})" if origin.operation else ""
    return {
        evidence.INPUT: ": it was in the batch's input",
        evidence.TARGET: ": it was in the batch's target",
        evidence.WEIGHT: f": it was in the weight {origin.module}" if origin.module else ": it was in a weight",
        evidence.LAYER: f": it arose in {origin.module or 'the model'}{operation}",
        evidence.LOSS_FUNCTION: f": it arose in the loss function{operation}",
    }.get(origin.source, "")


def _spread(struck: Sequence[RankView], onset: float) -> Iterator[str]:
    if later := [rank for rank in struck if onset < _onset(rank) < math.inf]:
        first = min(map(_onset, later))
        when = at_step(first // 1, "after" if first % 1 else "from")
        yield sentence(ranks_that(numbers(later), "followed", "followed") + when)


def _lead_up(rank: RankView, step: float | None) -> Iterator[str]:
    """Say what the gradient norms did in the steps before."""
    rows = [row for row in rank.journal or () if step is not None and row.step < step]
    norms = [row.gradient_norm for row in rows if row.gradient_norm is not None]
    if norms and not math.isfinite(norms[-1]):
        yield "The gradient norm was NaN or infinite a step earlier, while the loss was still finite."
    elif len(finite := list(filter(math.isfinite, norms))) > 2 * _LAST_NORMS:
        usual, last = statistics.median(finite[:-_LAST_NORMS]), max(finite[-_LAST_NORMS:])
        if last > _RISE * usual:
            yield f"The gradient norm had risen from about {usual:.3g} to {last:.3g}, as when a run diverges."
        else:
            yield f"It came suddenly: the gradient norm was {finite[-1]:.3g}, and usually {usual:.3g}."


def _hints(origin: NanOrigin | None) -> Iterator[str]:
    if origin and origin.source == evidence.HIDDEN:
        yield "Its origin is hidden, as by activation checkpointing or torch.compile."
