"""Trains a SentencePiece model and encodes a corpus, with stages and progress."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from types import TracebackType
from typing import Any

import sentencepiece

from otel_train import catalog
from otel_train.integrations.adapter import Adapter
from otel_train.recording.run import Run

__all__ = ["Pipeline"]

READING, ENCODING = "reading", "encoding"

# Recording costs about as much as encoding one short sentence.
_SENTENCES_PER_REPORT = 100


class Pipeline(Adapter):
    """The steps of building a tokenizer, each as a stage.

    Args:
        run: Where to record; the caller ends it. By default the pipeline makes its own, which fails with an
            exception in one of its steps, and otherwise ends with the `with` block or the process.
        options: `Run`'s arguments.
    """

    def __init__(self, run: Run | None = None, **options: Any) -> None:
        super().__init__(run, options)

    def train(self, *, total_sentences: int | None = None, **options: Any) -> None:
        """Call `SentencePieceTrainer.train(**options)`.

        A `sentence_iterator` may be any iterable, and is read in a stage of its own. `total_sentences` is its
        length, for one that has no `len()`.
        """
        errors: list[BaseException] = []
        with self._step():
            if (sentences := options.get("sentence_iterator")) is None:
                self.run.stage(catalog.TRAINING)
            else:
                self.run.stage(READING)
                total = _total(sentences, total_sentences)
                options["sentence_iterator"] = self._read(sentences, total, _reading_limit(options), errors)
            try:
                sentencepiece.SentencePieceTrainer.train(**options)
            finally:
                # SentencePiece hides the reader's error behind its own, which would turn an OOM into an exception.
                if errors:
                    raise errors[0]

    def encode(
        self, processor: Any, sentences: Iterable[str], *, total_sentences: int | None = None, **options: Any
    ) -> Iterator[Any]:
        """Yield `processor.encode(sentence, **options)` for each sentence."""
        with self._step():
            self.run.stage(ENCODING)
            total, count, tokens = _total(sentences, total_sentences), 0, 0
            self.run.progress(0, total)

            def report() -> None:
                self.run.progress(count, total)
                self.run.log({"encoded_sentences": count, "encoded_tokens": tokens})

            for sentence in sentences:
                encoded = processor.encode(sentence, **options)
                count += 1
                tokens += len(getattr(encoded, "pieces", encoded))
                if count % _SENTENCES_PER_REPORT == 0:
                    report()
                yield encoded
            report()

    def __enter__(self) -> Pipeline:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._end(error)

    @contextmanager
    def _step(self) -> Iterator[None]:
        self._begin()
        try:
            yield
        except GeneratorExit:
            # The caller stopped reading, which says nothing about how the run ends.
            raise
        except BaseException as error:
            self._end(error)
            raise

    def _read(
        self, sentences: Iterable[Any], total: int | None, limit: int | None, errors: list[BaseException]
    ) -> Iterator[Any]:
        count = 0
        self.run.progress(0, total)
        try:
            for count, sentence in enumerate(sentences, 1):
                if count == limit:
                    self._start_training(count)
                elif count % _SENTENCES_PER_REPORT == 0 and (limit is None or count < limit):
                    self.run.progress(count, total)
                yield sentence
        except GeneratorExit:
            raise
        except BaseException as error:
            errors.append(error)
            # Now, since some versions first train on what they have, which can take hours.
            self._end(error)
            raise
        self._start_training(count)

    def _start_training(self, sentences: int) -> None:
        self.run.log({"sentences_read": sentences})
        self.run.stage(catalog.TRAINING)


def _total(sentences: Iterable[Any], given: int | None) -> int | None:
    if given is not None or not isinstance(sentences, Sized):
        return given
    try:
        return len(sentences)
    except TypeError:  # as from tqdm around a generator
        return None


def _reading_limit(options: dict[str, Any]) -> int | None:
    """Where a trainer that does not sample stops reading, which it does without a sign."""
    size, shuffles = str(options.get("input_sentence_size")), str(options.get("shuffle_input_sentence"))
    return (int(size) or None) if size.isdecimal() and shuffles.lower() in ("false", "0") else None
