"""Every metric, once: its OpenTelemetry name, unit, kind, labels and help.

The Prometheus name follows from the first three. Rates and ratios carry their suffix in the name and have no
unit, because the Python and Go translators disagree on what `{token}/s` and `1` add.
"""

from typing import NamedTuple

GAUGE, COUNTER, HISTOGRAM = "gauge", "counter", "histogram"

RANK_LABELS = ("run", "run_id", "rank")
# A command that fails after its ranks have completed is recorded under this number, as every series has a rank.
COMMAND_RANK = -1

RUNNING, COMPLETE, FAILED, TERMINATED, KILLED = STATES = ("running", "complete", "failed", "terminated", "killed")
FAILURE_REASONS = ("exception", "oom", "nonfinite", "collective_timeout", "hardware", "network", "killed")
STARTING, TRAINING, EVALUATING, CHECKPOINTING = "starting", "training", "evaluating", "checkpointing"
IDLE = "idle"  # the stage of a notebook between its cells, in which no silence is a stall
TRAIN, EVAL = "train", "eval"

_UNIT_SUFFIXES = {"By": "_bytes", "s": "_seconds", "Cel": "_celsius", "W": "_watts", "J": "_joules"}


class Metric(NamedTuple):
    name: str
    kind: str
    help: str
    unit: str = ""
    labels: tuple[str, ...] = ()
    bounds: tuple[float, ...] = ()
    # A gauge that describes a past event outlives a restart of its rank, as counters do.
    event: bool = False

    @property
    def survives_restart(self) -> bool:
        return self.event or self.kind != GAUGE

    @property
    def prometheus_name(self) -> str:
        return prometheus_name(self.name, self.unit, self.kind)


def prometheus_name(name: str, unit: str, kind: str) -> str:
    return name.replace(".", "_") + _UNIT_SUFFIXES.get(unit, "") + ("_total" if kind == COUNTER else "")


# Identity and life
RANK_INFO = Metric(
    "training.rank.info",
    GAUGE,
    "Always 1. Also carries the labels given to Run.",
    labels=("host", "launcher", "world_size"),
)
RANK_STATE = Metric(
    "training.rank.state",
    GAUGE,
    "1 for the rank's state and 0 for the others: running, complete, failed, terminated or killed.",
    labels=("state",),
)
FAILURES = Metric(
    "training.failures",
    COUNTER,
    "Attempts that ended badly: exception, oom, nonfinite, collective_timeout, hardware, network or killed.",
    labels=("reason",),
)
LAST_FAILURE_TIME = Metric(
    "training.last_failure.timestamp",
    GAUGE,
    "When the rank last failed for this reason. A kill is dated at the last heartbeat.",
    "s",
    ("reason",),
    event=True,
)
LAST_FAILURE_INFO = Metric(
    "training.last_failure.info",
    GAUGE,
    "Always 1. The exception behind the last failure; absent if that was a kill.",
    labels=("reason", "type", "message"),
    event=True,
)
RESTARTS = Metric("training.restarts", COUNTER, "Times this rank started again in the same state directory.")
START_TIME = Metric("training.start.timestamp", GAUGE, "When the current attempt started.", "s")
HEARTBEAT_TIME = Metric(
    "training.heartbeat.timestamp", GAUGE, "When the process last ran its once-a-second heartbeat.", "s"
)

# Stages and progress
STAGE = Metric("training.stage", GAUGE, "1 for the current stage, 0 for the others seen.", labels=("stage",))
STAGE_TIME = Metric("training.stage.time", COUNTER, "Time spent in each stage.", "s", ("stage",))
STAGE_PROGRESS = Metric("training.stage.progress.ratio", GAUGE, "Share of the current stage that is done.")
STAGE_RATE = Metric("training.stage.items_per_second", GAUGE, "Recent rate of work in the current stage.")
STAGE_ETA = Metric("training.stage.eta", GAUGE, "Time left in the current stage at its recent rate.", "s")
STEP = Metric("training.step", GAUGE, "Number of the last training step.")
EPOCH = Metric("training.epoch", GAUGE, "Epoch of the last training step.")
PROGRESS = Metric("training.progress.ratio", GAUGE, "The last training step as a share of total_steps.")
ETA = Metric("training.eta", GAUGE, "Training time left until total_steps at the recent rate.", "s")
STEPS = Metric("training.steps", COUNTER, "Steps recorded.", labels=("phase",))
LAST_PROGRESS_TIME = Metric(
    "training.last_progress.timestamp", GAUGE, "When the last step, progress or change of stage came.", "s"
)
STALL_LIMIT = Metric("training.stall_limit", GAUGE, "The longest silence that is normal for the current stage.", "s")
OPEN_ENDED = Metric(
    "training.open_ended",
    GAUGE,
    "1 on the lowest running rank of a followed job whose log cannot show its end. Its silence is never critical.",
)
LAST_CHECKPOINT_TIME = Metric(
    "training.last_checkpoint.timestamp",
    GAUGE,
    "When the last checkpointing stage ended without an exception.",
    "s",
    event=True,
)
COLLECTIVE_SEQUENCE = Metric(
    "training.collective.sequence",
    GAUGE,
    "Collectives issued in each process group.",
    labels=("group",),
)
COLLECTIVE_WAIT = Metric(
    "training.collective.wait",
    GAUGE,
    "How long the rank has been seen waiting for other ranks, or 0 if it has no collective in flight. "
    "Present only after 5 s without progress, and only where torch can tell.",
    "s",
)
COLLECTIVE_TIMEOUT = Metric(
    "training.collective.timeout", GAUGE, "The timeout of the collective that the rank is waiting in.", "s"
)
COLLECTIVE_ERROR = Metric(
    "training.collective.error",
    GAUGE,
    "Always 1. NCCL's watchdog has met an error, and by default will abort the process: collective_timeout or network.",
    labels=("reason",),
)

