"""Puts one rank's failure into words."""

from __future__ import annotations

from collections.abc import Iterator

from otel_train import catalog
from otel_train.diagnosis.job import has_failed, host_memory_used
from otel_train.diagnosis.wording import listed, size
from otel_train.model import thresholds
from otel_train.model.text import error_text
from otel_train.store.activity import has_save_ended_rank
from otel_train.store.view import Failure, RankView

SAVE_ADVICE = "Check the free space, the quota and the permissions of the checkpoint's folder."

_HOLDERS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "activations": "activations and other tensors",
    "tensors": "tensors",
    "fragmentation": "fragmentation",
    "outside_allocator": "this process outside its allocator",
    "other_processes": "other processes",
}
_OOM_ADVICE = {
    "activations": "Lower the batch size or the sequence length, or turn on activation checkpointing.",
    "fragmentation": "Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    "other_processes": "See with nvidia-smi what else runs on that GPU.",
    **dict.fromkeys(("weights", "gradients", "optimizer"), "Shard the model's state, with FSDP or ZeRO."),
}
_ADVICE = {
    "oom": "Lower the batch size, or give the job more memory.",
    "nonfinite": "Resume from a checkpoint from before the first NaN.",
    "hardware": "Take the node out of service, and check its GPU with nvidia-smi -q and dmesg.",
    "collective_timeout": "Run `otel-train status` on the other nodes, to find the rank that did not wait.",
    "network": "Look for a rank that ended on another node. If there is none, check the network.",
    "killed": "Look in dmesg for the OOM killer, and in the job's output for a crash.",
}


def deed(rank: RankView, failure: Failure) -> tuple[str, str]:
    """Return what happened, as it is said of one rank and of several."""
    if failure.reason == catalog.KILLED:
        return "was killed, or crashed without an exception", "were killed, or crashed without an exception"
    error = error_text(failure.type, failure.message)
    if failure.reason == "oom":
        text = "ran out of GPU memory" if rank.gpu_ooms else f"ran out of memory ({error})"
    elif was_saving(rank):
        saves = rank.evidence.failed_saves
        text = f"could not save a checkpoint ({error_text(saves.last.type, saves.last.message) if saves else error})"
    elif failure.type == "SystemExit":
        text = f"exited with {failure.message}"
    else:
        text = f"raised {error}" if failure.type else f"failed ({error or failure.reason})"
    return text, text


def was_saving(rank: RankView) -> bool:
    """Whether the error that ended the rank came from a checkpoint."""
    saves, failure = rank.evidence.failed_saves, rank.last_failure
    if rank.state != catalog.FAILED or not failure or not saves:
        return False
    return has_save_ended_rank(saves, failure.type, rank.progress.last_time)


def circumstances(rank: RankView, failure: Failure) -> Iterator[str]:
    if failure.reason == "oom":
        for oom in rank.gpu_ooms:
            yield f"It asked for {size(oom.request)}{'' if oom.gpu is None else f' on GPU {oom.gpu}'}."
            held = sorted(oom.held.items(), key=lambda item: -item[1])
            if parts := [f"{_HOLDERS.get(holder, holder)} ({size(amount)})" for holder, amount in held if amount]:
                yield f"The memory was held by {listed(parts)}."
    used, limit = host_memory_used(rank.host_memory), rank.host_memory.limit
    if rank.state == catalog.KILLED and used and limit and used / limit > thresholds.HOST_NEAR_LIMIT:
        yield f"Host memory was at {used / limit:.0%} of its limit of {size(limit)}."
    if has_failed(rank) and rank.stage not in (None, catalog.TRAINING):
        yield f"It was in the stage {rank.stage}."


def advice(rank: RankView, failure: Failure) -> str:
    if failure.reason == "oom" and rank.gpu_ooms and (held := rank.gpu_ooms[0].held):
        return _OOM_ADVICE.get(max(held, key=held.__getitem__), _ADVICE["oom"])
    if was_saving(rank):
        return SAVE_ADVICE
    return _ADVICE.get(failure.reason, "Start with that rank's traceback in the job's output.")
