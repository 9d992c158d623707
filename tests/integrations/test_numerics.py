"""Trainer, Lightning and distributed checkpoints, when they learn nothing or cannot save."""

import sys
import time

import pytest

from otel_train.model.places import place_of
from otel_train.store.viewing import view_of

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="the pinned frameworks need Python 3.11")

# Each part is a run of its own in one process, since importing the frameworks takes longer than the training.
SCRIPT = """
    import contextlib, resource, torch, transformers, lightning.pytorch as pl
    import torch.distributed.checkpoint as dcp
    from otel_train.integrations import lightning as for_lightning, transformers as for_trainer
    from otel_train import Run

    with Run("trainer") as run, contextlib.suppress(OSError):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=2, n_head=1))
        layer = model.transformer.h[1].mlp.c_fc
        layer.register_forward_hook(lambda _, x, y: y.log() if trainer.state.global_step == 11 else y)
        os.makedirs("out/checkpoint-12/trainer_state.json")
        settings = transformers.TrainingArguments("out", max_steps=12, learning_rate=0, report_to=[], use_cpu=True)
        rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (16, 8))]
        trainer = transformers.Trainer(model, settings, train_dataset=rows, callbacks=[for_trainer.RunCallback(run)])
        trainer.train()

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.first, self.last = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)
        def training_step(self, batch, index):
            loss = self.last(self.first(batch)).square().mean()
            return loss if index < 15 else None
        def on_train_epoch_end(self):
            with contextlib.suppress(OSError):
                self.trainer.save_checkpoint("/dev/null/last.ckpt")
        def configure_optimizers(self):
            return torch.optim.SGD([{"params": self.first.parameters(), "lr": 0}, {"params": self.last.parameters()}])
    options = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu", "max_epochs": 1}
    trainer = pl.Trainer(callbacks=[for_lightning.RunCallback(name="lightning")], **options)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(30, 4)))

    with Run("distributed") as run, contextlib.suppress(dcp.CheckpointException), run.stage("checkpointing"):
        dcp.save({"weights": torch.ones(1)}, checkpoint_id="/dev/null/folder")
"""


def test_the_frameworks_give_the_same_evidence_as_a_plain_loop(processes, scanner):
    job = processes.python(SCRIPT)
    job.finish()

    views = {rank.attempt.key.run: view_of(rank, time.time()) for rank in scanner.scan().ranks}
    saves = {name: view.evidence.failed_saves for name, view in views.items()}
    assert "otel_train:" not in job.log
    assert {name: (failed.in_a_row, failed.last.type) for name, failed in saves.items()} == {
        "trainer": (1, "IsADirectoryError"),
        "lightning": (1, "FileExistsError"),
        "distributed": (1, "NotADirectoryError"),
    }
    assert place_of(saves["lightning"].last.stack).endswith("in on_train_epoch_end")
    assert views["trainer"].evidence.nan_origin[1:4] == ("layer", "transformer.h.1.mlp", "log")
    assert views["trainer"].idle_steps == {"zero_rate": 12}
    assert views["lightning"].idle_steps == {"untrained_batch": 14}
    assert views["lightning"].learning_rate == 0.001
