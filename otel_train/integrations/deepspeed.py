"""Takes the loss, the gradient norm and the step from DeepSpeed's engine, which hides them from the hooks in torch."""

from __future__ import annotations

import math
import weakref
from types import FrameType
from typing import Any, NamedTuple

from otel_train import catalog
from otel_train.integrations.ambient import ambient
from otel_train.integrations.loss_parts import LossParts
from otel_train.integrations.pytorch import hooks
from otel_train.integrations.pytorch.trials import loss_name
from otel_train.integrations.pytorch.updates import training_rate
from otel_train.recording.process import exits, registry
from otel_train.recording.process.wrapping import FAILED, Arguments, Keywords, argument, find, wrap
from otel_train.recording.run import Run, session_of
from otel_train.recording.tensors.scalars import NotANumberError, read_scalar
from otel_train.recording.tensors.transfers import Computed, Transfer


class _Figures:
    """What an engine has told since the last step."""

    def __init__(self) -> None:
        self.losses = LossParts()
        self.norm: float | Transfer | None = None

    def take(self, loss_factor: float = 1.0) -> dict[str, Any]:
        figures, self.norm = {"loss": self.losses.take(loss_factor), "grad_norm": self.norm}, None
        return {name: figure for name, figure in figures.items() if figure is not None}


class _Engine:
    """What we know of one engine."""

    def __init__(self, steps: int) -> None:
        self.figures = _Figures()
        self.steps_seen = steps  # the process's, when the engine was made or last updated
        self.has_updated = False
        self.value_name = ""


class _Update(NamedTuple):
    engine: Any
    run: Run
    from_hooks: dict[str, Any] | None  # None if a framework's callback records the steps
    learning_rate: Any
    loss_scale: Any
    skipped_before: int


class _Listener:
    def __init__(self) -> None:
        self.for_callback = _Figures()
        self._engines: weakref.WeakKeyDictionary[Any, _Engine] = weakref.WeakKeyDictionary()
        self._leader: _Engine | None = None  # whose updates are the steps
        self._steps = self._followers = 0

    def before_init(self, arguments: Arguments, keywords: Keywords) -> tuple[Any, Run | None]:
        """Keep the hooks from counting the update with which DeepSpeed may set up its optimizer's state."""
        seen = hooks.observer()
        earlier, seen.driven = seen.driven, seen.driven or ambient.start()
        return arguments[0], earlier

    def after_init(self, call: tuple[Any, Run | None], result: Any) -> None:
        engine, hooks.observer().driven = call
        if result is not FAILED:
            self._known(engine)

    def before_backward(self, arguments: Arguments, keywords: Keywords) -> None:
        # Older versions have other parameters before this one, so it is known only by its name.
        is_share = not keywords.get("scale_wrt_gas", True)
        figures = self.for_callback if hooks.observer().driven else self._known(arguments[0]).figures
        figures.losses.add(argument(arguments, keywords, 1, "loss"), is_share=is_share)

    def before_update(self, arguments: Arguments, keywords: Keywords) -> _Update | None:
        engine, seen = arguments[0], hooks.observer()
        # By the update's end, the scheduler and the scaler have set the next one's.
        before = training_rate(engine.optimizer), _loss_scale(engine.optimizer), engine.skipped_steps
        if seen.driven:
            return _Update(engine, seen.driven, None, *before)
        known = self._known(engine)
        if not (run := ambient.of_this_thread() or ambient.start()):
            known.figures.take()
            return None
        from_hooks = seen.take()
        # An engine leads unless another has updated meanwhile, as an actor's does between a critic's updates.
        if known.steps_seen == self._steps and known is not self._leader:
            self._leader = known
            run = run if known.has_updated else seen.run_for(engine.module.parameters()) or run
        # ZeRO calls the optimizer once for each group, and not at all after an overflow. The hooks must not count.
        seen.driven = run
        return _Update(engine, run, from_hooks, *before)

    def after_update(self, update: _Update, result: Any) -> None:
        engine, session = update.engine, session_of(update.run)
        if update.from_hooks is not None:
            hooks.observer().driven = None
        if result is FAILED or not session.is_open:
            return
        known, was_skipped = self._known(engine), engine.skipped_steps != update.skipped_before
        figures = self.for_callback if update.from_hooks is None else known.figures
        figures.norm = _gradient_norm(engine, update.loss_scale, was_skipped=was_skipped)
        if was_skipped and (update.from_hooks is None or known is self._leader):
            session.note_skipped_update(1.0, update.loss_scale)
        if update.from_hooks is not None:
            self._record(update, known, {**update.from_hooks, **figures.take()})

    def before_end(self, _: FrameType | None) -> None:
        """Count a NaN that ends the script before its update."""
        if run := hooks.observer().driven or ambient.of_this_thread():
            for figures in (self.for_callback, *(known.figures for known in self._engines.values())):
                if figures.losses.count:
                    session_of(run).record_unfinished_step(figures.losses.take(), is_new=True)

    def _record(self, update: _Update, known: _Engine, figures: dict[str, Any]) -> None:
        self._steps += known is self._leader
        known.steps_seen, known.has_updated = self._steps, True
        if known is self._leader:
            figures.update(step=update.engine.global_steps, lr=update.learning_rate, phase=catalog.TRAIN)
            update.run.step(**figures)
        elif (loss := figures.get("loss")) is not None:
            if not known.value_name:
                self._followers += 1
                known.value_name = loss_name(self._followers)
            update.run.log({known.value_name: loss}, phase=catalog.TRAIN)
            session_of(update.run).record_unfinished_step(loss, is_new=True)

    def _known(self, engine: Any) -> _Engine:
        if engine not in self._engines:
            self._engines[engine] = _Engine(self._steps)
        return self._engines[engine]


