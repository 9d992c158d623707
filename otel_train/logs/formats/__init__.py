"""The formats that need more than the general reader. A line belongs to the first that claims it."""

from otel_train.logs.formats import (
    deepspeed,
    funasr,
    megatron,
    mindspore,
    opennmt,
    others,
    paddlespeech,
    sentencepiece,
    speech,
    vision,
)

FORMATS = (
    others.NO_TRAINING,
    *(sentencepiece.FORMAT, funasr.FORMAT, funasr.ESPNET, paddlespeech.FORMAT, opennmt.FORMAT, megatron.FORMAT),
    *(deepspeed.FORMAT, mindspore.FORMAT, others.HUGGING_FACE, others.TORCHTITAN, others.KERAS),
    *(others.MARIAN, speech.ICEFALL, speech.WENET, vision.METRIC_LOGGER, vision.ULTRALYTICS),
)
