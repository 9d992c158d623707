"""What each launcher tells a process about its place in the job."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from otel_train.model.warnings import pass_on_if_scripts_own
from otel_train.recording.identity import kubernetes
from otel_train.recording.identity.placement import Placement, first_integer
from otel_train.settings import scheduler_job_id, variable

# Not compiled, which would lengthen every start.
_LOOPBACK = r"localhost|127\.[\d.]+|\[?::1\]?|0\.0\.0\.0"
# Slurm's names for jobs that were given none.
_UNNAMED_SLURM_JOB = r"(ba|z)?sh|interactive|wrap|sbatch|torchrun|python[\d.]*"


class _Launcher(NamedTuple):
    name: str
    marker: str
    ranks: tuple[str, ...]
    sizes: tuple[str, ...]


# Innermost first: under `srun torchrun` every worker also inherits its launcher's SLURM_PROCID.
_LAUNCHERS = (
    _Launcher("torchrun", "TORCHELASTIC_RUN_ID", ("RANK",), ("WORLD_SIZE",)),
    _Launcher("ray", "RAY_JOB_ID", ("RANK",), ("WORLD_SIZE",)),
    _Launcher("paddle", "PADDLE_GLOBAL_RANK", ("PADDLE_GLOBAL_RANK",), ("PADDLE_GLOBAL_SIZE",)),
    _Launcher("paddle", "PADDLE_TRAINER_ID", ("PADDLE_TRAINER_ID",), ("PADDLE_TRAINERS_NUM",)),
    _Launcher("mindspore", "MS_ROLE", ("RANK_ID", "MS_NODE_ID"), ("MS_WORKER_NUM", "RANK_SIZE")),
    _Launcher("mindspore", "RANK_SIZE", ("RANK_ID",), ("RANK_SIZE",)),
    _Launcher("kubeflow", "PET_NODE_RANK", ("RANK", "PET_NODE_RANK"), ("WORLD_SIZE", "PET_NNODES")),
    _Launcher("environment", "RANK", ("RANK",), ("WORLD_SIZE",)),
    _Launcher("openmpi", "OMPI_COMM_WORLD_RANK", ("OMPI_COMM_WORLD_RANK",), ("OMPI_COMM_WORLD_SIZE",)),
    _Launcher("mpi", "MPI_LOCALRANKID", ("PMI_RANK",), ("PMI_SIZE",)),
    _Launcher("slurm", "SLURM_PROCID", ("SLURM_PROCID",), ("SLURM_NTASKS",)),
    _Launcher("mpi", "PMI_RANK", ("PMI_RANK",), ("PMI_SIZE",)),
    _Launcher("jax", "JAX_PROCESS_ID", ("JAX_PROCESS_ID",), ("JAX_NUM_PROCESSES",)),
    _Launcher("xgboost", "DMLC_TRACKER_URI", ("DMLC_TASK_ID",), ("DMLC_NUM_WORKER",)),
)
# The variables that count a node's ranks. DeepSpeed's launcher sets LOCAL_SIZE.
_LOCAL_SIZES = {
    "torchrun": ("LOCAL_WORLD_SIZE",),
    "environment": ("LOCAL_WORLD_SIZE", "LOCAL_SIZE"),
    "openmpi": ("OMPI_COMM_WORLD_LOCAL_SIZE",),
    "mpi": ("MPI_LOCALNRANKS",),
}
_MAX_LOCAL_RANKS = 1024
_JAX_STATE = ("process_id", "num_processes", "coordinator_address")


# The rank and world size with which this process is joining a process group, while it is.
_joining: list[tuple[int, int]] = []


@contextlib.contextmanager
def joining_group(rank: int, world_size: int) -> Iterator[None]:
    """Give the process, within the block, the place that it will have once its process group is made."""
    _joining.append((rank, world_size))
    try:
        yield
    finally:
        _joining.pop()


def find_placement() -> Placement | None:
    """Rank and world size, always both from one source."""
    if ray := _from_ray_train():
        return ray
    launched = _from_environment()
    # Processes that a script spawns itself all inherit one RANK or SLURM_PROCID. Their process group knows better.
    grouped = _from_process_group() or (None if launched else _from_jax())
    if grouped and launched:
        return grouped._replace(launcher=launched.launcher)
    return grouped or launched or kubernetes.pod_placement()


def local_ranks(rank: int, world_size: int | None) -> tuple[int, ...]:
    """Return the ranks that this rank's launcher starts on this node, or none if its variables do not prove that."""
    launched = _from_environment()
    if not launched or (launched.rank, launched.world_size) != (rank, world_size) or not world_size:
        return ()
    if launched.launcher == "slurm":
        listed = (variable("SLURM_GTIDS") or "").split(",")
        return tuple(map(int, listed)) if str(rank) in listed and all(map(str.isdecimal, listed)) else ()
    size, local_rank = first_integer(*_LOCAL_SIZES.get(launched.launcher, ())), first_integer("LOCAL_RANK")
    if size is None or size > _MAX_LOCAL_RANKS:
        return ()
    # torchrun numbers a node's ranks in a row. MPI may deal them out to the nodes in turn.
    if launched.launcher == "torchrun" and local_rank is not None and local_rank <= rank:
        return tuple(range(rank - local_rank, rank - local_rank + size))
    return tuple(range(size)) if size == world_size else ()


