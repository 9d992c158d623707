"""Starts the GPU probes once the script itself has initialised CUDA, and samples the allocator between steps."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from otel_train.recording.probe_runner import ProbeRunner, Task

if TYPE_CHECKING:  # the GPU probes are imported once there is a GPU
    from otel_train.probes.torch_allocator import Gpu, TorchAllocator

# How long the training thread waits for a background reading, which takes microseconds, to finish.
_PATIENCE_SECONDS = 0.005


class GpuWatch:
    def __init__(
        self, probes: ProbeRunner, sole_rank: bool, monotonic: Callable[[], float], on_peak: Callable[[float], None]
    ) -> None:
        self._on_peak = on_peak
        self._peaks: list[float] = []
        self._probes = probes
        self._sole_rank = sole_rank
        self._monotonic = monotonic
        self._allocator: tuple[TorchAllocator, Task] | None = None

    def sample(self, training_thread: int) -> None:
        """Reading with each step keeps a peak that is reset right after it."""
        if self._allocator is None:
            cuda: Any = getattr(sys.modules.get("torch"), "cuda", None)
            if cuda is None or not cuda.is_initialized():
                return
            from otel_train.probes.torch_allocator import TorchAllocator

            allocator = TorchAllocator(cuda, self._sole_rank, self._watch_device, self._monotonic)
            self._allocator = allocator, self._probes.add(allocator)
        allocator, task = self._allocator
        allocator.training_thread = training_thread
        self._probes.run(task, _PATIENCE_SECONDS)

    def _watch_device(self, gpu: Gpu) -> None:
        from otel_train.probes.nvml import nvml_probes
        from otel_train.probes.peak_flops import peak_flops

        self._peaks.append(peak_flops(gpu.model) or math.inf)  # one unknown GPU makes the sum unknown
        self._on_peak(sum(self._peaks))
        # ROCm builds of torch answer as `cuda` too, and have no NVML.
        if not getattr(getattr(sys.modules["torch"], "version", None), "hip", None):
            for probe in nvml_probes(gpu):
                self._probes.add(probe)
