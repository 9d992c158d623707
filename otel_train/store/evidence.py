"""What a rank knows of its own trouble. It is kept in a file beside the rank file, which a healthy rank never needs.

Times are wall times, and stacks have their innermost frame first. Evidence travels within views, so a field is never
renamed, and a new one needs a default.
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from otel_train.digests import digest
from otel_train.model.places import Frame
from otel_train.model.tuning import muted_kinds, own_stall_limit
from otel_train.model.warnings import suppress_ours
from otel_train.store import strict_json
from otel_train.store.directory import EVIDENCE_SUFFIX, StateDirectory

_MAX_BYTES = 1 << 20

# The operation of a rank that waits in init_process_group.
RENDEZVOUS = "init_process_group"
# Where a NaN came from. HIDDEN means that the graph does not show it, as under activation checkpointing.
INPUT, TARGET, WEIGHT, LAYER, LOSS_FUNCTION, HIDDEN = "input", "target", "weight", "layer", "loss_function", "hidden"


class Raised(NamedTuple):
    """An exception. Its message is masked and shortened."""

    type: str
    message: str
    time: float
    reason: str = "exception"  # one of catalog.FAILURE_REASONS
    stack: tuple[Frame, ...] = ()


class Collective(NamedTuple):
    """The oldest operation that a rank has in flight. What torch does not tell is None."""

    since: float  # when it was issued, or else first seen
    operation: str | None = None  # as the script would call it: all_reduce, barrier, send, or RENDEZVOUS
    group: str | None = None  # a name that all its members share
    sequence: int | None = None
    shape: str | None = None
    timeout: float | None = None
    stack: tuple[Frame, ...] = ()  # where it was issued. Under NCCL the host may be far past that line.
    # Whether the training thread is seen to wait. If not, it waits for its GPU or is stuck on something else.
    holds_thread: bool = False


class Stack(NamedTuple):
    """Where a thread or a data worker is."""

    name: str
    frames: tuple[Frame, ...] = ()


class Silence(NamedTuple):
    """The latest sample of a rank that makes no progress. It goes with the next progress, and stays after a death."""

    began: float  # the last progress
    sampled: float
    stack: tuple[Frame, ...] = ()
    last_activity: float | None = None  # the last sign of work since `began`: a batch, no_grad, or another line
    can_tell_waits: bool = False  # whether having no `collective` proves that the rank waits for nobody
    collective: Collective | None = None
    handling: Raised | None = None  # an exception that the training thread is still handling
    is_loading: bool = False  # whether it waits for a batch
    workers: tuple[Stack, ...] = ()  # its data workers, those that are inside the user's code first
    has_left_loop: bool = False  # whether it is known to be outside every loop that its last step was in
    is_exiting: bool = False  # whether the script has ended, and only `threads` keep the process alive
    threads: tuple[Stack, ...] = ()
    # The ranks that its launcher starts on this node, where that is known.
    local_ranks: tuple[int, ...] = ()
    # Under `otel-train run` every rank records, so one that has no file has not arrived.
    is_launched: bool = False


class NanOrigin(NamedTuple):
    """Where the first NaN or infinite loss of the latest bout came from."""

    time: float
    source: str  # INPUT, TARGET, WEIGHT, LAYER, LOSS_FUNCTION or HIDDEN
    module: str | None = None  # as in named_modules(), or for WEIGHT as in named_parameters()
    operation: str | None = None  # such as log
    stack: tuple[Frame, ...] = ()  # of the call of backward
    # For an operation between two layers with weights, the one before it. `module` then holds both, and may be broad.
    follows: str | None = None


class FailedSaves(NamedTuple):
    """The checkpoints that have raised since the last that did not."""

    in_a_row: int
    since: float
    last: Raised


class Evidence(NamedTuple):
    attempt: int = 0
    silence: Silence | None = None
    # These three are of the exception or signal that ended the rank. The first outlives a restart, as the failure does.
    failure_stack: tuple[Frame, ...] = ()
    sigterm_time: float | None = None
    sigterm_stack: tuple[Frame, ...] = ()
    has_job_failed: bool = False  # The launcher sets this on terminated ranks, if nobody had asked it to stop.
    nan_origin: NanOrigin | None = None
    failed_saves: FailedSaves | None = None
    loss_scale: float | None = None  # GradScaler's, while it skips updates
    muted: tuple[str, ...] = ()  # the kinds in OTEL_TRAIN_MUTE
    has_own_stall_limit: bool = False
    failure_digest: str = ""  # of the type and message of the failure that `failure_stack` belongs to
    was_replaced: bool = False  # whether the rank ended with `os.exec*`, so that its process went on as another program
    cell_error: Raised | None = None  # of a notebook's last cell


NO_EVIDENCE = Evidence()


def failure_digest(kind: str, message: str) -> str:
    return digest(ascii((kind, message)).encode(), 8)


def failure_fields(kind: str, message: str, stack: tuple[Frame, ...]) -> dict[str, Any]:
    return {"failure_stack": stack, "failure_digest": failure_digest(kind, message) if stack else ""}


def tuned_evidence(evidence: Evidence) -> Evidence:
    """Add what the job's variables ask for."""
    return evidence._replace(muted=muted_kinds(), has_own_stall_limit=own_stall_limit() is not None)


def write_evidence(directory: StateDirectory, stem: str, evidence: Evidence) -> None:
    if evidence == Evidence(evidence.attempt):
        directory.remove(stem + EVIDENCE_SUFFIX)
    else:
        directory.replace(stem + EVIDENCE_SUFFIX, json.dumps(strict_json.encode(evidence)))


def read_evidence(directory: StateDirectory, stem: str, attempt: int) -> Evidence:
    """Return the attempt's evidence. A damaged file reads as none, since the rank's series are good without it."""
    with (
        suppress_ours(OSError, ValueError, RecursionError),
        open(directory.open_for_reading(stem + EVIDENCE_SUFFIX), "rb") as file,
    ):
        stored = strict_json.decode(Evidence, json.loads(file.read(_MAX_BYTES)))
        if stored.attempt == attempt:
            return stored
        return Evidence(attempt, failure_stack=stored.failure_stack, failure_digest=stored.failure_digest)
    return Evidence(attempt)
