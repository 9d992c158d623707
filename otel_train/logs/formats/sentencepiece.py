"""SentencePiece's unigram and BPE trainers."""

from otel_train.logs.formats.format import Format
from otel_train.model import roles as role

FORMAT = Format(
    name="sentencepiece",
    lines=r"\bEM sub_iter=|\b(Added|Merged): freq=|Completed # merge steps",
    # A piece is text from the corpus, and can be anything.
    rewrites={
        r"\bpiece=(?!#$).*|(?<= )piece=.*": "",
        r"(freq=# )size=": r"\1merges=",
        r"Completed (#) merge steps": r"merges=\1",
    },
    keys={"obj": role.LOSS, "size": "candidate_pieces", "merges": role.DONE},
    settings={r"^  vocab_size: (#)$": role.TOTAL},
    finished=r"\bSaving vocabs: ",
)
