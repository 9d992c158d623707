"""A callback for Lightning: `Trainer(callbacks=[RunCallback()])`. It works with either of the two packages."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import weakref
from contextlib import AbstractContextManager
from typing import Any

from otel_train import catalog
from otel_train.integrations import deepspeed
from otel_train.integrations.ambient import ambient, new_run
from otel_train.integrations.loop_adapter import FINISHING, LoopAdapter, is_number, listen_to_saves
from otel_train.integrations.pytorch import hooks
from otel_train.integrations.pytorch.updates import training_rate
from otel_train.recording import continuation
from otel_train.recording.process import exits, registry
from otel_train.recording.process.wrapping import FAILED, Arguments, Keywords, wrap
from otel_train.recording.run import session_of

__all__ = ["RunCallback"]

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_PACKAGE = next((name for name in _PACKAGES if name in sys.modules), None)
_PACKAGE = _PACKAGE or _PACKAGES[importlib.util.find_spec("lightning") is None]
_Callback: Any = importlib.import_module(_PACKAGE).Callback

_OF_VALIDATION = ("val_", "val/", "valid_", "valid/", "validation_", "validation/", "eval_", "eval/")
_TEST = "test"  # Lightning's stage, and our phase
_OF_TEST = ("test_", "test/", *_OF_VALIDATION)
_LOG_EVERY = 50

# The callbacks of `otel-train run`, by trainer. They stay out of `trainer.callbacks`, which the script may pickle.
_automatic: weakref.WeakKeyDictionary[Any, RunCallback] = weakref.WeakKeyDictionary()


class RunCallback(LoopAdapter, _Callback):  # type: ignore[misc]
    """Records each optimizer step, and what the module logs.

    It takes a `Run` that the caller ends, or `Run`'s arguments by keyword.
    """

    _step = 0
    _is_fitting = _only_tests = False
    _learning_rate: Any = None

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage == "fit":
            return
        with self._harmless():
            if self.run is None and self._options == {}:
                self._join_launchers_run(may_start=stage == _TEST)
        if run := self._open_run:
            self._take_over_hooks(run)
            self._enter(catalog.EVALUATING)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self._leave()
        with self._harmless():
            hooks.observer().release()
            # A process that has gone on with a trained rank must not leave it in its own start-up.
            session = session_of(self.run) if self.run else None
            if session and session.stage == catalog.STARTING and session.series.steps.step:
                session.enter_stage(FINISHING)
        self._end_test_run(None)

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        self._is_fitting = True
        self._begin(None, module, with_hooks=True)
        with self._harmless():
            if self._open_run:
                listen_to_saves(registry.LIGHTNING, trainer, "save_checkpoint")

    def on_train_start(self, trainer: Any, module: Any) -> None:
        with self._harmless():
            self._step = trainer.global_step
            # Its own estimate would start the data loader, and global_step counts each optimizer's steps.
            batches, epochs = trainer.num_training_batches, trainer.max_epochs
            by_epochs = -(-batches // trainer.accumulate_grad_batches) * epochs if epochs and epochs > 0 else None
            totals = [total for total in (by_epochs, trainer.max_steps) if total and 0 < total < float("inf")]
            if self.run and totals and len(trainer.optimizers) == 1:
                session_of(self.run).learn(total_steps=min(totals))

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._leave()

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        self._leave()
        with self._harmless():
            self._learning_rate = training_rate(trainer.optimizers[0]) if trainer.optimizers else None
            self._examine_rates(trainer.optimizers)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        with self._harmless():
            run = self._open_run
            # The Tuner trains without a start of `fit`. The hooks count those steps.
            if not run or not self._is_fitting:
                return
            if not registry.is_applied(registry.TORCH):
                _add_loss(module, outputs)
            if trainer.global_step != self._step:
                self._step = trainer.global_step
                # Lightning divides each loss before DeepSpeed gets it, although the engine does so too.
                divisor = trainer.accumulate_grad_batches if module.automatic_optimization else 1
                figures = {**hooks.observer().take(), **deepspeed.take_figures(divisor), "lr": self._learning_rate}
                run.step(step=self._step, epoch=trainer.current_epoch, phase=catalog.TRAIN, **figures)
                if self._step % (trainer.log_every_n_steps or _LOG_EVERY) == 0:
                    logged = _logged(trainer).items()
                    run.log({name: value for name, value in logged if not name.startswith(_OF_VALIDATION)})

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._enter(catalog.EVALUATING)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        with self._harmless():
            if not trainer.sanity_checking:
                # Outside `fit`, Lightning has forgotten what training logged.
                prefixes = _OF_VALIDATION if self._is_fitting else ""
                logged = {name: value for name, value in _logged(trainer).items() if name.startswith(prefixes)}
                self._record_evaluation(logged, _OF_VALIDATION)
        self._leave()

    def on_test_end(self, trainer: Any, module: Any) -> None:
        with self._harmless():
            self._record_evaluation(_logged(trainer), _OF_TEST, _TEST)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: Any) -> None:
        # Outside `fit`, no call would end the stage.
        if hooks.observer().driven:
            self._enter(catalog.CHECKPOINTING)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._is_fitting = False
        self._end(exception, with_hooks=True)
        self._end_test_run(exception)

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        self._is_fitting = False
        self._end(None, with_hooks=True)

    def _join_launchers_run(self, *, may_start: bool) -> None:
        """Evaluate in the run that has trained, which under a spawning strategy may have been another process's."""
        self.run = ambient.of_this_thread()
        if not self.run and may_start and ambient.may_start():
            self.run = new_run()
            self._only_tests = True

    def _end_test_run(self, error: BaseException | None) -> None:
        """Give the rank up at once, since this process may go on to spawn the next training's ranks."""
        if self._only_tests and self.run:
            run, self.run, self._only_tests = self.run, None, False
            session_of(run).close(error)
            exits.forget_ended_runs()


