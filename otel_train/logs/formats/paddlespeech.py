"""PaddleSpeech's trainers, on the console and in worker_N.log."""

from otel_train.logs.formats.format import Format

FORMAT = Format(
    name="paddlespeech",
    lines=r"(reader|batch|step)_cost\b|^\W*Evaluate: ",
    rewrites={r"\bips[ ,](samples|sent\.)/sec\b": "ips"},
    settings={r"^n_epoch: (#)$": "total_epochs"},
    mirrored="without its time",
)
