"""OpenNMT-tf."""

from otel_train.logs import record as role
from otel_train.logs.formats.format import Format

FORMAT = Format(
    name="opennmt-tf",
    lines=r"\bStep = # ;|Evaluation result for step",
    rewrites={r"tokens/s = # \((#) source, (#) target\)": r"source tokens/s = \1, target tokens/s = \2"},
    settings={r"^  max_step: (#)$": role.TOTAL_STEPS},
    finished=r"Early stopping conditions are met|Saving averaged checkpoint",
)
