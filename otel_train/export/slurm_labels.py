"""The labels by which an alert says where a Slurm job runs and whose it is."""

from __future__ import annotations

from otel_train.model.text import as_label
from otel_train.settings import variable

_VARIABLES = {"node": "SLURMD_NODENAME", "user": "SLURM_JOB_USER", "account": "SLURM_JOB_ACCOUNT"}


def slurm_labels() -> dict[str, str]:
    """Return the job's node, user and account. Outside a Slurm job there are none."""
    return {label: as_label(value) for label, name in _VARIABLES.items() if (value := variable(name))}
