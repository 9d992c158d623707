"""SentencePiece in both its log formats: followed through its log, and with the helper."""

import random
import re
import textwrap

import pytest

from tests.frameworks.support import eventually, failures, program, total

SENTENCES = 1050
PRELUDE = """
import sentencepiece
from otel_train.integrations.sentencepiece import Pipeline
OPTIONS = dict(model_prefix="tok", vocab_size=200, num_threads=1)
corpus = open("corpus.txt").read().splitlines()
"""


@pytest.fixture(params=["0.2.1", "0.2.3"])
def script(request, processes, tmp_path):
    """The command that runs some code beside a corpus."""
    generator = random.Random(1)
    syllables = [consonant + vowel for consonant in "bdgklmnprst" for vowel in "aeiou"]
    words = ["".join(generator.choices(syllables, k=generator.randint(1, 4))) for _ in range(600)]
    sentences = (" ".join(generator.choices(words, k=8)) for _ in range(SENTENCES))
    (tmp_path / "corpus.txt").write_text("\n".join(sentences) + "\n")
    python = program(f"sentencepiece-{request.param}")
    return lambda code: (python, processes.script(PRELUDE + textwrap.dedent(code)))


def test_the_em_objective_is_the_loss(follow, job, script):
    exporter = follow("console.log")
    console = job(*script("sentencepiece.SentencePieceTrainer.train(input='corpus.txt', **OPTIONS)"))
    size, objective = re.findall(r"EM sub_iter=\d+ size=(\d+) obj=(\S+)", console)[-1]

    def check(metrics):
        assert metrics.value("training_loss", phase="train") == float(objective)
        assert metrics.value("training_value", name="candidate_pieces") == int(size)
        assert total(metrics, "training_nonfinite_losses_total") == total(metrics, "training_failures_total") == 0

    eventually(exporter, check)


def test_bpe_has_merges_and_no_loss(follow, job, script):
    exporter = follow("console.log")
    console = job(*script("sentencepiece.SentencePieceTrainer.train(input='corpus.txt', model_type='bpe', **OPTIONS)"))
    merges = int(re.findall(r"(?:Added: freq=\d+ size=|Completed )(\d+)", console)[-1])

    def check(metrics):
        assert (metrics.state(run="real"), metrics.value("training_value", name="merges")) == ("complete", merges)
        assert (metrics.select("training_loss"), failures(metrics)) == ([], {})

    eventually(exporter, check)


def test_a_vocabulary_that_is_too_large_is_a_failure_in_the_log(follow, job, script):
    exporter = follow("console.log")
    code = "sentencepiece.SentencePieceTrainer.train(input='corpus.txt', model_prefix='tok', vocab_size=90000)"
    job(*script(code), fails=True)

    def check(metrics):
        assert (metrics.state(), failures(metrics)) == ("failed", {"exception": 1})

    eventually(exporter, check)


def test_the_helper_shows_each_stage_and_its_progress(processes, scrape, script):
    code = """
        def pausing():
            for number, sentence in enumerate(corpus):
                if number == 550:
                    pause()
                yield sentence

        with Pipeline(name="tokenizer") as pipeline:
            pipeline.train(sentence_iterator=pausing(), total_sentences=len(corpus), **OPTIONS)
            pause()
            processor = sentencepiece.SentencePieceProcessor(model_file="tok.model")
            encoded = list(pipeline.encode(processor, pausing()))
            assert encoded == processor.encode(corpus) == list(pipeline.encode(processor, corpus))
            pause(sum(map(len, encoded)))
    """
    process = processes.start(*script(code))

    seen = []
    for _ in range(4):
        line, metrics = process.line(), scrape()
        seen.append((metrics.stage(), metrics.value("training_stage_progress_ratio")))
        process.go_on()
    process.finish()

    assert seen == [("reading", 500 / SENTENCES), ("training", None), ("encoding", None), ("encoding", 1)]
    counts = {"sentences_read": SENTENCES, "encoded_sentences": SENTENCES, "encoded_tokens": int(line)}
    assert metrics.by("name", "training_value") == counts
    assert scrape().state(run="tokenizer") == "complete"


def test_the_helper_trains_the_same_model(job, scrape, script, tmp_path):
    code = """
        options = dict(OPTIONS, input_sentence_size=500, shuffle_input_sentence=False)
        sentencepiece.SentencePieceTrainer.train(input="corpus.txt", **{**options, "model_prefix": "plain"})
        Pipeline().train(sentence_iterator=corpus, **options)
    """
    job(*script(code))

    assert (tmp_path / "tok.vocab").read_text() == (tmp_path / "plain.vocab").read_text()
    assert (scrape().stage(), scrape().state()) == ("training", "complete")


@pytest.mark.parametrize(
    ("call", "error", "stage", "reason"),
    [
        ("train(input='corpus.txt', model_prefix='tok', vocab_size=90000)", "RuntimeError", "training", "exception"),
        ("train(sentence_iterator=breaking(), **OPTIONS)", "MemoryError", "reading", "oom"),
    ],
    ids=["trainer", "reader"],
)
def test_an_error_fails_the_rank_even_if_the_script_catches_it(job, scrape, script, call, error, stage, reason):
    code = f"""
        def breaking():
            yield from corpus
            raise MemoryError

        with Pipeline() as pipeline:
            try:
                pipeline.{call}
            except {error}:
                pass
    """
    job(*script(code))

    metrics = scrape()
    assert (metrics.state(), metrics.stage(), failures(metrics)) == ("failed", stage, {reason: 1})


def test_an_error_in_the_loop_over_encoded_sentences_fails_the_rank(job, scrape, script):
    code = """
        pipeline = Pipeline()
        pipeline.train(input="corpus.txt", **OPTIONS)
        for _ in pipeline.encode(sentencepiece.SentencePieceProcessor(model_file="tok.model"), corpus):
            raise OSError("No space left on device")
    """
    job(*script(code), fails=True)

    assert (scrape().state(), scrape().stage()) == ("failed", "encoding")
