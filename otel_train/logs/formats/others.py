"""Formats that differ from the general one in a detail or two."""

from otel_train.logs.formats.format import Format
from otel_train.model import roles as role

HUGGING_FACE = Format(
    name="hugging-face",
    lines=r"^(?=.*'epoch': ).*?'\w{0,80}(loss|runtime)': ",
    # The closing line's loss and rates are means over the whole run.
    rewrites={r"\{'train_runtime'.*": ""},
    finished=r"\{'train_runtime': ",
    steps_in_bar=True,
    steps_span_epochs=True,
)

# Printed samples can hold any words. wandb's closing summary repeats old figures, even after a failure.
NO_TRAINING = Format(
    name="no-training",
    lines=r"^wandb: |^\W{0,3}(?i:prompt|response|completion|question|answer|ground.truth)[\]:]+ *[A-Za-z<]",
    rewrites={r".+": ""},
)

MARIAN = Format(
    name="marian",
    lines=r"\bEp\. # : Up\. # : ",
    rewrites={r" : (?=-?#)": ": ", " : ": ", ", r"\bEp\.": "epoch", r"\bUp\.": "step", r"\bL\.r\.": "lr"},
)

TORCHTITAN = Format(
    name="torchtitan",
    lines=r"\bmemory: +#GiB\(#%\)",
    keys={"memory": role.GPU_CACHE_PEAK},
    settings={r"\btotal steps (#) \(warmup": role.TOTAL_STEPS},
    placeholder_loss=-1.0,  # on all pipeline stages but the last
)

KERAS = Format(
    name="keras",
    lines=r"^ *#/(#|Unknown) (- #s |[━\[]|.{0,40}/step)",
    rewrites={r"^ *(#/#|#)(/Unknown)? (━+|\[[=>.]*\])?": r"batch: \1, ", r"ETA: \S+": ""},
    finished=r"^Epoch #: early stopping",
    first_epoch=1,
    redraws=True,
    headed_epochs=True,
)
