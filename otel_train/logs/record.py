"""What one line, row or event says about one rank."""

from __future__ import annotations

from dataclasses import dataclass, field

from otel_train import catalog
from otel_train.model.endings import Ending


class LogError(Exception):
    """A file cannot be read. The message names the cause."""


@dataclass(slots=True)
class Record:
    phase: str = catalog.TRAIN
    numbers: dict[str, float] = field(default_factory=dict)  # by role
    values: dict[str, float] = field(default_factory=dict)  # all others, by their printed names
    rank: int | None = None
    named_rank: int | None = None  # the rank that a script named as it printed a traceback
    time: float | None = None  # on the log's own clock
    format: str = ""
    loss_name: str = ""
    loss_grade: int = 0  # 0 for the batch's own loss, and more for what may be a summary of others
    loss_parts: float | None = None  # the sum of a loss's parts, where the line has no whole loss
    may_precede_loss: bool = False  # the whole loss of these parts may yet come, on a later line of their block
    unreadable_loss: bool = False  # the line has something else than a number for its loss
    announces_nan: bool = False  # the line says in words that a loss was not finite
    # It adds to a rank's figures, but neither makes a rank known nor shows that it advances.
    aside: bool = False
    beside_steps: bool = False  # it shows work, but says nothing of the stage
    follows: bool = False  # it comes from the same line as the record before
    redrawn: bool = False  # a progress bar, which may show one step many times
    stage: str | None = None
    ends_epoch: bool = False
    ending: Ending | None = None
    from_launcher: bool = False  # the ending is the launcher's account of a worker's
    fingerprint: str | None = None  # text that is in another file only if that one is of the same job
