"""The few lines that end a launch."""

from __future__ import annotations

import datetime
from collections.abc import Iterable, Iterator, Sequence

from otel_train.diagnosis.finding import JOB_ENDED, Finding
from otel_train.diagnosis.wording import lines_of, shares
from otel_train.model import kinds
from otel_train.model.text import for_terminal
from otel_train.store.snapshot import Snapshot
from otel_train.store.view import RankView
from otel_train.store.viewing import view_of

_MAX_FINDINGS = 5
# A job can exit with status 0 and be worthless.
_UNMENDED = {
    kinds.NONFINITE_LOSS: "its loss is NaN or infinite",
    kinds.NONFINITE_GRADIENTS: "its gradients are NaN or infinite",
    kinds.FAILURE: "a rank failed",
    kinds.CHECKPOINT_FAILED: "its last checkpoint failed",
    kinds.NOT_LEARNING: "it had stopped learning",
    kinds.GPU_FAULT: "a GPU is faulty",
}


def summary_lines(
    ranks: list[Snapshot],
    outcome: str,
    seconds: float,
    peak_resident: float,
    now: float,
    findings: Sequence[Finding] = (),
) -> list[str]:
    views = [view_of(rank, now) for rank in ranks]
    names = ", ".join(dict.fromkeys(rank.key.run for rank in views)) or "the job"
    shown = [finding for finding in findings if not finding.was_only_a_pause]
    length = datetime.timedelta(seconds=round(seconds))
    headline = f"otel-train: {names} {outcome} after {length}"
    unmended = [_UNMENDED[one.kind] for one in shown if one.ended is None and one.kind in _UNMENDED]
    if outcome == "finished" and unmended:
        headline = f"otel-train: {names} exited after {length}, but {unmended[0]}"
    lines = {
        "  training": _training(views),
        "  throughput": ", ".join(_throughput(views)),
        "  peak memory": ", ".join(_memory(views, peak_resident)),
        "  time": shares(rank.stage_seconds for rank in views),
        "  steps' time": shares(rank.section_seconds for rank in views),
    }
    figures = [f"{title}: {text}" for title, text in lines.items() if text]
    return list(map(for_terminal, (headline, *_findings(shown), *figures)))


def _findings(findings: Sequence[Finding]) -> Iterator[str]:
    """Tell the first finding in full, and the next few in a line each."""
    for number, finding in enumerate(findings[:_MAX_FINDINGS]):
        summary, *details = lines_of(finding)
        is_past = finding.ended is not None and finding.outcome != JOB_ENDED
        yield f"  {'earlier' if is_past else finding.severity}: {summary}"
        yield from (f"  {line}" for line in details if number == 0)
    if len(findings) > _MAX_FINDINGS:
        yield f"  `otel-train status` has {len(findings) - _MAX_FINDINGS} more."


def _training(ranks: list[RankView]) -> str:
    steps, losses = _known(rank.progress.step for rank in ranks), _known(rank.loss.last for rank in ranks)
    parts = [f"{len(ranks)} rank{'s' * (len(ranks) != 1)}"] if steps or losses else []
    parts += [f"step {max(steps):,.0f}"] if steps else []
    parts += [f"last loss {sum(losses) / len(losses):.4g}"] if losses else []
    return ", ".join(parts)


def _throughput(ranks: list[RankView]) -> Iterator[str]:
    """Yield the rates of /metrics at the last step, summed over the ranks. Steps are shared, so theirs is a mean."""
    rates = [rank.last_rates for rank in _last_to_run([rank for rank in ranks if any(rank.last_rates)])]
    steps = _known(one.steps for one in rates)
    totals = {
        "tokens": sum(_known(one.tokens for one in rates)),
        "samples": sum(_known(one.samples for one in rates)),
        "steps": sum(steps) / len(steps) if steps else 0.0,
    }
    for unit, rate in totals.items():
        if rate:
            yield f"{rate:,.0f} {unit}/s" if rate >= 100 else f"{rate:.3g} {unit}/s"


def _last_to_run(ranks: list[RankView]) -> list[RankView]:
    """Leave out the ranks that had ended when the last one started, as in a sweep. Their rates do not add up."""
    last_start = max((min(rank.started or 0.0, rank.heartbeat) for rank in ranks), default=0.0)
    return [rank for rank in ranks if rank.heartbeat >= last_start]


def _memory(ranks: list[RankView], peak_resident: float) -> Iterator[str]:
    peaks = [(peak, rank.key.rank) for rank in ranks for peak in _known(gpu.allocated_peak for gpu in rank.gpus)]
    if peaks:
        peak, number = max(peaks)
        yield f"{peak / 2**30:.2f} GiB on the GPU of rank {number}"
    yield f"{peak_resident / 2**30:.2f} GiB in the largest process"


def _known(figures: Iterable[float | None]) -> list[float]:
    return [figure for figure in figures if figure is not None]
