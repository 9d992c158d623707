"""Ways to break one rank of the demo. Each acts where the real fault would, and tells otel_train nothing."""

from __future__ import annotations

import math
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from torch import Tensor

from otel_train import catalog
from otel_train.probes.host_memory import HostMemory

Batch = TypeVar("Batch")

_LEAK_SECONDS = 1.0
# A straggler waits for its data this many times as long as a step took before.
_SLOWDOWN = 3
_SLOWEST_STEP = 0.5


class Fault:
    def __init__(self, kind: str | None, step: int, on_strike: Callable[[], None]) -> None:
        self._kind = kind
        self._step = step
        self._on_strike = on_strike

    def in_data(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        step_times: deque[float] = deque([_SLOWEST_STEP], maxlen=20)
        for step, batch in enumerate(batches, 1):
            if self._kind and step == self._step:
                self._on_strike()
                if self._kind == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                elif self._kind == "hang":
                    threading.Event().wait()
                elif self._kind == "leak":
                    threading.Thread(target=_leak, daemon=True).start()
            if self._kind == "straggler" and step >= self._step:
                time.sleep(_SLOWDOWN * min(step_times))
            began = time.monotonic()
            yield batch
            if step < self._step:
                step_times.append(time.monotonic() - began)

    def in_loss(self, loss: Tensor, step: int) -> Tensor:
        """Make the loss NaN once, if that is the fault. The gradients carry it to the other rank."""
        return loss * math.nan if self._kind == "nan" and step == self._step else loss


def _leak() -> None:
    """Fills the cgroup in half a minute, then creeps on until the kernel steps in some minutes later."""
    kept, leaked = [], 0
    while True:
        memory = {reading.metric: reading.value for reading in HostMemory().read()}
        limit = memory[catalog.HOST_MEMORY_LIMIT]
        used = memory[catalog.HOST_MEMORY_USAGE] - memory.get(catalog.HOST_MEMORY_CACHE, 0)
        kept.append(b"x" * int(max((0.97 * limit - used) / 8, limit / 6000)))
        leaked += len(kept[-1])
        if leaked > limit:
            return  # there is swap, which we will not fill
        time.sleep(_LEAK_SECONDS)
