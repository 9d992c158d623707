"""A callback for MindSpore's `Model.train`, `Model.fit` and `Model.eval`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import ExitStack
from types import TracebackType
from typing import Any

from mindspore.train import Callback

from otel_train import catalog
from otel_train.integrations.adapter import Adapter
from otel_train.recording.run import Run

__all__ = ["RunCallback"]


class RunCallback(Adapter, Callback):  # type: ignore[misc]
    """Records each step's loss and time, and each evaluation's metrics.

    Args:
        run: Where to record; the caller ends it. By default the callback makes its own, which fails with an
            exception in training and otherwise ends with the process, since a script may train many times.
        options: `Run`'s arguments. `print_every=N` prints the average loss and step time of every N steps, and
            `on_nonfinite="raise"` stops training at a NaN or infinite loss.
    """

    def __init__(self, run: Run | None = None, **options: Any) -> None:
        Adapter.__init__(self, run, options)
        Callback.__init__(self)
        self._evaluation = ExitStack()
        self._last_epoch: int | None = None

    def __enter__(self) -> RunCallback:
        self._begin()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        # Only this hook sees an exception. Without one it is not the end: `fit` also calls it after each evaluation.
        if error is not None:
            self._end(error)
        self._evaluation.__exit__(kind, error, trace)

    def on_train_begin(self, run_context: Any) -> None:
        self._last_epoch = None

    def on_train_step_end(self, run_context: Any) -> None:
        loss = epoch = step = total = learning_rate = None
        # Apart, so that nothing else can cost the loss.
        with self._harmless():
            loss = _loss(run_context.original_args()["net_outputs"])
        with self._harmless():
            state = run_context.original_args()
            epoch, epoch_length = state["cur_epoch_num"], state["batch_num"]
            # After a resume with `initial_epoch`, `cur_step_num` and `epoch_num` leave out the epochs before.
            step = (epoch - 1) * epoch_length + (state["cur_step_num"] - 1) % epoch_length + 1
            self._last_epoch = self._last_epoch or epoch - 1 + state["epoch_num"]
            total = self._last_epoch * epoch_length
            learning_rate = _fixed_learning_rate(state.get("optimizer"))
        self.run.step(loss, step=step, epoch=epoch, lr=learning_rate, phase=catalog.TRAIN)
        if step is not None:
            self.run.progress(step, total)

    def on_eval_begin(self, run_context: Any) -> None:
        self._evaluation.enter_context(self.run.stage(catalog.EVALUATING))

    def on_eval_step_end(self, run_context: Any) -> None:
        with self._harmless():
            state = run_context.original_args()
            self.run.progress(state["cur_step_num"], state["batch_num"])

    def on_eval_end(self, run_context: Any) -> None:
        with self._harmless():
            state = run_context.original_args()
            metrics = dict(state["metrics"])
            # `fit` adds an `eval_loss`, but that is the last batch's alone.
            loss = metrics.pop("loss", state.get("eval_results", {}).get("eval_loss"))
            self.run.step(loss, values=metrics, phase=catalog.EVAL)
        self._evaluation.close()


def _loss(outputs: Any) -> Any:
    """As in LossMonitor: the first of several outputs, and the mean of a loss that is not reduced."""
    if isinstance(outputs, (tuple, list)):
        outputs = outputs[0]
    elif isinstance(outputs, Mapping):
        outputs = outputs["loss"]
    return outputs.mean() if math.prod(getattr(outputs, "shape", ())) > 1 else outputs


def _fixed_learning_rate(optimizer: Any) -> Any:
    # A schedule would have to run on the device, and a list of rates has no entry after the last step.
    if getattr(optimizer, "dynamic_lr", True) or getattr(optimizer, "is_group_lr", True):
        return None
    return optimizer.learning_rate
