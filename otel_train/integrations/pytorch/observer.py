"""Gathers the backward passes and updates that the hooks see into steps."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from otel_train import catalog
from otel_train.integrations.ambient import ambient
from otel_train.integrations.pytorch import resume, trials
from otel_train.integrations.pytorch.evaluation import Evaluation
from otel_train.integrations.pytorch.intake import Intake
from otel_train.integrations.pytorch.language import LanguageModel
from otel_train.integrations.pytorch.losses import Losses, loss_in
from otel_train.integrations.pytorch.passes import Passes
from otel_train.integrations.pytorch.tracing import has_only_placeholders, is_placeholder
from otel_train.integrations.pytorch.trials import Trials
from otel_train.integrations.pytorch.untrained import UntrainedBatches
from otel_train.integrations.pytorch.updates import Updates, has_gradients, training_rate
from otel_train.recording.process.wrapping import FAILED, Arguments, Keywords, argument, is_in_backward
from otel_train.recording.run import Run, session_of
from otel_train.recording.tensors.sums import times


class Observer:
    def __init__(self, torch: Any) -> None:
        self.losses = Losses(torch)
        self.evaluation = Evaluation()
        self.untrained = UntrainedBatches(torch)
        self.updates = Updates(torch)
        self.passes = Passes(torch)
        self.intake = Intake()
        self.trials = Trials(torch)
        self._language = LanguageModel()
        self._scaler: Any = None  # one that is in its step, and has not called the optimizer yet
        # A framework's callback knows the steps and stages better. It sets its run here, and takes the figures.
        self.driven: Run | None = None
        self.thread = threading.main_thread().ident
        self.optimizer: weakref.ref[Any] | None = None  # the last that was made
        self._first_optimizer = self._first_to_clear = self._backwards_in_update = 0
        self._has_seen_backward = self._has_seen_update = False
        self._in_update = self._updated_in_backward = self._while_evaluating = False
        self._thread_in_backward: int | None = None
        self._weights_version: int | None = None
        self._first_pass: dict[str, Any] | None = None  # its figures, in a script that has no optimizer
        # While a CUDA graph is being captured no step is taken, and this is told of each update instead.
        self.on_captured_update: Callable[[Any], None] | None = None

    def take(self) -> dict[str, Any]:
        """Return the figures since the last step, as `Run.step` takes them, and start anew."""
        return dict(zip(("loss", "grad_norm", "samples", "tokens"), self._take(), strict=True))

    def run_for(self, weights: Iterable[Any]) -> Run | None:
        """Return the launcher's run for a training of these weights. Another model gets a run of its own."""
        trial = self.trials.for_weights(weights)
        return trial.run if trial else None

    def drive(self, run: Run) -> None:
        """Leave the steps to a framework's callback, which records into this run."""
        self.driven = run
        self._take()

    def release(self) -> None:
        """Forget the callback's run, and the figures that no step has taken."""
        self.driven = None
        self._take()

    def note_optimizer(self, arguments: Arguments, result: Any) -> None:
        trials.note_new_optimizer(arguments[0])
        # An optimizer for a dry run must not hide the one that trains.
        if not self.optimizer or (result is not FAILED and not has_only_placeholders(arguments[0])):
            self.optimizer, self._first_pass = weakref.ref(arguments[0]), None
            self.untrained.forget()
            self.updates.forget()
            self._language.forget()
            self.passes.forget()

    def before_backward(self, arguments: Arguments, keywords: Keywords) -> bool | None:
        # Reentrant checkpointing calls backward within backward. Under a function mode, backward calls itself.
        thread = threading.get_ident()
        if thread == self._thread_in_backward or is_in_backward():
            return None
        if not (self.driven or ambient.of_this_thread() or ambient.may_start(trains=bool(self.optimizer))):
            return None
        roots, weights = arguments[:2] if len(arguments) > 1 else _by_keyword(arguments, keywords)
        first_root = roots[0] if isinstance(roots, (tuple, list)) and roots else roots
        if is_placeholder(first_root):
            return None
        self._has_seen_backward, self.thread = True, thread
        if not self._has_seen_update and self.optimizer and not self.driven and ambient.start():
            self.end_step_if_updated()
            self._weights_version = _weights_version(self.optimizer())
        was_evaluating, self._while_evaluating = self._while_evaluating, self.evaluation.note_backward()
        if was_evaluating and not self._while_evaluating:
            self.losses.forget_passes()
            self.passes.clear()
        if self._in_update and _is_in_optimizer():
            # L-BFGS and SAM evaluate the same loss again within one step.
            self._backwards_in_update += 1
            if self._backwards_in_update > 1:
                return None
        self.untrained.note_training()
        if not self.on_captured_update:
            if self.losses.backwards or not self.passes.is_plain:
                self.passes.add(first_root, is_scaled=self.losses.has_scaler, is_driven=self.driven is not None)
            if self._language.tries_left and not self.intake.has_tokens:
                self._count_tokens(first_root)
        is_unknown = self.losses.is_scaled_by_caller()
        if weights is None or is_unknown or self.on_captured_update:
            is_finite = self.losses.add_backward(roots, is_unknown or weights is not None)
        else:
            is_finite = self.losses.add_weighted(_only(roots), _only(weights))
        if not is_finite and (run := self.driven or ambient.of_this_thread()) and not self.on_captured_update:
            for root in roots if isinstance(roots, (tuple, list)) else (roots,):
                session_of(run).origins.look_at(root)
        self._thread_in_backward = thread
        return True

    def _count_tokens(self, root: Any) -> None:
        if tokens := self._language.tokens_of(root):
            self.intake.tokens_of_passes = (self.intake.tokens_of_passes or 0) + tokens

    def after_backward(self, result: Any) -> None:
        self._thread_in_backward = None
        if result is not FAILED:
            self.end_pass_if_update()

    def forget_calls(self) -> None:
        self._thread_in_backward = None

    def end_pass_if_update(self) -> None:
        """Count a backward pass as a step if there is no optimizer, or if each parameter's steps during the pass."""
        if (self._updated_in_backward or not self.optimizer) and not self.driven and not self.on_captured_update:
            self._updated_in_backward = False
            if not ambient.of_this_thread() and not self._first_pass:
                self._first_pass = self.take()  # One pass may only try the model out.
            elif run := ambient.start():
                for figures in filter(None, (self._first_pass, self.take())):
                    run.step(**figures)
                self._first_pass = None

    def before_step(self, *_: Any) -> None:
        self._in_update, self._backwards_in_update = True, 0

    def after_traced_step(self) -> None:
        """End an update that is no step, since it was only traced or simulated."""
        self._in_update = False

    def after_step(self, optimizer: Any, *_: Any) -> None:
        if not self.losses.backwards and (has_only_placeholders(optimizer) or self._is_dummy(optimizer)):
            self.after_traced_step()
            return
        # A subclass's hooks fire once more for its base class, and several optimizers may share one backward pass.
        is_innermost, self._in_update, self._has_seen_update = self._in_update, False, True
        run = self.driven or ambient.of_this_thread() or ambient.start()
        if not run:
            return
        if self._scaler is not None or self.updates.steps_to_learn or session_of(run).idle.began:
            self._examine_update(run, optimizer, was_called=is_innermost)
        if not self.losses.backwards and has_gradients(optimizer):
            self.untrained.note_training()
        if self.driven:
            return
        if is_in_backward():
            self._updated_in_backward = True
        elif self.losses.backwards:
            self.passes.note_update()
            self._end_step(optimizer)
        else:
            self.evaluation.note_optimizer(optimizer)
            self._first_optimizer = self._first_optimizer or id(optimizer)
            if not self._has_seen_backward and is_innermost and id(optimizer) == self._first_optimizer:
                self.evaluation.note_backward()  # the script sets the gradients itself
                self._end_step(optimizer)

    def _is_dummy(self, optimizer: Any) -> bool:
        return not self._has_seen_backward and resume.is_dummy_update(optimizer)

    def before_scaler_step(self, arguments: Arguments, keywords: Keywords) -> Any:
        self._scaler = arguments[0]
        return argument(arguments, keywords, 1, "optimizer")

    def after_scaler_step(self, optimizer: Any, result: Any) -> None:
        """Count the step that a scaler skips after an overflow, when the optimizer is not called at all."""
        try:
            if result is not FAILED and self.losses.backwards and self._scaler is not None:
                self.after_step(optimizer)
        finally:
            self._scaler = None

    def before_clearing(self, arguments: Arguments, keywords: Keywords) -> None:
        """Count a skipped step if gradients are cleared unused, unless they were made to evaluate the model."""
        if self.losses.backwards and self._first_to_clear in (0, id(arguments[0])) and not self.driven:
            self.end_step_if_updated()
            if is_in_backward() or (self._in_update and _is_in_optimizer()):
                return
            if self._while_evaluating:
                self._drop_passes()
            elif self.losses.backwards and self.optimizer and (run := ambient.of_this_thread()):
                self._end_unused_passes(run, arguments[0], self.optimizer())
        elif self._first_to_clear in (0, id(arguments[0])) and not self.driven and (run := ambient.of_this_thread()):
            self.untrained.note_clearing(run)
        # With several optimizers, one may clear its own while the step goes on.
        self._first_to_clear = self._first_to_clear or id(arguments[0])

    def _end_unused_passes(self, run: Run, clearer: Any, last_made: Any) -> None:
        session = session_of(run)
        if not self.on_captured_update:
            if self.passes.serve_something_else():
                session.record_unfinished_step(self.losses.take()[0], is_new=True)
                session.note_activity()
                self._drop_passes()
                return
            self.updates.note_cleared_unused(session, clearer, is_from_training=self.passes.are_from_training())
            self.passes.look_again()
        leader = self.trials.current and self.trials.current.leader
        self._end_step(clearer if hasattr(clearer, "param_groups") else (leader and leader()) or last_made)

    def _drop_passes(self) -> None:
        self.losses.clear()
        self.passes.clear()
        self.intake.tokens_of_passes = None

    def end_step_if_updated(self) -> None:
        """End the step if the weights have changed. That is the only sign of a compiled optimizer's update."""
        if self.losses.backwards and not self._has_seen_update and self.optimizer and not self.driven:
            optimizer, run = self.optimizer(), ambient.of_this_thread()
            if run and _weights_version(optimizer) != self._weights_version:
                self._examine_update(run, optimizer)
                self.passes.note_update()
                self._end_step(optimizer)

    def count_undecided_as_evaluation(self, run: Run) -> None:
        counts, self.intake.undecided = self.intake.undecided, None
        if counts and session_of(run).stage == catalog.EVALUATING:
            run.step(samples=counts[0], tokens=counts[1])

    def before_end(self, frame: FrameType | None) -> None:
        """Count a NaN that ends the script before its update, or before its backward pass."""
        self.end_step_if_updated()
        if run := self.driven or ambient.of_this_thread():
            self.count_undecided_as_evaluation(run)
            is_pending = bool(self.losses.backwards)
            loss = self.losses.report_early() if is_pending else loss_in(frame)
            session_of(run).record_unfinished_step(loss, is_new=is_pending)

    def _examine_update(self, run: Run, optimizer: Any, *, was_called: bool = False) -> None:
        scaler, self._scaler = self._scaler, None
        if self.on_captured_update or optimizer is None:
            return
        self.updates.note_update(has_passes=bool(self.losses.backwards))
        # A plain optimizer is called only if nothing has overflowed. A fused one decides on the device.
        if scaler is not None and (not was_called or hasattr(optimizer, "found_inf")):
            self.updates.note_scaler_step(session_of(run), scaler, optimizer)
        self.updates.note_gradients(session_of(run), optimizer, is_innermost=was_called)
        self.updates.end_harmless_streaks(session_of(run), optimizer)

    def _end_step(self, optimizer: Any) -> None:
        if self.on_captured_update:
            self.on_captured_update(optimizer)
            return
        self.evaluation.note_update(optimizer)
        self._while_evaluating = False
        trial, steps = (self.trials.current, 1) if optimizer is None else self.trials.for_update(optimizer)
        if not trial:
            if run := ambient.of_this_thread():
                run.step(**self.take())
            return
        name = trial.names.get(optimizer) if trial.has_partners and optimizer is not None else None
        if self.intake.undecided:
            self.intake.claim_undecided()
        # A GAN's critic may be updated again on the same batch, as for a lazy penalty. That is still one iteration.
        is_repeat = steps == 1 and trial.has_partners and self.intake.is_same_batch()
        if not steps or is_repeat:
            self._record_partner(trial.run, None if is_repeat else name)
            return
        if steps > 1:
            trial.run.step()  # Its first update was taken for a partner's.
        step = None if trial.numbers.is_settled else trial.numbers.next(optimizer)
        loss, norm, samples, tokens = self._take()
        lr = training_rate(optimizer) if optimizer else None
        values = {name: loss} if name and loss is not None else None
        trial.run.step(loss, step=step, lr=lr, grad_norm=norm, samples=samples, tokens=tokens, values=values)

    def _record_partner(self, run: Run, name: str | None) -> None:
        """Record an update that is no step. The batches that it has used count with the next step."""
        loss, _ = self._take_losses()
        self.intake.tokens_of_passes = None
        session_of(run).note_activity()
        session_of(run).record_unfinished_step(loss, is_new=True)
        if name and loss is not None:
            run.log({name: loss})

    def _take(self) -> tuple[Any, Any, Any, Any]:
        backwards = self.losses.backwards
        return *self._take_losses(), *self.intake.take(backwards)

    def _take_losses(self) -> tuple[Any, Any]:
        factor = self.passes.take_factor(self.losses.backwards, self.intake.batches, is_driven=self.driven is not None)
        loss, norm = self.losses.take()
        self._first_to_clear = 0
        return loss if factor == 1.0 else times(loss, factor), norm


def _only(tensors: Any) -> Any:
    return tensors[0] if isinstance(tensors, (tuple, list)) and len(tensors) == 1 else tensors


def _by_keyword(arguments: Arguments, keywords: Keywords) -> tuple[Any, Any]:
    return argument(arguments, keywords, 0, "tensors"), keywords.get("grad_tensors")


def _weights_version(optimizer: Any) -> int | None:
    weights = optimizer.param_groups[-1]["params"] if optimizer else None
    # The last, because an embedding can write to itself in the forward pass.
    return next((one._version for one in reversed(weights or ()) if one.requires_grad), None)


def _is_in_optimizer() -> bool:
    """Whether an optimizer's step is on the stack. No hook tells us when one has raised."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__") != "torch.optim.optimizer":
        frame = frame.f_back
    return frame is not None
