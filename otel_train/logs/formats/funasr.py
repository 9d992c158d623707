"""FunASR's trainer.py and trainer_ds.py, and the ESPnet trainer of its 0.x releases."""

from otel_train.logs.formats.format import Format
from otel_train.model import roles as role

FORMAT = Format(
    name="funasr",
    lines=r"\bloss_avg_rank\b",
    rewrites={r"\('([^'()]{1,200})', ": r"(\1: "},
    keys={
        "loss_avg_rank": role.LOSS,
        "total_time": role.STEP_TIME,
        "usage": role.GPU_USAGE,
        "peak": role.GPU_PEAK,
        "cache": role.GPU_CACHE,
        "cache_peak": role.GPU_CACHE_PEAK,
    },
    finished=r"^average_checkpoints: \[",
    epoch_ended=r"time_escaped_epoch: (?!.*data_slices)",
    first_epoch=0,
    mirrored="with its time",
)

ESPNET = Format(
    name="espnet",
    lines=r"#epoch(:\w+:| results:)",
    rewrites={
        r"(#)epoch:(\w+):#-(#)batch:": r"\2, epoch: \1, batch: \3, ",
        r"^\[[\w.-]{1,80}:(#)/#\]": r"rank: \1,",
        r"(#)num_updates:": r"step: \1,",
        # The epoch's training figures are means of those printed before.
        r"#epoch results:.{0,5000}?(\[valid\]|$)": r"\1",
    },
    keys={"train_time": role.STEP_TIME},
    finished=r"The training was finished at",
    mirrored="with its time",
)
