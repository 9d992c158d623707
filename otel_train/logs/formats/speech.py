"""icefall and WeNet, which print a rank or an epoch with no key."""

from otel_train.logs.formats.format import Format

ICEFALL = Format(
    name="icefall",
    lines=r"\btot_loss\[|\] \(#/#\) (Epoch #, |Maximum memory)",
    rewrites={
        r"\] \((#)/#\) ": r"] rank: \1, ",
        # These are running means under the same names as the batch's own figures.
        r"\btot_loss\[loss=(-?#)[^\]]{0,400}\]": r"tot_loss=\1",
        r"\bover # frames": "",
        r"Maximum memory allocated so far is": "gpu_peak:",
    },
    keys={"tot_loss": "tot_loss"},
)

WENET = Format(
    name="wenet",
    lines=r"\b(TRAIN|CV)\b.{0,60}\bBatch #/# loss .{0,400} rank #",
    rewrites={r"\bBatch (#)/(#) ": r", epoch: \1, batch: \2, "},
    first_epoch=0,
)
