"""How many names of each kind a rank may have, whether it is recorded by Run or read from a log."""

from collections.abc import Collection

from otel_train import catalog

MAX_PHASES = 8
MAX_STREAMS = 64
MAX_VALUES = 500
MAX_STAGES = 32
# Stages past the limit all count under this name.
OVERFLOW_STAGE = "other"


def has_room_for_stage(name: str, stages: Collection[str]) -> bool:
    """Whether a stage may keep its own name. Those that rates and alerts depend on always may."""
    is_reserved = name in (catalog.TRAINING, catalog.EVALUATING, catalog.CHECKPOINTING, catalog.IDLE, OVERFLOW_STAGE)
    return is_reserved or name in stages or len(stages) < MAX_STAGES
