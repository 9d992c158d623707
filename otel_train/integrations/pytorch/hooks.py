"""Where the observer is hooked into torch. A name that this version of torch lacks costs only its own signal."""

from __future__ import annotations

import functools
import operator
import sys
import threading
from collections.abc import Callable
from typing import Any

from otel_train.integrations.pytorch import resume
from otel_train.integrations.pytorch.observer import Observer
from otel_train.integrations.pytorch.tracing import Tracing
from otel_train.integrations.pytorch.watchers import Watcher, Watchers
from otel_train.recording.process import exits, registry
from otel_train.recording.process.wrapping import (
    FAILED,
    After,
    Arguments,
    Before,
    Keywords,
    argument,
    find,
    on_interruption,
    shield,
    wrap,
)
from otel_train.recording.silence import workers
from otel_train.recording.tensors import saved


def observer() -> Observer:
    """Return the calling thread's observer, which sees nothing until `install`. torch must have been imported."""
    return _hooks().watchers.current.observer


def install() -> None:
    """Make the patch `torch`, unless it is disabled or in place."""
    if registry.is_enabled(registry.TORCH) and not registry.is_applied(registry.TORCH):
        _hooks().install()


def hook_saving(module: Any, function: str) -> None:
    """Treat the calls of another library's function as checkpoints."""
    install()
    _hooks().hook_saving(module, function)


def hook_batches(iterator: type) -> None:
    """Treat another library's iterator as a DataLoader's."""
    if registry.is_applied(registry.TORCH):
        _hooks().hook_batches(iterator)


@functools.cache
def _hooks() -> _Hooks:
    return _Hooks(sys.modules["torch"])


class _Hooks:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self.watchers = Watchers(Watcher(torch), torch, [], threading.Lock())
        self._tracing = Tracing(torch)
        on_interruption(self._of_thread("observer.forget_calls"))
        on_interruption(self._of_thread("stages.forget_calls"))
        before_end = self._of_thread("observer.before_end")
        exits.before_end(lambda frame: before_end(frame) if registry.is_applied(registry.TORCH) else None)

    def install(self) -> None:
        torch, own, listen, unless_traced = self._torch, self._of_thread, self._listen, self._tracing.unless_traced
        registry.on_undo(registry.TORCH, self.watchers.first.observer.release)
        joining = own("stages.before_process_group"), own("stages.after_process_group")
        listen(torch, "distributed.init_process_group", *joining)
        workers.prepare(registry.TORCH)
        saved.watch_hooks(torch)
        wrap(registry.TORCH, torch, "autograd.backward", unless_traced(self._before_backward), _after_backward)
        # An optimizer that is made while something traces may train for real later.
        wrap(registry.TORCH, torch, "optim.Optimizer.__init__", after=own("observer.note_optimizer"))
        listen(torch, "optim.Optimizer.load_state_dict", after=resume.note_loaded_state)
        listen(torch, "optim.lr_scheduler.LRScheduler.__init__", after=resume.note_scheduler)
        self.hook_batches(find(torch, "utils.data.dataloader._BaseDataLoaderIter"))
        listen(torch, "nn.Module.eval", after=own("stages.after_eval_call"))
        listen(torch, "optim.Optimizer.zero_grad", own("observer.before_clearing"))
        listen(torch, "nn.Module.zero_grad", own("observer.before_clearing"))
        self.hook_saving(torch, "save")
        self._hook_optimizers("register_optimizer_step_pre_hook", own("observer.before_step"))
        after_step = unless_traced(own("observer.after_step"), otherwise=own("observer.after_traced_step"))
        self._hook_optimizers("register_optimizer_step_post_hook", after_step)
        listen(torch, "nn.utils.clip_grad_norm_", after=self._after_clipping)
        listen(torch, "nn.utils.clip_grad.clip_grad_norm_", after=self._after_clipping)
        listen(torch, "nn.utils.clip_grads_with_norm_", self._before_clipping_to_norm)
        if scaler_class := find(torch, "amp.GradScaler"):
            self._hook_scalers(scaler_class)
            wrap(registry.TORCH, scaler_class, "__init__", after=lambda *_: self._hook_scalers(scaler_class))
        listen(torch, "cuda.CUDAGraph.capture_begin", after=own("graphs.after_capture_begins"))
        listen(torch, "cuda.CUDAGraph.capture_end", after=own("graphs.after_capture_ends"))
        listen(torch, "cuda.CUDAGraph.replay", after=own("graphs.after_replay"))
        listen(torch, "cuda.CUDAGraph.reset", after=own("graphs.after_reset"))

    def hook_saving(self, module: Any, function: str) -> None:
        self._listen(module, function, self._of_thread("stages.before_save"), self._of_thread("stages.after_save"))

    def hook_batches(self, iterator: type) -> None:
        self._listen(
            iterator, "__next__", self._of_thread("stages.before_batch"), self._of_thread("stages.after_batch")
        )

    def _of_thread(self, method: str) -> Callable[..., Any]:
        """Return a function that calls this method of the calling thread's watcher."""
        watchers, find_method = self.watchers, operator.attrgetter(f"current.{method}")
        return lambda *arguments: find_method(watchers)(*arguments)

    def _before_backward(self, arguments: Arguments, keywords: Keywords) -> Observer | None:
        if not self.watchers.has_trained:
            self.watchers.note_backward()
        seen = self.watchers.current.observer
        return seen if seen.before_backward(arguments, keywords) else None

    def _listen(self, owner: Any, path: str, before: Before | None = None, after: After | None = None) -> None:
        """Like `wrap`, except that calls which are only traced go unheard."""
        unless_traced = self._tracing.unless_traced
        wrap(registry.TORCH, owner, path, before and unless_traced(before), after and unless_traced(after))

    def _hook_optimizers(self, registering_function: str, hook: Any) -> None:
        if register := getattr(sys.modules.get("torch.optim.optimizer"), registering_function, None):
            handle = register(shield(hook))
            registry.on_undo(registry.TORCH, lambda: handle.remove())

    def _after_clipping(self, _: Any, norm: Any) -> None:
        if norm is not FAILED:
            observer().losses.add_norm(norm)

    def _before_clipping_to_norm(self, arguments: Arguments, keywords: Keywords) -> None:
        observer().losses.add_norm(argument(arguments, keywords, 2, "total_norm"))

    def _hook_scalers(self, kind: Any) -> None:
        """Hook a class of scaler and its subclasses, since some, such as FSDP's, replace these methods."""
        listeners: dict[str, tuple[Before | None, After]] = {
            "scale": (
                _self_and("outputs"),
                lambda given, scaled: observer().losses.note_scaling(given[0], given[1], scaled),
            ),
            "unscale_": (None, lambda *_: observer().losses.note_unscaling()),
            "step": (self._of_thread("observer.before_scaler_step"), self._of_thread("observer.after_scaler_step")),
        }
        for method in listeners.keys() & vars(kind):
            self._listen(kind, method, *listeners[method])
        for subclass in kind.__subclasses__():
            self._hook_scalers(subclass)


def _after_backward(seen: Observer, result: Any) -> None:
    seen.after_backward(result)


def _self_and(name: str) -> Before:
    """Return a listener that picks a method's object and its first argument, which has this name."""
    return lambda arguments, keywords: (arguments[0], argument(arguments, keywords, 1, name))
