"""Signs that a silent rank is busy and not stuck. They are looked for only during a silence, so steps pay nothing."""

from __future__ import annotations

import re
import sys
import threading
import time
from collections.abc import Sequence

from otel_train.model.places import Frame, own_frames
from otel_train.probes.allocators.loaded import loaded
from otel_train.recording.process import registry, threads
from otel_train.recording.process.wrapping import wrap
from otel_train.recording.silence import helpers
from otel_train.store.evidence import Stack

# A thread that uses this share of a core computes. One that polls uses far less.
_COMPUTING_SHARE = 0.1
# A polling loop is back at its sleep after this long.
_SECOND_LOOK_SECONDS = 0.02
# A wait for a GPU also uses a whole core on one line, but never inside these libraries.
_CPU_LIBRARIES = r"-packages/(numpy|scipy|sklearn|pandas|faiss|pycocotools)/"

# The threads that have loaded a batch or left a `no_grad` block since their last sample.
_working: set[int] = set()


class Activity:
    """The signs of work in one silence."""

    def __init__(self, batches: int) -> None:
        self._batches = batches
        self._threads: dict[int, tuple[tuple[Frame, ...], float, float]] = {}  # the stack, its CPU time and when
        self._workers: dict[str, Sequence[Frame]] = {}
        self._helpers: tuple[float, float] | None = None  # their CPU time, and when

    def is_shown(self, stacks: dict[int, tuple[Frame, ...]], workers: Sequence[Stack], batches: int) -> bool:
        """Whether there was work since the last call. `stacks` are of the threads that the rank depends on."""
        _listen_to_torch()
        signs = [self._has_worked(thread, stack) for thread, stack in stacks.items()]
        earlier, self._workers = self._workers, {one.name: own_frames(one.frames) for one in workers}
        signs += [earlier.get(name, frames) != frames for name, frames in self._workers.items()]
        signs.append(batches != self._batches)
        signs.append(self._have_helpers_worked(stacks))
        self._batches = batches
        return any(signs)

    def _have_helpers_worked(self, stacks: dict[int, tuple[Frame, ...]]) -> bool:
        if not any(helpers.are_waited_for(thread, stack) for thread, stack in stacks.items()):
            self._helpers = None
            return False
        earlier, (cpu, now) = self._helpers, (helpers.cpu_seconds(), time.monotonic())
        self._helpers = cpu, now
        return earlier is not None and cpu - earlier[0] > max(_COMPUTING_SHARE * (now - earlier[1]), helpers.NOISE)

    def _has_worked(self, thread: int, stack: tuple[Frame, ...]) -> bool:
        has_used_torch = thread in _working
        _working.discard(thread)
        earlier, cpu, now = self._threads.get(thread), threads.cpu_seconds(thread), time.monotonic()
        self._threads[thread] = stack, cpu, now
        if earlier is None:
            return False
        earlier_stack, earlier_cpu, then = earlier
        # A library's lines also change while it polls, so they count only if the thread computes.
        may_work = stack != earlier_stack or (stack and re.search(_CPU_LIBRARIES, stack[0].file))
        if has_used_torch or (may_work and cpu - earlier_cpu > _COMPUTING_SHARE * (now - then)):
            return True
        if own_frames(stack) == own_frames(earlier_stack):
            return False
        time.sleep(_SECOND_LOOK_SECONDS)
        stack = threads.stack_of(thread)
        self._threads[thread] = stack, cpu, now
        return own_frames(stack) != own_frames(earlier_stack)


def stop_listening() -> None:
    registry.undo(registry.ACTIVITY)


def _listen_to_torch() -> None:
    is_imported = loaded(sys.modules.get("torch"), "torch")
    if not is_imported or registry.is_applied(registry.ACTIVITY) or not registry.is_enabled(registry.ACTIVITY):
        return
    loaders = sys.modules.get("torch.utils.data.dataloader")
    wrap(registry.ACTIVITY, loaders, "_BaseDataLoaderIter.__next__", lambda *_: _working.add(threading.get_ident()))
    # This is the base of no_grad and inference_mode. TorchScript compiles their methods and torch.compile traces them,
    # but neither sees a finalizer that is made of C functions. Each call of it adds the calling thread to the set.
    base = getattr(sys.modules.get("torch.utils._contextlib"), "_DecoratorContextManager", None)
    if base and not hasattr(base, "__del__"):
        registry.replace(registry.ACTIVITY, base, "__del__", map(_working.add, iter(threading.get_ident, 0)).__next__)