def is_helper_process() -> bool:
    """msrun also runs the user's script as its scheduler, and spawned workers run its top level again."""
    multiprocessing, torch_data = sys.modules.get("multiprocessing"), sys.modules.get("torch.utils.data")
    return bool(
        variable("MS_ROLE") in ("MS_SCHED", "MS_PSERVER", "MS_SERVER")
        or kubernetes.is_parameter_server()
        or (multiprocessing and getattr(multiprocessing.current_process(), "_inheriting", False))
        or (torch_data and torch_data.get_worker_info())
    )


def scheduler_job_name() -> str | None:
    slurm = variable("SLURM_JOB_NAME")
    if slurm and not re.fullmatch(_UNNAMED_SLURM_JOB, slurm):
        return slurm
    return kubernetes.job_name()


def declared_job_id(placement: Placement) -> str | None:
    """The scheduler's id comes first, as it survives a requeue and users often fix `--rdzv-id` at 1."""
    jobs = (
        scheduler_job_id(),
        _kubernetes_run_id(placement),
        *map(variable, ("TORCHELASTIC_RUN_ID", "PADDLE_JOB_ID")),
    )
    return next((job for job in jobs if job and job not in ("none", "default")), None)


def _kubernetes_run_id(placement: Placement) -> str | None:
    """The job's id, with a suffix for a pod that has a rank 0 of its own, as each pod of a sweep has."""
    job, index = kubernetes.job_id(), kubernetes.completion_index()
    if job and kubernetes.is_evaluator():
        return f"{job}-evaluator"
    return f"{job}-{index}" if job and index and _is_on_one_node(placement) else job


def _is_on_one_node(placement: Placement) -> bool:
    if variable("PET_NNODES"):  # An elastic job may begin on one node.
        return False
    sizes = (1, len(local_ranks(placement.rank, placement.world_size)))
    meets_here = placement.launcher == "torch" and re.fullmatch(_LOOPBACK, variable("MASTER_ADDR") or "")
    return placement.world_size in sizes or bool(meets_here)