def switch_on(module: Any) -> None:
    """Give each trainer a callback, and call it whenever Lightning calls those in the trainer's list."""
    # Before Lightning 2, these functions were the trainer's methods.
    for owner in ("trainer.call", "Trainer"):
        wrap(registry.LIGHTNING, module, f"{owner}._call_callback_hooks", _before_callbacks, _after_callbacks)
        wrap(registry.LIGHTNING, module, f"{owner}._call_callbacks_on_save_checkpoint", _before_saving)
    wrap(registry.LIGHTNING, module, "Trainer._run", _before_running, _after_running)


def _before_running(arguments: Arguments, keywords: Keywords) -> AbstractContextManager[None]:
    """A spawning strategy has new processes for each of `fit` and `test`, and those are no restart."""
    block = continuation.expected(trains=arguments[0].state.fn == "fit")
    block.__enter__()
    return block


def _after_running(block: AbstractContextManager[None], result: Any) -> None:
    block.__exit__(None, None, None)


def _before_callbacks(arguments: Arguments, keywords: Keywords) -> tuple[Arguments, Keywords] | None:
    trainer, event = arguments[:2]
    if event == "setup":
        _choose_callback(trainer)
    # Lightning announces some events twice, the second time for checkpoints and early stopping alone.
    if trainer not in _automatic or keywords.get("monitoring_callbacks") or event not in vars(RunCallback):
        return None
    # Ours is the last to hear of a start, as others may set the learning rate there. It is the first to hear of an
    # end, so that a step is recorded before its checkpoint.
    if event.endswith("_start"):
        return arguments, keywords
    _call_automatic(arguments, keywords)
    return None


def _after_callbacks(call: tuple[Arguments, Keywords], result: Any) -> None:
    if result is not FAILED:
        _call_automatic(*call)


def _before_saving(arguments: Arguments, keywords: Keywords) -> None:
    if callback := _automatic.get(arguments[0]):
        callback.on_save_checkpoint(arguments[0], None, None)


def _choose_callback(trainer: Any) -> None:
    if callback := RunCallback.unless_among(trainer.callbacks):
        _automatic.setdefault(trainer, callback)
    else:
        _automatic.pop(trainer, None)


def _call_automatic(arguments: Arguments, keywords: Keywords) -> None:
    trainer, event, *others = arguments
    named = {name: value for name, value in keywords.items() if name != "monitoring_callbacks"}
    getattr(_automatic[trainer], event)(trainer, trainer.lightning_module, *others, **named)


def _add_loss(module: Any, outputs: Any) -> None:
    """Stand in for the hook in `backward`. With manual optimization, the output need not be what was trained on."""
    if module.automatic_optimization and isinstance(outputs, dict) and "loss" in outputs:
        hooks.observer().losses.add_backward(outputs["loss"], is_weighted=False)


def _logged(trainer: Any) -> dict[str, Any]:
    """Return the metrics that Lightning has computed. `callback_metrics` would compute more, with collectives."""
    known = trainer._logger_connector._callback_metrics
    return {name: value for name, value in known.items() if is_number(value)}