# Loss and optimizer
LOSS = Metric("training.loss", GAUGE, "The last loss, NaN and Inf included.", labels=("phase",))
LOSS_AVERAGE = Metric("training.loss.average", GAUGE, "Mean of recent finite losses.", labels=("phase",))
LOSS_MAX = Metric("training.loss.max", GAUGE, "Largest recent finite loss.", labels=("phase",))
LOSS_NONFINITE = Metric(
    "training.loss.nonfinite",
    GAUGE,
    "1 if the last loss was NaN or infinite, for stores that drop such values. Present once there has been one.",
    labels=("phase",),
)
NONFINITE_LOSSES = Metric("training.nonfinite_losses", COUNTER, "Losses that were NaN or infinite.", labels=("phase",))
FIRST_NONFINITE_STEP = Metric(
    "training.first_nonfinite.step", GAUGE, "Training step of the first NaN or infinite loss.", event=True
)
NONFINITE_ONSET_STEP = Metric(
    "training.nonfinite_onset.step",
    GAUGE,
    "Training step at which the latest bout of NaN or infinite losses began, plus 0.5 if in an evaluation after it. "
    "10 finite losses end a bout.",
    event=True,
)
LAST_NONFINITE_STEP = Metric(
    "training.last_nonfinite.step", GAUGE, "Training step of the last NaN or infinite loss.", event=True
)
LAST_NONFINITE_TIME = Metric(
    "training.last_nonfinite.timestamp", GAUGE, "When the last NaN or infinite loss came.", "s", event=True
)
LEARNING_RATE = Metric("training.learning_rate", GAUGE, "Learning rate of the last training step.")
GRADIENT_NORM = Metric("training.gradient_norm", GAUGE, "The last gradient norm, NaN and Inf included.")
NONFINITE_GRADIENTS = Metric(
    "training.nonfinite_gradients", COUNTER, "Gradient norms that were NaN or infinite. Routine under fp16."
)
NONFINITE_GRADIENT_STREAK = Metric(
    "training.nonfinite_gradients.streak",
    GAUGE,
    "Training steps for which the gradient norm has now been NaN or infinite.",
)
ZERO_RATE, ZERO_LOSS, SKIPPED_UPDATE, UNTRAINED_BATCH = "zero_rate", "zero_loss", "skipped_update", "untrained_batch"
IDLE_STEPS = Metric(
    "training.idle_steps",
    GAUGE,
    "Steps in a row that taught the model nothing: zero_rate, zero_loss, skipped_update or untrained_batch. "
    "Present only from 10 in a row.",
    labels=("reason",),
)
VALUE = Metric("training.value", GAUGE, "Any other number, under its given name.", labels=("phase", "name"))