def job_fingerprint(placement: Placement) -> str | None:
    """For launches without an id: text that all their ranks share, mostly the address at which they meet."""
    if placement.fingerprint:
        return placement.fingerprint
    if placement.launcher == "jax" and (coordinator := variable("JAX_COORDINATOR_ADDRESS")):
        return _meeting_point(*coordinator.rsplit(":", 1))
    if placement.launcher == "xgboost":
        return _meeting_point(variable("DMLC_TRACKER_URI") or "", variable("DMLC_TRACKER_PORT"))
    if placement.launcher == "openmpi":
        if namespace := variable("PMIX_NAMESPACE") or variable("OMPI_MCA_ess_base_jobid"):
            return namespace + (variable("OMPI_MCA_orte_precondition_transports") or "")
    elif placement.launcher == "paddle":
        endpoints = variable("PADDLE_TRAINER_ENDPOINTS") or variable("PADDLE_MASTER")
        return endpoints and _meeting_point(*endpoints.split(",")[0].rsplit(":", 1))
    elif placement.launcher == "mindspore" and (scheduler := variable("MS_SCHED_HOST")):
        return _meeting_point(scheduler, variable("MS_SCHED_PORT"))
    # The master of an elastic job changes with each restart, but its rendezvous does not.
    if endpoint := variable("PET_RDZV_ENDPOINT"):
        return _meeting_point(*endpoint.rsplit(":", 1))
    if host := variable("PET_MASTER_ADDR"):
        return _meeting_point(host, variable("PET_MASTER_PORT"))
    if host := variable("MASTER_ADDR"):
        return _single_node_launch() or _meeting_point(host, variable("MASTER_PORT"))
    return None


def _meeting_point(host: str, port: str | None = None) -> str:
    # Every machine has a localhost, and the other nodes know this one by its name.
    return f"{os.uname().nodename if re.fullmatch(_LOOPBACK, host) else host}:{port}"


def _single_node_launch() -> str | None:
    """torchrun's log folder, which tells two launches on one port apart and stays through restarts."""
    if variable("LOCAL_WORLD_SIZE") != variable("WORLD_SIZE"):
        return None
    folder, found, _ = (variable("TORCHELASTIC_ERROR_FILE") or "").rpartition("/attempt_")
    return os.uname().nodename + folder if found else None


def _from_environment() -> Placement | None:
    for launcher in _LAUNCHERS:
        rank = first_integer(*launcher.ranks)
        if variable(launcher.marker) and rank is not None:
            return Placement(launcher.name, rank, first_integer(*launcher.sizes))
    return None


def _from_process_group() -> Placement | None:
    if _joining:
        return Placement("torch", *_joining[-1])
    distributed = sys.modules.get("torch.distributed")
    try:
        if distributed and distributed.is_initialized() and distributed.get_world_size() > 1:
            return Placement("torch", distributed.get_rank(), distributed.get_world_size())
    except AttributeError:  # a build without torch.distributed
        pass
    return None


def _from_jax() -> Placement | None:
    # jax.process_index() would start JAX's backends, after which the script could not join its peers.
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    rank, size, coordinator = (getattr(state, name, None) for name in _JAX_STATE)
    if type(rank) is int and type(size) is int and size > 1 and isinstance(coordinator, str):
        return Placement("jax", rank, size, None, _meeting_point(*coordinator.rsplit(":", 1)))
    return None


def _from_ray_train() -> Placement | None:
    # Ray Train sets RANK for torch alone, and no variable tells two runs of one Ray job apart.
    if "ray.train" not in sys.modules or not variable("RAY_JOB_ID"):
        return None
    try:
        ray = sys.modules["ray"]
        context, runtime = ray.train.get_context(), ray.get_runtime_context()
        name = context.get_experiment_name()
        # Under KubeRay, workers know the head by its Service's name, and the head knows itself by its address.
        cluster = variable("RAY_CLUSTER_NAME") if variable("RAY_CLOUD_INSTANCE_ID") else None
        fingerprint = f"{cluster or runtime.gcs_address} {runtime.get_job_id()} {name}"
        placement = Placement("ray", context.get_world_rank(), context.get_world_size(), name, fingerprint)
    except Exception as error:
        # This is no Ray Train worker, which each version of Ray says with another exception.
        pass_on_if_scripts_own(error)
        return None
    return placement if name else None
