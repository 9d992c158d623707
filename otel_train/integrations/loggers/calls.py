"""The adapters for TensorBoard's writers, Weights & Biases and MLflow. Each listens to a call that has succeeded."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from otel_train import catalog
from otel_train.integrations.loggers.reports import report
from otel_train.model.vocabulary import PHASES
from otel_train.recording.process import registry
from otel_train.recording.process.wrapping import FAILED, Arguments, Keywords, argument, wrap


def listen_to_tensorboard(module: Any) -> None:
    def phase_of(writer: Any) -> str:
        folder = getattr(writer, "log_dir", None) or getattr(writer, "logdir", "")
        return PHASES.get(os.path.basename(str(folder).rstrip("/")).lower(), catalog.TRAIN)

    def listen(method: str, tag_name: str, value_name: str) -> None:
        def take(arguments: Arguments, keywords: Keywords) -> None:
            data = {argument(arguments, keywords, 1, tag_name): argument(arguments, keywords, 2, value_name)}
            report(module.__name__, data, argument(arguments, keywords, 3, "global_step"), phase_of(arguments[0]))

        _listen(registry.TENSORBOARD, module, f"SummaryWriter.{method}", take)

    listen("add_scalar", "tag", "scalar_value")
    listen("add_scalars", "main_tag", "tag_scalar_dict")


def listen_to_wandb(module: Any) -> None:
    """`wandb.init` makes `wandb.log` the new run's method, so this one wrapper hears both."""

    def take(arguments: Arguments, keywords: Keywords) -> None:
        report(registry.WANDB, argument(arguments, keywords, 1, "data"), argument(arguments, keywords, 2, "step"))

    _listen(registry.WANDB, module, "Run.log", take)


def listen_to_mlflow(module: Any) -> None:
    """The module is `mlflow.tracking.fluent`, from which `mlflow` then takes the wrapped functions."""

    def take_one(arguments: Arguments, keywords: Keywords) -> None:
        data = {argument(arguments, keywords, 0, "key"): argument(arguments, keywords, 1, "value")}
        report(registry.MLFLOW, data, argument(arguments, keywords, 2, "step"))

    def take_many(arguments: Arguments, keywords: Keywords) -> None:
        report(registry.MLFLOW, argument(arguments, keywords, 0, "metrics"), argument(arguments, keywords, 1, "step"))

    _listen(registry.MLFLOW, module, "log_metric", take_one)
    _listen(registry.MLFLOW, module, "log_metrics", take_many)


def _listen(name: str, module: Any, path: str, take: Callable[[Arguments, Keywords], None]) -> None:
    def after(call: tuple[Arguments, Keywords], result: Any) -> None:
        if result is not FAILED:
            take(*call)

    wrap(name, module, path, lambda *call: call, after)
