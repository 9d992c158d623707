"""A callback for Hugging Face's Trainer: `Trainer(..., callbacks=[RunCallback()])`."""

from __future__ import annotations

import sys
import weakref
from typing import Any, NamedTuple

from transformers.trainer_callback import TrainerCallback

from otel_train import catalog
from otel_train.integrations import deepspeed
from otel_train.integrations.loop_adapter import LoopAdapter, is_number, listen_to_saves
from otel_train.integrations.loss_parts import LossParts
from otel_train.integrations.pytorch import hooks
from otel_train.integrations.pytorch.updates import training_rate
from otel_train.recording.process import registry
from otel_train.recording.process.wrapping import FAILED, Arguments, Keywords, wrap
from otel_train.recording.run import session_of

__all__ = ["RunCallback"]

_RECORDED_EACH_STEP = ("loss", "grad_norm", "learning_rate", "epoch")


class _Training(NamedTuple):
    trainer: weakref.ref[Any]
    losses: LossParts  # what its training_step has returned since the last step


# These two are kept here, because the script may pickle its trainer and its callbacks. Both are weak, or `del trainer`
# would leave its model on the GPU.
_trainings: weakref.WeakKeyDictionary[RunCallback, _Training] = weakref.WeakKeyDictionary()
_automatic: weakref.WeakKeyDictionary[Any, RunCallback] = weakref.WeakKeyDictionary()  # by CallbackHandler


class RunCallback(LoopAdapter, TrainerCallback):  # type: ignore[misc]
    """Records every step's own loss. Trainer's logs hold means, from which it leaves NaN out.

    It takes a `Run` that the caller ends, or `Run`'s arguments by keyword.
    """

    _learning_rate: Any = None
    _tokens_at_start = _tokens_so_far = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._begin(state.max_steps, given.get("model"), with_hooks=True)
        with self._harmless():
            self._tokens_at_start = self._tokens_so_far = getattr(state, "num_input_tokens_seen", 0)
            _trainings.pop(self, None)
            if self._open_run and (trainer := _calling_trainer()):
                listen_to_saves(registry.TRANSFORMERS, trainer, "_save_checkpoint")
                if _listen_to_training_step(trainer):
                    _trainings[self] = _Training(weakref.ref(trainer), LossParts())
            if self.run:
                session_of(self.run).learn(flops_per_token=_flops_per_token(given["model"]))

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._leave()
        with self._harmless():
            # By the step's end, the scheduler has set the next one's.
            self._learning_rate = training_rate(given["optimizer"])
            self._examine_rates([given["optimizer"]])

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        with self._harmless():
            if run := self._open_run:
                figures = {**hooks.observer().take(), **deepspeed.take_figures()}
                if (tokens := self._generated_tokens(args, state)) is not None:
                    figures["tokens"] = tokens
                if training := _trainings.get(self):
                    figures["loss"] = training.losses.take()
                run.step(
                    step=state.global_step, epoch=state.epoch, lr=self._learning_rate, phase=catalog.TRAIN, **figures
                )
            self._enter_next_stage(control)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._leave()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._enter_next_stage(control)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._enter(catalog.EVALUATING)

    def on_evaluate(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        with self._harmless():
            self._record_evaluation({k: v for k, v in given["metrics"].items() if k != "epoch"}, ("eval_",))
        self._leave()
        self._enter_next_stage(control)

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any = None, **given: Any) -> None:
        self._leave()

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._leave()

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        with self._harmless():
            if "loss" in (logs := given["logs"]) and (run := self._open_run):
                others = {name: value for name, value in logs.items() if name not in _RECORDED_EACH_STEP}
                run.log({name: value for name, value in others.items() if is_number(value)}, phase=catalog.TRAIN)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._end(None, with_hooks=True)
        _trainings.pop(self, None)

    def _generated_tokens(self, args: Any, state: Any) -> float | None:
        """Return this rank's share of the step's prompts and completions, or None unless the trainer generates.

        TRL's trainers that do, such as GRPO's, add those of all ranks to a count that Trainer otherwise leaves alone.
        """
        before, self._tokens_so_far = self._tokens_so_far, getattr(state, "num_input_tokens_seen", 0)
        if self._tokens_so_far == self._tokens_at_start or args.include_num_input_tokens_seen not in (False, "no"):
            return None
        return float((self._tokens_so_far - before) / args.world_size)

    def _enter_next_stage(self, control: Any) -> None:
        """Enter the evaluation or the checkpoint that is due. Trainer has no callback for the start of either."""
        if control.should_evaluate:
            self._enter(catalog.EVALUATING)
        elif control.should_save:
            self._enter(catalog.CHECKPOINTING)


def switch_on(module: Any) -> None:
    """Give each trainer a callback, and call it after those in the trainer's list."""
    wrap(registry.TRANSFORMERS, module, "CallbackHandler.call_event", lambda *call: call, _after_callbacks)


def _after_callbacks(call: tuple[Arguments, Keywords], control: Any) -> None:
    (handler, event, args, state, *_), keywords = call
    if event == "on_train_begin":
        if callback := RunCallback.unless_among(handler.callbacks):
            _automatic.setdefault(handler, callback)
        else:
            _automatic.pop(handler, None)
    if control is not FAILED and event in vars(RunCallback) and (callback := _automatic.get(handler)):
        getattr(callback, event)(args, state, control, model=handler.model, optimizer=handler.optimizer, **keywords)


def _listen_to_training_step(trainer: Any) -> bool:
    """Listen to what `training_step` returns, and tell whether that is possible.

    No callback is told the loss, and under DeepSpeed only this one is free of the loss scale.
    """
    if "training_step" in vars(trainer) or not registry.is_enabled(registry.TRANSFORMERS):
        return False
    owner = _class_with_training_step(trainer)

    def after_training_step(arguments: Arguments, loss: Any) -> None:
        # If a subclass calls this method from its own, only the subclass's result counts.
        if loss is not FAILED and _class_with_training_step(arguments[0]) is owner:
            for training in _trainings.values():
                if training.trainer() is arguments[0]:
                    training.losses.add(loss, is_share=True)

    registry.undo_with_last_run(registry.TRANSFORMERS)
    wrap(registry.TRANSFORMERS, owner, "training_step", after=after_training_step)
    return True


def _class_with_training_step(trainer: Any) -> type:
    return next(kind for kind in type(trainer).__mro__ if "training_step" in vars(kind))


def _calling_trainer() -> Any:
    frame: Any = sys._getframe(1)
    while frame and not hasattr(frame.f_locals.get("self"), "callback_handler"):
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def _flops_per_token(model: Any) -> float | None:
    """Return Trainer's own estimate, which leaves attention out, or None if only some weights train or take part."""
    config = getattr(model, "config", None)
    is_sparse = any("expert" in name and value for name, value in getattr(config, "__dict__", {}).items())
    if (
        is_sparse
        or getattr(config, "is_encoder_decoder", True)
        or not all(one.requires_grad for one in model.parameters())
    ):
        return None
    # Sharded parameters may be counted by their shards.
    if hasattr(model, "unshard") or any(
        hasattr(one, "ds_id") or hasattr(one, "_fsdp_flattened") for one in model.parameters()
    ):
        return None
    return float(6 * model.num_parameters(exclude_embeddings=True))
