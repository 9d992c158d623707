"""The import hooks of a launched or injected process. They do next to nothing until a training library is imported."""

from __future__ import annotations

import os
import sys
from importlib import machinery

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_WATCHED = (
    *("torch", "torch.distributed.checkpoint", "safetensors.torch", "accelerate.accelerator"),
    *("transformers.trainer", "lightning.pytorch", "pytorch_lightning", "keras"),
    *("deepspeed.runtime.engine", "lightning.fabric.fabric", "lightning_fabric.fabric"),
    *("ray.train.v2._internal.execution.worker_group.thread_runner", "ray.air._internal.util"),
    *("torch.utils.tensorboard.writer", "tensorboardX.writer", "wandb.sdk.wandb_run", "mlflow.tracking.fluent"),
    "tqdm.std",
)
# In a folder of `otel-train inject`, this file names the library to use, and then the Python that made the copy.
CURRENT_FILE = "current"

# settings.injecting_python() reads this.
injecting_python: str | None = None


class Watcher:
    """Instruments a watched module once it has been imported."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _WATCHED:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader)
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        try:
            from otel_train.integrations.automatic import instrument
        except Exception as error:
            print(f"otel_train: {module.__name__} is not instrumented: {error!r}", file=sys.stderr)
        else:
            instrument(module)


class Lender:
    """Lends otel_train and pynvml to an environment that has none, and nothing else of their folders."""

    def __init__(self, package_folder: str, pynvml_folder: str) -> None:
        self._package_folder = package_folder
        self._pynvml_folder = pynvml_folder

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name == "otel_train":
            return machinery.PathFinder.find_spec(name, [self._package_folder])
        if name == "pynvml" and "otel_train.probes.nvml" in sys.modules:
            return machinery.PathFinder.find_spec(name, [self._pynvml_folder])
        return None


def install() -> None:
    global injecting_python
    if os.path.exists(current := os.path.join(_FOLDER, CURRENT_FILE)):
        with open(current, "rb") as file:
            name, python = os.fsdecode(file.read()).splitlines()
        package_folder = pynvml_folder = os.path.join(_FOLDER, name)
    else:
        package_folder, python = os.path.normpath(os.path.join(_FOLDER, "../../..")), None
        pynvml_folder = os.environ.get("_OTEL_TRAIN_PYNVML_FOLDER", _FOLDER)
    if not os.path.exists(os.path.join(package_folder, "otel_train", "__init__.py")):
        return
    injecting_python = python
    # A script that imports otel_train must find it even while recording is switched off.
    sys.meta_path.append(Lender(package_folder, pynvml_folder))
    # This is settings.sdk_disabled(), which cannot be imported yet.
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() != "true":
        sys.meta_path.insert(0, Watcher())
