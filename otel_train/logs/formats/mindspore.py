"""MindSpore's monitors and its model zoo's callbacks."""

from otel_train.logs.formats.format import Format

FORMAT = Format(
    name="mindspore",
    lines=r"\bloss is \W*#|\boutputs are |per step time|Result metrics for",
    # A training cell returns the loss, then its overflow flag and loss scale.
    rewrites={
        r"\boutputs are \(?": "loss is ",
        r"\bcurrent epoch percent: #": "",
        r"Result metrics for": "eval",
        r"(per step time: #)(?! ?[a-z])": r"\1 ms",
        r"\bloss(: #, epoch time)": r"epoch_loss\1",
    },
)
