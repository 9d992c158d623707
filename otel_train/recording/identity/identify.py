"""Who this process is: a run's name and id, on which all nodes agree, and a rank."""

import os
import sys
from typing import NamedTuple

from otel_train import settings
from otel_train.digests import digest
from otel_train.model.text import MAX_NAME_LENGTH, as_label, shorten
from otel_train.recording.identity import launchers
from otel_train.recording.identity.placement import Placement
from otel_train.recording.process import exits
from otel_train.store.layout import RankKey

_KERNELS = ("ipykernel_launcher", "ipykernel", "colab_kernel_launcher")


class Identity(NamedTuple):
    key: RankKey
    launcher: str
    world_size: int | None

    @property
    def info_labels(self) -> dict[str, str]:
        labels = {"host": as_label(os.uname().nodename), "launcher": self.launcher}
        if self.world_size:
            labels["world_size"] = str(self.world_size)
        return labels


def identify(name: str | None, run_id: str | None, rank: int | None, script: str | None = None) -> Identity:
    """Fill in what the user left open. Read now and not at import, since Ray sets its variables late."""
    placement = launchers.find_placement() or Placement("none", 0, 1 if rank is None else None)
    name = name or _clean(
        settings.variable(settings.RUN_VARIABLE)
        or placement.name
        or launchers.scheduler_job_name()
        or _script_name(script)
    )
    run_id = run_id or _clean(
        exits.parents_run_id(name) or settings.variable(settings.RUN_ID_VARIABLE) or _job_id(placement)
    )
    key = RankKey(name, run_id, placement.rank if rank is None else rank)
    # A spawned process that knows no rank may well have peers.
    unsure = placement.launcher == "none" and _spawning_process()
    return Identity(key, placement.launcher, None if unsure else placement.world_size)


def _job_id(placement: Placement) -> str:
    # A run that has a name of its own, as Ray Train's have, is one of several in its job.
    if not placement.name and (declared := launchers.declared_job_id(placement)):
        return declared
    shared = None
    if placement.launcher != "none" or placement.world_size is None:
        shared = launchers.job_fingerprint(placement) or _spawning_process() or _launch_of_peers(placement)
    return digest(os.fsencode(shared) if shared else os.urandom(16), 6)


def _spawning_process() -> str | None:
    """Ranks from `multiprocessing` share nothing but their parent."""
    multiprocessing = sys.modules.get("multiprocessing")
    parent = multiprocessing and multiprocessing.parent_process()
    return f"{os.uname().nodename} {parent.pid}" if parent else None


def _launch_of_peers(placement: Placement) -> str | None:
    """Ranks that meet through a file have no address, but they may share the `otel-train run` that started them."""
    return settings.variable(settings.LAUNCH_VARIABLE) if (placement.world_size or 1) > 1 else None


def _script_name(script: str | None) -> str:
    folder, file = os.path.split(script or (sys.argv[0] if sys.argv else ""))
    stem = os.path.basename(folder) if file == "__main__.py" else file.removesuffix(".py")
    if stem in _KERNELS:
        return _notebook_name()
    return stem if stem and not stem.startswith("-") else "python"


def _notebook_name() -> str:
    """Jupyter gives a kernel its notebook's path in a variable, and VS Code gives it in the cells' namespace."""
    path = getattr(sys.modules.get("__main__"), "__vsc_ipynb_file__", None) or settings.variable("JPY_SESSION_NAME")
    return os.path.basename(str(path or "")).removesuffix(".ipynb") or "notebook"


def _clean(text: str) -> str:
    return as_label(shorten(text, MAX_NAME_LENGTH))
