"""OpenNMT-tf's own command line, unmodified."""

import json
import random
import re

from tests.frameworks.support import PROGRAMS, eventually, program, total

WORDS = [f"w{number}" for number in range(12)]


def write_config(folder):
    generator = random.Random(1)
    for name, count in (("train", 500), ("dev", 20)):
        text = "".join(" ".join(generator.choices(WORDS, k=generator.randint(4, 7))) + "\n" for _ in range(count))
        (folder / f"{name}.txt").write_text(text)
    (folder / "vocab.txt").write_text("\n".join(["<blank>", "<s>", "</s>", *WORDS]) + "\n")
    config = {
        "model_dir": "run",
        "data": {
            **dict.fromkeys(("train_features_file", "train_labels_file"), "train.txt"),
            **dict.fromkeys(("eval_features_file", "eval_labels_file"), "dev.txt"),
            **dict.fromkeys(("source_vocabulary", "target_vocabulary"), "vocab.txt"),
        },
        "params": {"optimizer": "Adam", "learning_rate": 0.01, "maximum_decoding_length": 10},
        "train": {"batch_size": 16, "max_step": 100, "save_summary_steps": 10, "sample_buffer_size": 0},
        "eval": {"steps": 50, "scorers": "bleu"},
    }
    (folder / "config.yml").write_text(json.dumps(config))


def numbers_in_last(pattern, console):
    return [float(text) for text in re.findall(pattern.replace("#", r"([\d.]+)"), console)[-1]]


def test_steps_rates_and_scores_are_as_printed(follow, job, tmp_path):
    write_config(tmp_path)
    exporter = follow("console.log")
    onmt_main = program("opennmt", "onmt-main")
    console = job(onmt_main, "--model", PROGRAMS / "tiny_transformer.py", "--config=config.yml", "train", "--with_eval")

    step, steps_per_second, source, target, learning_rate, loss = numbers_in_last(
        r"Step = # ; steps/s = #, tokens/s = \d+ \(# source, # target\) ; Learning rate = # ; Loss = #", console
    )
    eval_loss, perplexity, bleu = numbers_in_last("for step 100: loss = # ; perplexity = # ; bleu = #", console)

    def check(metrics):
        assert metrics.state() == "complete"
        assert metrics.value("training_step") == step == 100
        assert metrics.value("training_learning_rate") == learning_rate == 0.01
        assert metrics.by("phase", "training_loss") == {"train": loss, "eval": eval_loss}
        assert metrics.value("training_steps_per_second", phase="train") == steps_per_second
        assert metrics.by("stream", "training_tokens_per_second") == {"source": source, "target": target}
        assert metrics.by("name", "training_value", phase="eval") == {"perplexity": perplexity, "bleu": bleu}
        assert total(metrics, "training_nonfinite_losses_total") == total(metrics, "training_failures_total") == 0

    eventually(exporter, check)