_listener = _Listener()


def switch_on(module: Any) -> None:
    listeners = {
        "__init__": (_listener.before_init, _listener.after_init),
        "backward": (_listener.before_backward, None),
        "scale": (_listener.before_backward, None),  # as in engine.scale(loss).backward()
        "_take_model_step": (_listener.before_update, _listener.after_update),
    }
    for method, (before, after) in listeners.items():
        wrap(registry.DEEPSPEED, module, f"DeepSpeedEngine.{method}", before, after)
    hooks.hook_saving(module, "DeepSpeedEngine.save_checkpoint")
    hooks.hook_saving(module, "DeepSpeedEngine.save_16bit_model")
    exits.before_end(_listener.before_end)


def take_figures(loss_factor: float = 1.0) -> dict[str, Any]:
    """Return the loss and the gradient norm for a callback's step, as far as an engine has told them.

    `loss_factor` is what the framework has divided each loss by.
    """
    return _listener.for_callback.take(loss_factor)


def count_unfinished_step() -> None:
    """Count the NaN loss of a step that an exception has cut short."""
    _listener.before_end(None)


def _loss_scale(optimizer: Any) -> Any:
    return find(optimizer, "loss_scale_config.cur_scale") or getattr(optimizer, "cur_scale", None)


def _gradient_norm(engine: Any, loss_scale: Any, *, was_skipped: bool) -> float | Transfer | None:
    norm = engine.get_global_grad_norm()
    if was_skipped:
        return math.inf  # Some versions keep the norm of the step before.
    # An optimizer that computes no norm leaves it at a plain 0.
    if norm is None or (type(norm) is float and not norm):
        return None
    # Whether this optimizer's norm includes the loss scale depends on the version.
    if type(engine.optimizer).__name__ == "FP16_UnfusedOptimizer" and loss_scale != 1:
        return None
    try:
        number = read_scalar(norm)
    except NotANumberError:
        return None
    return Computed(_as_norm, number) if isinstance(number, Transfer) else _as_norm(number)


def _as_norm(number: float) -> float:
    return math.inf if number < 0 else number  # DeepSpeed has -1 for a norm that is not finite.
