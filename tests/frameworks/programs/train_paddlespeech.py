"""PaddleSpeech's own punctuation recipe, `text/exps/ernie_linear/train.py`, on generated text.

An embedding stands in for PaddleNLP's ERNIE. Each rank appends what the recipe reports to `truth-RANK.jsonl`.
"""

import argparse
import json
import random
import sys
import types
from pathlib import Path

import paddle
import paddlespeech

parser = argparse.ArgumentParser()
parser.add_argument("--fault", choices=["nan", "error", "eval_error", "interrupt"])
parser.add_argument("--extension", type=json.loads, help="Add RunExtension, with these arguments.")
parser.add_argument("--catch", action="store_true", help="Survive an exception and exit with 0.")
ARGUMENTS = parser.parse_args()
RANK = paddle.distributed.get_rank()
FAULTY_STEP = 7


class TinyErnie(paddle.nn.Layer):
    def __init__(self, num_labels):
        super().__init__()
        self.num_labels, self.steps = num_labels, 0
        self.embedding = paddle.nn.Embedding(32, num_labels)

    @classmethod
    def from_pretrained(cls, _, num_labels):
        return cls(num_labels)

    def forward(self, ids, **_):
        self.steps += self.training
        if ARGUMENTS.fault == "eval_error" and not self.training:
            raise RuntimeError("the dev set is broken")
        if self.training and self.steps == FAULTY_STEP:
            if ARGUMENTS.fault == "error":
                raise MemoryError("Out of memory error on GPU 0.")
            if ARGUMENTS.fault == "interrupt":
                raise KeyboardInterrupt
            if ARGUMENTS.fault == "nan":
                return self.embedding(ids) * float("nan")
        return self.embedding(ids)


def provide(name, **attributes):
    sys.modules[name] = types.ModuleType(name)
    vars(sys.modules[name]).update(attributes)


def import_recipe():
    provide("paddlenlp")
    provide("paddlenlp.transformers", ErnieForTokenClassification=TinyErnie, ErnieTokenizer=None)
    # The __init__ of each of these imports every model, and with them gigabytes of audio libraries.
    for package in ("t2s", "t2s.datasets", "t2s.training", "t2s.utils", "text.models"):
        provide(f"paddlespeech.{package}", __path__=[str(Path(paddlespeech.__path__[0], *package.split(".")))])
    from paddlespeech.text.exps.ernie_linear import train

    return train


def write_config(folder):
    folder.mkdir()
    generator = random.Random(RANK)
    words = [f"w{number}" for number in range(20)]
    (folder / "vocab").write_text("\n".join(words))
    (folder / "punc").write_text(",\n.")
    # 5 batches of 4 sequences of 10 words, and 3 batches.
    for name, count in (("train", 205), ("dev", 125)):
        text = (word + {"1": " ,", "2": " ."}.get(word[-1], "") for word in generator.choices(words, k=count))
        (folder / name).write_text(" ".join(text))
    config = {
        "dataset_type": "Punc",
        "train_path": f"{folder}/train",
        "dev_path": f"{folder}/dev",
        "data_params": {"vocab_path": f"{folder}/vocab", "punc_path": f"{folder}/punc", "seq_len": 10},
        "model_type": "ErnieLinear",
        "model": {"num_classes": 3},
        "scheduler_params": {"learning_rate": 0.05, "gamma": 0.99},
        "optimizer_params": {"weight_decay": 0.001},
        "batch_size": 4,
        "num_workers": 0,
        "max_epoch": 3,
        "num_snapshots": 2,
        "seed": 1,
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    return folder / "config.yaml"


def record_truth(module):
    report = module.report

    def recording_report(name, value):
        with open(f"truth-{RANK}.jsonl", "a") as file:
            print(json.dumps({"name": name, "value": value}), file=file)
        report(name, value)

    module.report = recording_report


def add_extension(trainer_class):
    from paddlespeech.t2s.training.reporter import report

    from otel_train.integrations.paddlespeech import RunExtension

    run = trainer_class.run

    def report_more(_):
        report("train/a tensor", paddle.to_tensor(2.5))
        report("weighted", (0.25, 8))
        report("train/remark", "not a number")

    def extended_run(trainer):
        # VisualDL, which comes before, takes nothing but plain numbers.
        trainer.extend(report_more, priority=0)
        trainer.extend(RunExtension(**ARGUMENTS.extension))
        run(trainer)

    trainer_class.run = extended_run


if __name__ == "__main__":
    recipe = import_recipe()
    record_truth(sys.modules[recipe.ErnieLinearUpdater.__module__])
    if ARGUMENTS.extension is not None:
        add_extension(recipe.Trainer)
    sys.argv[1:] = [f"--config={write_config(Path(f'data-{RANK}'))}", "--output-dir=exp", "--ngpu=0"]
    try:
        recipe.main()
    except BaseException:
        if not ARGUMENTS.catch:
            raise