# Throughput
TOKENS = Metric(
    "training.tokens",
    COUNTER,
    "Tokens processed. The stream label is there only for named streams.",
    labels=("phase", "stream"),
)
TOKEN_RATE = Metric(
    "training.tokens_per_second", GAUGE, "Recent tokens per second of the phase.", labels=("phase", "stream")
)
SAMPLES = Metric("training.samples", COUNTER, "Samples processed.", labels=("phase",))
SAMPLE_RATE = Metric("training.samples_per_second", GAUGE, "Recent samples per second of the phase.", labels=("phase",))
STEP_RATE = Metric("training.steps_per_second", GAUGE, "Recent steps per second of the phase.", labels=("phase",))
MFU = Metric("training.mfu.ratio", GAUGE, "Recent model FLOPs per second as a share of the device's peak.")
STEP_DURATION = Metric(
    "training.step.duration",
    HISTOGRAM,
    "Duration of training steps.",
    "s",
    bounds=(
        *(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.35, 0.5, 0.75),
        *(1.0, 1.5, 2.5, 3.5, 5.0, 7.5, 10.0, 15.0, 30.0, 60.0, 120.0, 300.0, 600.0),
    ),
)
DATA_WAIT = Metric(
    "training.data_wait",
    HISTOGRAM,
    "Wait for each training batch.",
    "s",
    bounds=(0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, 600.0),
)
SECTION_TIME = Metric(
    "training.section.time",
    COUNTER,
    "Training steps' time in data, compute and sync (waiting for other ranks), under DDP and FSDP2. "
    "group is the lowest rank that has the same part of the model.",
    "s",
    ("section", "group"),
)

# Memory and devices
_GPU = ("gpu",)
GPU_INFO = Metric(
    "training.gpu.info",
    GAUGE,
    "Always 1. gpu is the process's CUDA index; uuid joins to dcgm-exporter.",
    labels=("gpu", "uuid", "model"),
)
GPU_ALLOCATED = Metric("training.gpu.memory.allocated", GAUGE, "Memory held by tensors.", "By", _GPU)
GPU_ALLOCATED_PEAK = Metric(
    "training.gpu.memory.allocated.peak", GAUGE, "Most memory held by tensors in this attempt.", "By", _GPU
)
GPU_RESERVED = Metric(
    "training.gpu.memory.reserved", GAUGE, "Memory held by the framework's allocator, cache included.", "By", _GPU
)
GPU_RESERVED_PEAK = Metric(
    "training.gpu.memory.reserved.peak", GAUGE, "Most memory held by the allocator in this attempt.", "By", _GPU
)
GPU_LIMIT = Metric("training.gpu.memory.limit", GAUGE, "Most memory the allocator can get.", "By", _GPU)
GPU_RETRIES = Metric(
    "training.gpu.allocation_retries", COUNTER, "Allocations that first had to flush the cache.", labels=_GPU
)
GPU_OOMS = Metric("training.gpu.ooms", COUNTER, "Out-of-memory errors, caught ones included.", labels=_GPU)
GPU_DEVICE_USED = Metric(
    "training.gpu.device_memory.used", GAUGE, "Device memory in use by all processes, from NVML.", "By", _GPU
)
GPU_DEVICE_CAPACITY = Metric(
    "training.gpu.device_memory.capacity", GAUGE, "Memory of the device or MIG slice, from NVML.", "By", _GPU
)
GPU_UTILIZATION = Metric(
    "training.gpu.utilization.ratio", GAUGE, "Share of time that a kernel ran, from NVML.", labels=_GPU
)
GPU_TEMPERATURE = Metric("training.gpu.temperature", GAUGE, "Temperature of the GPU, from NVML.", "Cel", _GPU)
GPU_POWER = Metric("training.gpu.power", GAUGE, "Power drawn by the GPU, from NVML.", "W", _GPU)
GPU_OOM_REQUEST = Metric(
    "training.gpu.oom.request",
    GAUGE,
    "The size that was asked for in the last OOM that ended the rank.",
    "By",
    _GPU,
    event=True,
)
GPU_OOM_HELD = Metric(
    "training.gpu.oom.held",
    GAUGE,
    "What held the device's memory in that OOM: weights, gradients, optimizer, activations (with all other tensors), "
    "fragmentation, outside_allocator or other_processes. tensors stands for the first four if no model was found.",
    "By",
    ("gpu", "holder"),
    event=True,
)
GPU_XID_ERRORS = Metric(
    "training.gpu.xid_errors",
    COUNTER,
    "Xid errors that the driver reported, those of applications included, from NVML. "
    "Absent until the first. Past 16 kinds, xid is other unless it means a fault.",
    labels=("gpu", "xid"),
)
GPU_ECC_ERRORS = Metric(
    "training.gpu.uncorrectable_ecc_errors",
    COUNTER,
    "Memory errors that ECC could not mend, from NVML.",
    labels=_GPU,
)
GPU_REMAPPED_ROWS = Metric(
    "training.gpu.remapped_rows",
    GAUGE,
    "Rows of memory replaced in the GPU's lifetime, after correctable or uncorrectable errors, from NVML.",
    labels=("gpu", "cause"),
)
GPU_NVLINK_ERRORS = Metric("training.gpu.nvlink_errors", COUNTER, "Errors on all NVLinks, from NVML.", labels=_GPU)
GPU_THROTTLED_TIME = Metric(
    "training.gpu.throttled.time",
    COUNTER,
    "Time with lowered clocks, from NVML: power_cap (normal under load), thermal or power_brake.",
    "s",
    ("gpu", "reason"),
)
GPU_LAST_FAULT_TIME = Metric(
    "training.gpu.last_fault.timestamp",
    GAUGE,
    "When the GPU last showed a fault of its own: xid_ and its number, ecc, row_remap_failed or lost.",
    "s",
    ("gpu", "uuid", "fault"),
    event=True,
)
HOST_MEMORY_USAGE = Metric(
    "training.host.memory.usage", GAUGE, "Working set of the limiting cgroup, else of the machine.", "By"
)
HOST_MEMORY_LIMIT = Metric(
    "training.host.memory.limit", GAUGE, "Limit of that cgroup, else the machine's memory.", "By"
)
HOST_MEMORY_CACHE = Metric(
    "training.host.memory.active_cache", GAUGE, "File cache within that cgroup's working set. It can be dropped.", "By"
)
HOST_MEMORY_RESIDENT = Metric(
    "training.host.memory.resident", GAUGE, "Resident memory of the rank's own process, without its workers.", "By"
)

