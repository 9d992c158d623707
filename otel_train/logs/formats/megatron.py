"""Megatron-LM and its forks."""

from otel_train.logs.formats.format import Format
from otel_train.model import roles as role

FORMAT = Format(
    name="megatron",
    lines=r"\biteration +#/ *# \||\bloss at (iteration|the end)\b|memory \(MB\) \|",
    rewrites={
        r"\(?after # iterations\)? memory \(MB\)": "",
        r"((?:allocated|reserved|cached): #)": r"\1 MB",
        r"\bvalidation loss at .{0,60}\btest (set|data)\b": "test",
    },
    keys={
        "allocated": role.GPU_USAGE,
        "max_allocated": role.GPU_PEAK,
        "reserved": role.GPU_CACHE,
        "cached": role.GPU_CACHE,
        "max_reserved": role.GPU_CACHE_PEAK,
        "max_cached": role.GPU_CACHE_PEAK,
        "number_of_nan_iterations": role.NAN_STEPS,
    },
    finished=r"\[after training is done\]|\[exiting program (at|after)",
    steps_span_epochs=True,
    lone_losses=False,
)
