"""What `otel-train run` does in a job's process as each library is imported. Its sitecustomize calls this."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from otel_train.integrations.pytorch import hooks
from otel_train.model.warnings import Warnings
from otel_train.recording.process import registry

_SAVERS = {"safetensors.torch": "save_file", "torch.distributed.checkpoint": "save"}
# Each adapter's module has the name of its patch.
_ADAPTERS = {
    "accelerate.accelerator": registry.ACCELERATE,
    "transformers.trainer": registry.TRANSFORMERS,
    "lightning.pytorch": registry.LIGHTNING,
    "pytorch_lightning": registry.LIGHTNING,
    "lightning.fabric.fabric": registry.FABRIC,
    "lightning_fabric.fabric": registry.FABRIC,
    "deepspeed.runtime.engine": registry.DEEPSPEED,
    "keras": registry.KERAS,
    "ray.train.v2._internal.execution.worker_group.thread_runner": registry.RAY_TRAIN,
    "ray.air._internal.util": registry.RAY_TRAIN,
}
_LOGGERS = {
    "torch.utils.tensorboard.writer": registry.TENSORBOARD,
    "tensorboardX.writer": registry.TENSORBOARD,
    "wandb.sdk.wandb_run": registry.WANDB,
    "mlflow.tracking.fluent": registry.MLFLOW,
    "tqdm.std": registry.TQDM,
}

_warnings = Warnings()


def instrument(module: Any) -> None:
    try:
        name = module.__name__
        if name == "torch":
            hooks.install()
        elif name in _SAVERS and "torch" in sys.modules:
            hooks.hook_saving(module, _SAVERS[name])
        elif name in _ADAPTERS and registry.is_enabled(_ADAPTERS[name]):
            importlib.import_module(f"otel_train.integrations.{_ADAPTERS[name]}").switch_on(module)
        elif name in _LOGGERS and registry.is_enabled(_LOGGERS[name]):
            importlib.import_module("otel_train.integrations.loggers.switch").switch_on(_LOGGERS[name], module)
    except Exception as error:
        _warnings.unexpected(error)
