"""One rank's state in plain fields, for `otel-train status`, the page and the report."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from otel_train import catalog
from otel_train.diagnosis.finding import Finding
from otel_train.diagnosis.standing import counts_as_silent
from otel_train.diagnosis.wording import at_place, where_of
from otel_train.model import kinds
from otel_train.model.text import error_text
from otel_train.model.thresholds import EVENT_MEMORY
from otel_train.store import strict_json
from otel_train.store.view import Gpu, RankView

_STATE_ORDER = (catalog.KILLED, catalog.FAILED, catalog.RUNNING, catalog.TERMINATED, catalog.COMPLETE)


def rank_status(rank: RankView, findings: Sequence[Finding] = ()) -> dict[str, Any]:
    """Return one rank's status as strict JSON. `findings` are the open ones of its run."""
    progress, gpu, number = rank.progress, _fullest_gpu(rank), rank.key.rank
    is_running = rank.state == catalog.RUNNING
    silence = max(rank.read_at - progress.last_time, 0.0) if is_running and progress.last_time else None
    stall = next((finding for finding in findings if finding.kind == kinds.STALL), None)
    is_stuck = bool(stall and silence and counts_as_silent(rank, silence))
    stalled_seconds = round(silence) if stall and silence and is_stuck and stall.reaches(kinds.WARNING) else None
    is_waiting = is_stuck and bool(rank.collectives.wait)
    stalled = (
        f"no progress for {stalled_seconds} s{', waiting for other ranks' * is_waiting}" if stalled_seconds else ""
    )
    stalled = stalled and stalled + at_place(where_of(rank.stack))
    problems = (_failure(rank), _cell_error(rank), _recent_nonfinite_loss(rank), stalled)
    has_no_pace = is_stuck or rank.stage == catalog.IDLE
    eta = progress.stage_eta if progress.ratio is None else progress.eta
    status: dict[str, Any] = strict_json.encode(
        {
            **rank.key._asdict(),
            "state": rank.state,
            "stage": rank.stage,
            "step": progress.step,
            "progress": progress.stage_ratio if progress.ratio is None else progress.ratio,
            "eta_seconds": None if has_no_pace else eta,
            "loss": rank.loss.last,
            "eval_loss": rank.eval_loss.last,
            "nonfinite_losses": rank.nonfinite.losses,
            "nonfinite_onset_step": rank.nonfinite.onset_step,
            "tokens_per_second": None if has_no_pace else rank.rates.tokens,
            "steps_per_second": None if has_no_pace else rank.rates.steps,
            "gpu_allocated_bytes": gpu.allocated,
            "gpu_peak_bytes": gpu.allocated_peak,
            "gpu_limit_bytes": gpu.limit,
            "host_resident_bytes": rank.host_memory.resident,
            "host_usage_bytes": rank.host_memory.usage,
            "host_limit_bytes": rank.host_memory.limit,
            "restarts": rank.restarts,
            "stalled_seconds": stalled_seconds,
            "silent_seconds": silence,
            "waiting": is_waiting,
            "at_fault_in": [one.kind for one in findings if number in one.ranks and one.reaches(kinds.WARNING)],
            "stack": list(map(str, rank.stack)),
            "problem": "; ".join(filter(None, problems)) or None,
        }
    )
    return status


def worst_first(rank: dict[str, Any]) -> tuple[bool, bool, int, float]:
    onset = rank["nonfinite_onset_step"] if rank["problem"] else None
    state = _STATE_ORDER.index(rank["state"]) if rank["state"] in _STATE_ORDER else -1
    return not rank["at_fault_in"], not rank["problem"], state, math.inf if onset is None else float(onset)


def _fullest_gpu(rank: RankView) -> Gpu:
    if with_peaks := [gpu for gpu in rank.gpus if gpu.allocated_peak is not None]:
        return max(with_peaks, key=lambda gpu: (gpu.allocated_peak or 0) / (gpu.limit or 1))
    # A log may tell the memory in use and no peak. Its GPU has no number.
    return next((gpu for gpu in rank.gpus if gpu.number is None), Gpu())


def _failure(rank: RankView) -> str | None:
    if rank.state == catalog.KILLED:
        return "vanished without an exception (SIGKILL, host OOM or a crash)"
    if rank.state != catalog.FAILED:
        return None
    failure = rank.last_failure
    return ": ".join(filter(None, (failure.reason, failure.type, failure.message))) if failure else "failed"


def _cell_error(rank: RankView) -> str | None:
    if not (error := rank.evidence.cell_error):
        return None
    return f"the last cell failed{at_place(where_of(error.stack))}: {error_text(error.type, error.message)}"


def _recent_nonfinite_loss(rank: RankView) -> str | None:
    """Describe a NaN or infinite loss for as long as its alert lasts."""
    last_time, onset = rank.nonfinite.last_time, rank.nonfinite.onset_step
    if not (last_time and rank.heartbeat - last_time < EVENT_MEMORY):
        return None
    when = "" if onset is None else f" {'after' if onset % 1 else 'at'} step {onset // 1:.0f}"
    return f"loss not finite{when}"
