"""FunASR's own `bin/train_ds.py` or `bin/train.py`, with a tiny model and generated data.

The CPU stands in for the GPU: placement does nothing, and the allocator reports the sizes in GPU_MEMORY_GIB.
Each rank appends the trainer's own variables to `truth-RANK.jsonl` whenever it logs.

    train_funasr.py {train_ds,train} {none,nan,oom} HYDRA_OVERRIDE...
"""

import importlib
import json
import os
import sys

import torch
from funasr.register import tables

ENTRY, FAULT = sys.argv.pop(1), sys.argv.pop(1)
RANK = int(os.environ.get("RANK", 0))
FAULTY_STEP = 7
GPU_MEMORY_GIB = {
    "memory_allocated": 1.5,
    "max_memory_allocated": 2.25,
    "memory_reserved": 3.0,
    "max_memory_reserved": 4.125,
}


@tables.register("model_classes", "Tiny")
class Tiny(torch.nn.Module):
    def __init__(self, **_):
        super().__init__()
        self.layer = torch.nn.Linear(8, 4)
        self.steps = 0

    def forward(self, speech, text):
        self.steps += self.training
        scores = self.layer(speech)
        loss = torch.nn.functional.cross_entropy(scores, text)
        if self.training and self.steps == FAULTY_STEP and RANK == 1:
            if FAULT == "oom":
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
            if FAULT == "nan":
                loss = loss * torch.nan
        stats = {"loss_ctc": loss.detach() * 2, "acc": (scores.argmax(1) == text).float().mean(), "loss": loss.detach()}
        return loss, stats, torch.tensor(len(text))


class Batches(list):
    def __init__(self, count, seed):
        speech = torch.randn(count, 16, 8, generator=torch.Generator().manual_seed(seed))
        super().__init__({"speech": batch, "text": batch[:, :4].argmax(1)} for batch in speech)
        self.batch_sampler = self

    def set_epoch(self, epoch):
        pass


@tables.register("dataloader_classes", "Tiny")
class Loader:
    data_split_num = 2

    def __init__(self, **_):
        pass

    def build_iter(self, epoch, data_split_i, **_):
        return Batches(5, 100 * RANK + 10 * epoch + data_split_i), Batches(3, 1000 + RANK)


def run_on_cpu(entry):
    torch.cuda.set_device = lambda _: None
    torch.nn.Module.cuda = lambda model, _: model
    for name, size in GPU_MEMORY_GIB.items():
        setattr(torch.cuda, name, lambda size=size: size * (RANK + 1) * 2**30)
    for module in (entry, sys.modules[entry.Trainer.__module__]):
        module.DDP = lambda model, **_: torch.nn.parallel.DistributedDataParallel(model)
    entry.Trainer.device = property(lambda _: "cpu", lambda *_: None)


def record_truth(trainer_class):
    log = trainer_class.log

    def recording_log(trainer, *arguments, tag, **options):
        given = arguments[0] if ENTRY == "train_ds" else {"epoch": arguments[0], **options}
        truth = {
            "tag": tag,
            "step": trainer.batch_total,
            **{name: float(given[name]) for name in ("epoch", "loss", "lr")},
            "loss_avg_slice": float(getattr(trainer, f"{tag}_loss_avg")),
            "acc_avg_slice": float(getattr(trainer, f"{tag}_acc_avg")),
            "stats": {name: float(value) for name, value in {**given["stats"], **given["speed_stats"]}.items()},
        }
        with open(f"truth-{RANK}.jsonl", "a") as file:
            print(json.dumps(truth), file=file)
        log(trainer, *arguments, tag=tag, **options)

    trainer_class.log = recording_log


if __name__ == "__main__":
    entry = importlib.import_module(f"funasr.bin.{ENTRY}")
    run_on_cpu(entry)
    record_truth(entry.Trainer)
    entry.main_hydra()
