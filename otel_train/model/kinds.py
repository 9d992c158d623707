"""The kinds and severities of findings. These names are public."""

from __future__ import annotations

from collections.abc import Iterable

NOTICE, WARNING, CRITICAL = SEVERITIES = ("notice", "warning", "critical")

GPU_FAULT, NONFINITE_LOSS, NONFINITE_GRADIENTS = "gpu_fault", "nonfinite_loss", "nonfinite_gradients"
FAILURE, LOST, RESTART_LOOP, STALL = "failure", "lost", "restart_loop", "stall"
CHECKPOINT_FAILED, NOT_LEARNING, STRAGGLER = "checkpoint_failed", "not_learning", "straggler"
GPU_MEMORY, HOST_MEMORY, LOSS_SPIKE, THROUGHPUT_DROP = "gpu_memory", "host_memory", "loss_spike", "throughput_drop"

# Each kind has its alert, and comes before the kinds that it can cause.
ALERTS = {
    GPU_FAULT: "TrainingGpuFault",
    NONFINITE_LOSS: "TrainingLossNotFinite",
    NONFINITE_GRADIENTS: "TrainingGradientsNotFinite",
    LOST: "TrainingRankLost",
    FAILURE: "TrainingRankFailed",
    RESTART_LOOP: "TrainingRestartLoop",
    STALL: "TrainingStalled",
    CHECKPOINT_FAILED: "TrainingCheckpointFailed",
    NOT_LEARNING: "TrainingNotLearning",
    GPU_MEMORY: "TrainingGpuOomRisk",
    HOST_MEMORY: "TrainingHostOomRisk",
    STRAGGLER: "TrainingStraggler",
    LOSS_SPIKE: "TrainingLossSpike",
    THROUGHPUT_DROP: "TrainingThroughputDrop",
}
KINDS = tuple(ALERTS)


def is_known(kind: str, severity: str) -> bool:
    """A stored finding may be of a later release, which knows more kinds."""
    return kind in KINDS and severity in SEVERITIES


def parse_kinds(texts: Iterable[str]) -> tuple[str, ...]:
    """Return the kinds in lists such as "stall,failure". An unknown one raises ValueError."""
    kinds = tuple(dict.fromkeys(" ".join(texts).lower().replace(",", " ").split()))
    if unknown := [kind for kind in kinds if kind not in ALERTS]:
        raise ValueError(f"There is no such kind of finding as {unknown[0]!r}. Choose from {', '.join(KINDS)}.")
    return kinds
