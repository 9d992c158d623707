"""The owner of every change that we make to the training process: it knows each by name, and can undo it.

docs/patches.md describes each name.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from otel_train import settings
from otel_train.model.warnings import Warnings

# These serve any Run.
EXITS, SIGTERM, STACKS, SECTIONS = "exits", "sigterm", "stacks", "sections"
ACTIVITY, WORKERS, NOTEBOOK = "activity", "workers", "notebook"
# This one is made under `otel-train run`, and must last until the process ends.
EXIT_STATUS = "exit_status"
# The launcher's sitecustomize makes this one by itself, before otel_train can be imported.
OUTPUT = "output"
# These are made by `otel-train run`, or by an adapter that the script has made.
TORCH, TRANSFORMERS, LIGHTNING, KERAS, PADDLESPEECH = "torch", "transformers", "lightning", "keras", "paddlespeech"
ACCELERATE, DEEPSPEED, FABRIC, RAY_TRAIN = "accelerate", "deepspeed", "fabric", "ray_train"
TENSORBOARD, WANDB, MLFLOW, TQDM = "tensorboard", "wandb", "mlflow", "tqdm"
NAMES = (
    *(EXITS, EXIT_STATUS, SIGTERM, STACKS, SECTIONS, ACTIVITY, WORKERS, NOTEBOOK, OUTPUT),
    *(TORCH, TRANSFORMERS, LIGHTNING, KERAS, PADDLESPEECH, ACCELERATE, DEEPSPEED, FABRIC, RAY_TRAIN),
    *(TENSORBOARD, WANDB, MLFLOW, TQDM),
)

_FOR_ADAPTERS = "whatever was passed to undo_with_last_run"
# What is undone when the process's last Run has closed.
RUN_PATCHES = (EXITS, SIGTERM, STACKS, SECTIONS, ACTIVITY, WORKERS, NOTEBOOK, _FOR_ADAPTERS)

_MISSING: Any = object()

_lock = threading.RLock()
_undoing: dict[str, list[Callable[[], None]]] = {}
_warnings = Warnings()


def is_enabled(name: str) -> bool:
    return not settings.sdk_disabled() and name not in _disabled_names()


def is_applied(name: str) -> bool:
    return name in _undoing


def exclusive() -> threading.RLock:
    """Return the lock that keeps other threads from making or undoing a patch."""
    return _lock


def on_undo(name: str, action: Callable[[], None]) -> None:
    """Register how to take back a change that the caller has just made."""
    with _lock:
        _undoing.setdefault(name, []).append(action)


def replace(name: str, owner: Any, attribute: str, replacement: Any) -> None:
    """Set an attribute of a module, class or object, as part of the named patch."""
    on_undo(name, set_attribute(owner, attribute, replacement))


def set_attribute(owner: Any, attribute: str, replacement: Any) -> Callable[[], None]:
    """Set an attribute that several patches share. Returns the function that puts the old one back."""
    original = vars(owner).get(attribute, _MISSING)
    if isinstance(owner, ModuleType):
        # Pickle finds a function by these, as when a script hands torch.save to a process pool.
        replacement.__module__, replacement.__qualname__ = owner.__name__, attribute

    def put_back() -> None:
        # Whoever has wrapped our wrapper since must keep theirs. Ours then stays, and has nothing to do.
        if vars(owner).get(attribute) is replacement:
            delattr(owner, attribute) if original is _MISSING else setattr(owner, attribute, original)

    setattr(owner, attribute, replacement)
    return put_back


def undo_with_last_run(name: str) -> None:
    """Have the patch that an adapter is about to make undone when the last Run has closed.

    A patch that is in place already stays as long as it would have, since the launcher's must outlive any Run.
    """
    if is_enabled(name) and not is_applied(name):
        on_undo(_FOR_ADAPTERS, lambda: undo(name))


def undo(*names: str) -> None:
    with _lock:
        for name in names:
            for action in reversed(_undoing.pop(name, [])):
                action()


def _disabled_names() -> set[str]:
    names = set((settings.variable(settings.DISABLE_VARIABLE) or "").lower().replace(",", " ").split())
    if unknown := names.difference(NAMES):
        _warnings.once(
            f"{settings.DISABLE_VARIABLE} names no such patch as {', '.join(sorted(unknown))}. "
            f"Choose from {', '.join(NAMES)}."
        )
    return names


def _after_fork_in_child() -> None:
    """A thread that is gone may have held the lock."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork_in_child)
