"""Gathers what the hooks see into steps."""

from __future__ import annotations

import os
import threading
import time
from contextlib import AbstractContextManager
from typing import Any

from otel_train import catalog
from otel_train.integrations.ambient import ambient
from otel_train.integrations.pytorch.batches import count_batch
from otel_train.integrations.pytorch.evaluation import Evaluation
from otel_train.integrations.pytorch.losses import Losses, caller_of_backward
from otel_train.recording.patches import FAILED, argument, is_in_backward
from otel_train.recording.run import Run

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


class Observer:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self.losses = Losses(torch)
        # A framework's callback knows the steps and stages better. It sets its run here, and takes the figures.
        self.driven: Run | None = None
        self._evaluation = Evaluation()
        self._samples: Any = 0  # None once a batch's count is unknown
        self._tokens: Any = 0
        self._has_optimizer = self._has_seen_backward = self._has_stepped = False
        self._first_optimizer = 0
        self._in_step = self._stepped_in_backward = self._loading = self._saving = False
        self._backwards_in_step = 0
        self._thread = threading.main_thread().ident

    def take(self) -> dict[str, Any]:
        """The figures since the last step, as `Run.step` takes them."""
        loss, norm = self.losses.take()
        samples, tokens, self._samples, self._tokens = self._samples, self._tokens, 0, 0
        return {"loss": loss, "grad_norm": norm, "samples": samples or None, "tokens": _unless_zero(tokens)}

    def before_process_group(self, *_: Any) -> bool:
        # Early where the launcher has said which rank this is, so that a hang at the rendezvous shows.
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            ambient.start()
        return True

    def after_process_group(self, _: Any, result: Any) -> None:
        if result is not FAILED:
            ambient.start()

    def note_optimizer(self, *_: Any) -> None:
        self._has_optimizer = True

    def before_backward(self, arguments: Arguments, keywords: Keywords) -> Run | None:
        # Reentrant checkpointing calls backward within backward.
        run = self.driven or ambient.start()
        if not run or is_in_backward():
            return None
        self._has_seen_backward, self._thread = True, threading.get_ident()
        self._evaluation.note_backward()
        self._backwards_in_step += self._in_step
        # L-BFGS and SAM evaluate the same loss again within one step.
        if self._backwards_in_step <= 1:
            roots, gradients = (
                argument(arguments, keywords, 0, "tensors"),
                argument(arguments, keywords, 1, "grad_tensors"),
            )
            self.losses.add_backward(roots, gradients, caller_of_backward())
        return run

    def after_backward(self, run: Run, result: Any) -> None:
        # With no optimizer, or one for each parameter that steps as its gradient comes, the pass is the update.
        if result is not FAILED and not self.driven and (self._stepped_in_backward or not self._has_optimizer):
            self._stepped_in_backward = False
            run.step(**self.take())

    def before_step(self, *_: Any) -> None:
        self._in_step, self._backwards_in_step = True, 0

    def after_step(self, optimizer: Any, *_: Any) -> None:
        # A subclass's hooks fire once more for its base class, and several optimizers may share one backward pass.
        is_innermost, self._in_step, self._backwards_in_step = self._in_step, False, 0
        run = None if self.driven else ambient.start()
        if not run:
            return
        if is_in_backward():
            self._stepped_in_backward = True
            return
        self._first_optimizer = self._first_optimizer or id(optimizer)
        sets_own_gradients = not self._has_seen_backward and is_innermost and id(optimizer) == self._first_optimizer
        self._evaluation.note_optimizer(optimizer)
        if self.losses.backwards or sets_own_gradients:
            if sets_own_gradients:
                self._evaluation.note_backward()
            step, self._has_stepped = None if self._has_stepped else _resumed_step(optimizer), True
            run.step(step=step, lr=optimizer.param_groups[0].get("lr"), **self.take())

    def after_scaler_step(self, arguments: Arguments, result: Any) -> None:
        """After an overflow the optimizer is not called at all."""
        if result is not FAILED and self.losses.backwards and len(arguments) > 1:
            self.after_step(arguments[1])

    def before_batch(self, arguments: Arguments, keywords: Keywords) -> tuple[Run, Any, float] | None:
        # Until there is an optimizer, this may be a process that only prepares data.
        run = self.driven or (ambient.start() if self._has_optimizer else ambient.run)
        if not run or self._loading or threading.get_ident() != self._thread or not run._rank.is_open:
            return None
        iterator = arguments[0]
        if not self.driven and self._evaluation.note_request(run, iterator._dataset, self._torch.is_grad_enabled()):
            self._samples = self._tokens = 0
        self._loading = True
        if not run._rank.timeline.has_trained and (self._has_optimizer or self.driven):
            run._safely(run._rank.timeline.note_data_request)
        return run, iterator, time.monotonic()

    def after_batch(self, request: tuple[Run, Any, float], batch: Any) -> None:
        run, iterator, asked = request
        self._loading = False
        if batch is FAILED:
            return
        rank, seconds = run._rank, time.monotonic() - asked
        samples, tokens = count_batch(self._torch, iterator, batch)
        if rank.timeline.current.name == catalog.EVALUATING:
            run.step(samples=samples, tokens=tokens)
        elif self._has_optimizer or self.driven:
            with rank.lock:
                rank.record_data_wait(seconds)
            self._samples = None if samples is None or self._samples is None else self._samples + samples
            self._tokens = None if tokens is None or self._tokens is None else self._tokens + tokens
        else:
            run._safely(rank.timeline.note_progress)

    def after_eval_call(self, arguments: Arguments, result: Any) -> None:
        between_steps = not self.losses.backwards and threading.get_ident() == self._thread
        if ambient.run and not self.driven and between_steps:
            self._evaluation.note_eval_call(ambient.run, arguments[0])

    def before_save(self, arguments: Arguments, keywords: Keywords) -> AbstractContextManager[None] | None:
        """Pickling a tensor calls torch.save too, but into memory."""
        run = self.driven or ambient.run
        state = arguments[0] if arguments else next(iter(keywords.values()), None)
        to_memory = len(arguments) > 1 and hasattr(arguments[1], "getvalue")
        is_state = isinstance(state, (dict, self._torch.nn.Module))
        if not run or self._saving or to_memory or not is_state or threading.get_ident() != self._thread:
            return None
        self._saving = True
        return run.stage(catalog.CHECKPOINTING)

    def after_save(self, stage: AbstractContextManager[None], result: Any) -> None:
        self._saving = False
        error = OSError() if result is FAILED else None
        stage.__exit__(OSError if error else None, error, None)


def _resumed_step(optimizer: Any) -> Any:
    """Adam and its kin count their updates, and are resumed with that count."""
    state = next(iter(optimizer.state.values()), None)
    return state.get("step") if isinstance(state, dict) else None


def _unless_zero(count: Any) -> Any:
    return None if type(count) is int and not count else count
