"""OpenNMT-tf, whose 1.x releases log through TensorFlow's Estimator."""

from otel_train.logs.formats.format import Format
from otel_train.model import roles as role

FORMAT = Format(
    name="opennmt-tf",
    lines=r"\bStep = # ;|Evaluation result for step|Saving dict for global step",
    rewrites={
        r"tokens/s = # \((#) source, (#) target\)": r"source tokens/s = \1, target tokens/s = \2",
        r"Saving dict for global step #:": "eval,",
    },
    settings={r"^  max_step: (#)$": role.TOTAL_STEPS},
    finished=r"Early stopping conditions are met|Saving averaged checkpoint|Loss for final step",
)
