"""`RankView`: all that is known of one rank, in typed fields that can be stored and sent to another node.

An unknown figure is None. Times are wall times, durations are in seconds, and sizes are in bytes. Views outlive a
release, so a field is never renamed, and a new one needs a default.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from otel_train.model.places import Frame
from otel_train.store.evidence import Evidence
from otel_train.store.journal import JournalRow
from otel_train.store.layout import RankKey


class Failure(NamedTuple):
    reason: str
    time: float | None = None  # A kill is dated at the last heartbeat.
    type: str = ""
    message: str = ""


class Progress(NamedTuple):
    step: float | None = None
    epoch: float | None = None
    steps_recorded: float | None = None  # calls that recorded a training step, in all attempts
    ratio: float | None = None
    eta: float | None = None
    stage_ratio: float | None = None
    stage_eta: float | None = None
    last_time: float | None = None  # of the last step, progress or change of stage
    stall_limit: float | None = None
    last_checkpoint_time: float | None = None


class Loss(NamedTuple):
    """The loss of one phase. The average and the maximum are of its recent finite values."""

    last: float | None = None
    average: float | None = None
    maximum: float | None = None


class NonFinite(NamedTuple):
    """Losses and gradient norms that were NaN or infinite."""

    losses: float | None = None  # in all phases and attempts
    first_step: float | None = None
    onset_step: float | None = None  # of the latest bout, plus 0.5 if it began in an evaluation
    last_step: float | None = None
    last_time: float | None = None
    gradients: float | None = None
    gradient_streak: float | None = None


class Rates(NamedTuple):
    """Training work per second. Tokens are summed over their streams."""

    steps: float | None = None
    samples: float | None = None
    tokens: float | None = None
    mfu: float | None = None


class Collectives(NamedTuple):
    sequences: Mapping[str, float] = {}  # collectives issued, by process group
    wait: float | None = None  # This is 0 with no collective in flight, and None if the rank cannot tell.
    timeout: float | None = None
    error: str | None = None  # the failure reason that NCCL's watchdog has met


class Gpu(NamedTuple):
    number: str | None = None  # This is the process's CUDA index, which a log does not tell.
    uuid: str | None = None
    model: str | None = None
    allocated: float | None = None
    allocated_peak: float | None = None
    reserved: float | None = None
    reserved_peak: float | None = None
    limit: float | None = None
    allocation_retries: float | None = None
    ooms: float | None = None
    device_used: float | None = None
    device_capacity: float | None = None
    utilization: float | None = None
    temperature: float | None = None
    throttled_seconds: Mapping[str, float] = {}  # by reason


class GpuFault(NamedTuple):
    gpu: str | None
    uuid: str | None
    fault: str
    time: float


class GpuOom(NamedTuple):
    """The account of the last OOM on a GPU that ended the rank."""

    gpu: str | None
    request: float
    held: Mapping[str, float] = {}  # by holder


class HostMemory(NamedTuple):
    usage: float | None = None
    limit: float | None = None
    active_cache: float | None = None
    resident: float | None = None


class RankView(NamedTuple):
    """One rank at one moment. `store.viewing.view_of` makes it from a rank file's snapshot."""

    key: RankKey
    state: str
    read_at: float
    heartbeat: float  # For an ended rank this is its end.
    restarts: int = 0
    started: float | None = None  # the current attempt's start
    counting_since: float | None = None  # the first attempt's start
    failures: float = 0.0  # in all attempts
    from_log: bool = False
    is_open_ended: bool = False  # Its run's log cannot show an end. Only one of the run's ranks says so.
    host: str | None = None
    launcher: str | None = None
    world_size: int | None = None
    last_failure: Failure | None = None  # It is an earlier attempt's, unless the state is failed or killed.

    stage: str | None = None
    stage_seconds: Mapping[str, float] = {}
    progress: Progress = Progress()
    loss: Loss = Loss()
    eval_loss: Loss = Loss()
    nonfinite: NonFinite = NonFinite()
    idle_steps: Mapping[str, float] = {}  # steps in a row that taught the model nothing, by reason
    learning_rate: float | None = None
    gradient_norm: float | None = None
    rates: Rates = Rates()  # These are as /metrics serves them, so they fall once a step is overdue.
    last_rates: Rates = Rates()  # These are as /metrics served them at the last step.
    section_seconds: Mapping[str, float] = {}
    section_group: str | None = None  # the lowest rank that has the same part of the model
    collectives: Collectives = Collectives()

    gpus: tuple[Gpu, ...] = ()
    gpu_faults: tuple[GpuFault, ...] = ()
    gpu_ooms: tuple[GpuOom, ...] = ()
    host_memory: HostMemory = HostMemory()
    stack: tuple[Frame, ...] = ()  # innermost first, and only after a while without progress
    evidence: Evidence = Evidence()
    journal: tuple[JournalRow, ...] | None = None  # This is None unless a NaN is recent.
