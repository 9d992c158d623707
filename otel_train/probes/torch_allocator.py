"""GPU memory from the books of torch's caching allocator. Reading them makes no CUDA context."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any

from otel_train import catalog
from otel_train.probes.base import Reading

_PEAKS = (("allocated_bytes", catalog.GPU_ALLOCATED_PEAK), ("reserved_bytes", catalog.GPU_RESERVED_PEAK))
_COUNTS = (("num_alloc_retries", catalog.GPU_RETRIES), ("num_ooms", catalog.GPU_OOMS))
_SEARCH_SECONDS = 1.0
_REACHABLE_LIFETIME = 15.0


class Gpu:
    """One CUDA device on which this process has allocated memory."""

    def __init__(self, cuda: Any, index: int, monotonic: Callable[[], float]) -> None:
        properties = cuda.get_device_properties(index)
        self.index = index
        self.labels = (("gpu", str(index)),)
        self.cuda_uuid = str(getattr(properties, "uuid", ""))
        # NVML corrects this under MIG, where dcgm-exporter goes by the parent's.
        self.uuid = self.cuda_uuid and f"GPU-{self.cuda_uuid}"
        self._cuda = cuda
        self._monotonic = monotonic
        self.model = str(properties.name)
        self._total = int(properties.total_memory)
        self._reachable: tuple[int, float] | None = None
        self._fraction = 1.0
        self._seen: dict[str, int] = {}

    def note_memory_fraction(self) -> None:
        """Call this on the training thread. In older versions of torch the call makes its device the current one."""
        if hasattr(self._cuda, "get_per_process_memory_fraction"):
            with self._cuda.device(self.index):
                self._fraction = self._cuda.get_per_process_memory_fraction(self.index)

    def note_free_memory(self, free: int) -> None:
        """The CUDA context and other processes take memory that the allocator can never have."""
        reserved = self._cuda.memory_stats_as_nested_dict(self.index)["reserved_bytes"]["all"]["current"]
        self._reachable = (free + reserved, self._monotonic())

    def read(self) -> Iterator[Reading]:
        stats = self._cuda.memory_stats_as_nested_dict(self.index)
        reserved = stats["reserved_bytes"]["all"]["current"]
        info = (*self.labels, ("uuid", self.uuid), ("model", self.model))
        yield Reading(catalog.GPU_INFO, 1, info, lasting=True)
        yield Reading(catalog.GPU_ALLOCATED, stats["allocated_bytes"]["all"]["current"], self.labels)
        yield Reading(catalog.GPU_RESERVED, reserved, self.labels)
        yield Reading(catalog.GPU_LIMIT, self._limit(reserved), self.labels)
        # Other libraries reset torch's peaks and counts, so we keep our own.
        for key, metric in _PEAKS:
            self._seen[key] = max(self._seen.get(key, 0), stats[key]["all"]["peak"])
            yield Reading(metric, self._seen[key], self.labels, lasting=True)
        for key, metric in _COUNTS:
            count, before = stats[key], self._seen.get(key, 0)
            self._seen[key] = count
            yield Reading(metric, count - before if count >= before else count, self.labels)

    def _limit(self, reserved: int) -> int:
        limit = int(self._total * self._fraction)
        if self._reachable and self._monotonic() - self._reachable[1] <= _REACHABLE_LIFETIME:
            limit = min(limit, max(self._reachable[0], reserved))
        return limit


class TorchAllocator:
    """Memory of this rank's GPUs. Create it only once CUDA is initialised."""

    def __init__(
        self, cuda: Any, sole_rank: bool, on_new_gpu: Callable[[Gpu], None], monotonic: Callable[[], float]
    ) -> None:
        self.labels = {"probe": "torch_allocator"}
        self._cuda = cuda
        self._sole_rank = sole_rank
        self._on_new_gpu = on_new_gpu
        self._monotonic = monotonic
        self._gpus: dict[int, Gpu] = {}
        self._next_search = 0.0
        self.training_thread: int | None = None

    def read(self) -> Iterator[Reading]:
        # The current device is per thread, and other threads start on device 0.
        if threading.get_ident() == self.training_thread and (not self._gpus or self._monotonic() >= self._next_search):
            self._next_search = self._monotonic() + _SEARCH_SECONDS
            self._find_gpus()
        for gpu in self._gpus.values():
            yield from gpu.read()

    def _find_gpus(self) -> None:
        current = self._cuda.current_device()
        # Device 0 is also current in a script that names its device in `.to()`, so it proves nothing.
        chosen = current != 0 and not self._sole_rank
        for index in [current] if chosen else range(self._cuda.device_count()):
            if index not in self._gpus and self._has_allocated_on(index):
                self._gpus[index] = Gpu(self._cuda, index, self._monotonic)
                self._on_new_gpu(self._gpus[index])
        for gpu in self._gpus.values():
            gpu.note_memory_fraction()

    def _has_allocated_on(self, index: int) -> bool:
        stats = self._cuda.memory_stats_as_nested_dict(index)
        return bool(stats["reserved_bytes"]["all"]["peak"] or stats["num_ooms"])
