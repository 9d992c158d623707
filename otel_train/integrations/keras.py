"""A callback for Keras 3, on any backend: `model.fit(..., callbacks=[RunCallback()])`."""

from __future__ import annotations

import math
import threading
import time
from typing import Any

import keras

from otel_train import catalog
from otel_train.integrations.loop_adapter import LoopAdapter, is_number
from otel_train.recording.process import registry
from otel_train.recording.process.wrapping import Arguments, Keywords, wrap
from otel_train.recording.run import Run, session_of

__all__ = ["RunCallback"]

_CALLBACKS_ARGUMENT = 6  # of fit, counting self
# Reading it can run a schedule on the device.
_LEARNING_RATE_SECONDS = 1.0


class RunCallback(LoopAdapter, keras.callbacks.Callback):  # type: ignore[misc]
    """Records each batch. The loss and metrics are Keras's own: means over the epoch so far.

    It takes a `Run` that the caller ends, or `Run`'s arguments by keyword.
    """

    def __init__(self, run: Run | None = None, **options: Any) -> None:
        LoopAdapter.__init__(self, run, **options)
        keras.callbacks.Callback.__init__(self)
        # Keras then waits for the device on a thread of its own, and not in the training loop.
        self.async_safe = True
        self._on_torch = keras.backend.backend() == "torch"
        self._epoch = self._steps_before = self._last_batch = 0
        self._next_learning_rate = 0.0
        self._mean_is_spoilt = False
        self._thread = threading.get_ident()

    def on_train_begin(self, logs: Any = None) -> None:
        parameters, self._thread = self.params or {}, threading.get_ident()
        total_steps = (parameters.get("steps") or 0) * (parameters.get("epochs") or 0)
        self._begin(total_steps, self._model, with_hooks=self._on_torch)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._leave()
        self._mean_is_spoilt = False
        length = (self.params or {}).get("steps")
        self._steps_before = epoch * length if length else self._steps_before + self._last_batch
        self._epoch, self._last_batch, self._next_learning_rate = epoch + 1, 0, 0.0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        with self._harmless():
            if run := self._open_run:
                # Keras's threads can deliver batches out of order.
                self._last_batch = max(self._last_batch, batch + 1)
                values = {name: value for name, value in (logs or {}).items() if is_number(value)}
                position = {"step": self._steps_before + self._last_batch, "epoch": self._epoch, "phase": catalog.TRAIN}
                run.step(self._loss(values.pop("loss", None)), lr=self._learning_rate(), values=values, **position)  # type: ignore[arg-type]
                session_of(run).set_training_thread(self._thread)

    def on_test_begin(self, logs: Any = None) -> None:
        self._enter(catalog.EVALUATING)

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        if run := self._open_run:
            run.progress(batch + 1, None)

    def on_test_end(self, logs: Any = None) -> None:
        with self._harmless():
            self._record_evaluation(logs or {}, ())
        self._leave()

    def on_train_end(self, logs: Any = None) -> None:
        self._end(None, with_hooks=self._on_torch)

    def _loss(self, mean: Any) -> Any:
        """Return Keras's mean as the loss, or None once a NaN has spoilt it for the rest of the epoch."""
        if self._mean_is_spoilt:
            return None
        self._mean_is_spoilt = isinstance(mean, float) and not math.isfinite(mean)
        return mean

    def _learning_rate(self) -> Any:
        if time.monotonic() < self._next_learning_rate:
            return None
        self._next_learning_rate = time.monotonic() + _LEARNING_RATE_SECONDS
        with self._harmless():
            # Not `self.model`, which under JAX writes the state back from the device.
            rate = self._model.optimizer._learning_rate
            if isinstance(rate, keras.Variable):
                return rate.value if rate._value is not None else None
            return rate(self._steps_before + self._last_batch - 1) if callable(rate) else None
        return None


def switch_on(module: Any) -> None:
    """Add a callback to each call of `fit`. The model keeps no reference to it."""

    def before_fitting(arguments: Arguments, keywords: Keywords) -> None:
        given = keywords.get("callbacks") or []
        can_add = len(arguments) <= _CALLBACKS_ARGUMENT and isinstance(given, (list, tuple))
        if can_add and (callback := RunCallback.unless_among(given)):
            keywords["callbacks"] = [*given, callback]

    if module.__version__.startswith("3."):
        wrap(registry.KERAS, module, "Model.fit", before_fitting)
