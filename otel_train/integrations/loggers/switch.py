"""Puts the right adapter on a logger's module as it is imported."""

from __future__ import annotations

from typing import Any

from otel_train.recording.process import registry


def switch_on(name: str, module: Any) -> None:
    """Many processes import tqdm and no logger, and they need not load the vocabulary."""
    if name == registry.TQDM:
        from otel_train.integrations.loggers.bars import listen_to_tqdm

        listen_to_tqdm(module)
    else:
        from otel_train.integrations.loggers import calls

        listeners = {
            registry.TENSORBOARD: calls.listen_to_tensorboard,
            registry.WANDB: calls.listen_to_wandb,
            registry.MLFLOW: calls.listen_to_mlflow,
        }
        listeners[name](module)
