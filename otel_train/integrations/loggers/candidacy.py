"""Tells whether a process that logs a training loss is the one that trains."""

from __future__ import annotations

import os
import time

from otel_train import settings
from otel_train.model.places import first_outside_frame
from otel_train.model.processes import process_status
from otel_train.model.warnings import suppress_ours
from otel_train.recording.identity.identify import identify
from otel_train.recording.process import registry

# These log what their workers or trials have reported, or have a callback of ours.
_RELAYS = ("ray", "optuna", "optuna_integration", "wandb", "mlflow", "transformers", "lightning", "pytorch_lightning")
_imported_at = time.time()


def has_hooks() -> bool:
    return registry.is_applied(registry.TORCH)


def is_relaying() -> bool:
    """Whether the loss in the present call of a logger is that of another process."""
    frame = first_outside_frame()
    package = str(frame.f_globals.get("__name__")).partition(".")[0] if frame else ""
    return package in _RELAYS or _has_watched_a_rank_start()


def _has_watched_a_rank_start() -> bool:
    """A sweep's driver starts each trial as a process, and then logs its result."""
    folder = settings.variable(settings.LAUNCH_VARIABLE)
    if not folder or (identify(None, None, None).world_size or 1) > 1:
        return False
    with suppress_ours(OSError):
        for name in os.listdir(folder):
            if os.lstat(os.path.join(folder, name)).st_mtime > _imported_at and _may_be_ours(name.partition(".")[0]):
                return True
    return False


def _may_be_ours(pid: str) -> bool:
    """Whether a process descends from this one. One that has ended may have."""
    while pid not in ("0", str(os.getpid())) and (status := process_status(pid)):
        pid = str(status.parent)
    return pid != "0"
