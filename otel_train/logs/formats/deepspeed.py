"""DeepSpeed's engine and timer."""

from otel_train.logs.formats.format import Format

FORMAT = Format(
    name="deepspeed",
    lines=r"SamplesPerSec=|\bstep=#, skipped=",
    rewrites={r"(#)/(#), (?=(RunningAvg)?SamplesPerSec)": r"epoch=\1, step=\2, ", r"(#)/(?=[a-z])": r"\1, "},
)
