"""Ultralytics, and the MetricLogger that DINOv2, DETR, MAE and others took from torchvision."""

from otel_train.logs.formats.format import Format
from otel_train.model import roles as role

METRIC_LOGGER = Format(
    name="metric-logger",
    lines=r"\[ *#/ *#\]  eta: ",
    rewrites={r"(?<=[A-Za-z]):? {1,9}\[ *(#/ *#)\]  eta": r", step: \1, eta", r"(max mem: #)(?! ?[A-Z])": r"\1 MB"},
    keys={"time": role.STEP_TIME},
)

ULTRALYTICS = Format(
    name="ultralytics",
    # This is a row of its table, with the header's names.
    lines=r"^Epoch: #/#, GPU_mem: ",
    rewrites={r": +#% [━╸─]+ (#/#)": r", batch: \1, "},
    keys={"gpu_mem": role.GPU_CACHE},
    finished=r"^# epochs completed in ",
    redraws=True,
)