# Evidence for the alerts. The reader derives these, and a healthy rank has none but the first.
MUTED = Metric("training.muted", GAUGE, "Always 1. Present for each kind in OTEL_TRAIN_MUTE.", labels=("kind",))
SILENCE_TIME = Metric(
    "training.silence.timestamp",
    GAUGE,
    "When the rank was last seen in an unusually long silence, doing this: raising, exiting, busy, waiting, loading, "
    "finished, resting or frozen. operation, group and call describe the collective that it waits in. "
    "The last three labels are true or absent.",
    "s",
    ("activity", "where", "error", "operation", "group", "call", "can_tell_waits", "has_left_loop", "has_own_limit"),
)
ABSENT_PEER_TIME = Metric(
    "training.absent_peer.timestamp",
    GAUGE,
    "When the rank was last seen waiting at the start, while this rank of its node had not arrived.",
    "s",
    ("peer",),
)
FAILURE_PLACE_TIME = Metric(
    "training.failure_place.timestamp", GAUGE, "When the last failure came, on this line.", "s", ("where",), event=True
)
CELL_ERROR_TIME = Metric(
    "training.cell_error.timestamp",
    GAUGE,
    "When a notebook's last cell failed, with this error on this line. Present until another cell has ended.",
    "s",
    ("error", "where"),
)
SIGTERM_TIME = Metric(
    "training.sigterm.timestamp",
    GAUGE,
    "When a SIGTERM came, on this line. has_job_failed is true if nobody had asked the launcher to stop.",
    "s",
    ("where", "has_job_failed"),
)
NONFINITE_ORIGIN_TIME = Metric(
    "training.nonfinite_origin.timestamp",
    GAUGE,
    "When a NaN or infinite loss was traced to its source: input, target, weight, layer, loss_function or hidden. "
    "Present until 10 minutes after the last such loss.",
    "s",
    ("source", "module", "operation", "where"),
)
FAILED_SAVES = Metric(
    "training.failed_saves",
    GAUGE,
    "Saves in a row that raised while the script carried on, with the last one's error and line.",
    labels=("error", "where"),
)

# Our own health
PROBE_SUCCESS = Metric(
    "otel_train.probe.success",
    GAUGE,
    "1 if the probe answered lately, 0 if it fails or hangs. Only NVML probes have the gpu label.",
    labels=("probe", "gpu"),
)
VALUES_DROPPED = Metric(
    "otel_train.values.dropped",
    COUNTER,
    "Values not recorded: invalid, limit (too many names) or unread (still on the device).",
    labels=("reason",),
)
BUILD_INFO = Metric("otel_train.build.info", GAUGE, "Always 1. The exporter's version.", labels=("version",))
FILES_SKIPPED = Metric(
    "otel_train.files.skipped",
    GAUGE,
    "Rank files that the exporter is skipping: damaged, newer (in format) or unreadable.",
    labels=("reason",),
)
LOG_FILES = Metric(
    "otel_train.log.files", GAUGE, "Logs that are followed: read, unrecognised so far, or skipped.", labels=("status",)
)
LOG_LINES = Metric(
    "otel_train.log.lines",
    COUNTER,
    "Lines, rows and events of logs: recognised, other, too_long or damaged.",
    labels=("outcome",),
)

# These describe the exporter, so they carry no run or rank.
EXPORTER_METRICS = (BUILD_INFO, FILES_SKIPPED, LOG_FILES, LOG_LINES)

METRICS: dict[str, Metric] = {m.name: m for m in list(globals().values()) if isinstance(m, Metric)}
