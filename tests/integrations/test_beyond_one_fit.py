"""What trainers do besides one training, under the launcher: `test`, folds, trials, and Fabric's `save`."""

import sys

import pytest

from tests.support.system import in_namespaces

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="the pinned frameworks need Python 3.11")

MODULE = """
    import torch, lightning as pl
    class Module(pl.LightningModule):
        def __init__(self, loss=2.0):
            super().__init__()
            self.layer, self.loss = torch.nn.Linear(4, 1), loss
        def training_step(self, batch, index):
            return self.layer(batch).mean() * 0 + self.loss
        def validation_step(self, batch, index):
            self.log("val_loss", 0.5)
        def test_step(self, batch, index):
            self.log_dict({"test_loss": self.loss / 8, "accuracy": 0.75})
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)
    loader = torch.utils.data.DataLoader(torch.randn(24, 4), 2)
    def make_trainer(**options):
        return pl.Trainer(
            max_epochs=1, accelerator="cpu", logger=False, enable_progress_bar=False, enable_checkpointing=False,
            **options
        )
"""


def test_the_processes_that_are_started_for_test_go_on_with_the_ranks_that_trained(processes, scrape):
    # ddp_fork has the launcher of ddp_spawn, and spares each process the import of Lightning.
    script = processes.unmodified(f"""{MODULE}
    trainer, module = make_trainer(devices=2, strategy="ddp_fork"), Module()
    trainer.validate(module, loader)
    trainer.fit(module, loader, loader)
    trainer.test(module, loader)
    make_trainer(devices=1).test(Module(4.0), loader)
    """)
    launcher = (sys.executable, "-m", "otel_train", "run", "--run-id=1", "--", sys.executable, script)
    job = processes.start(*in_namespaces("ip link set lo up", "--net"), *launcher, env={"GLOO_SOCKET_IFNAME": "lo"})
    job.finish()

    metrics = scrape()
    assert "otel_train:" not in job.log
    assert metrics.by("rank", "training_restarts_total") == {"0": 0, "1": 0}
    assert metrics.by("rank", "training_step") == {"0": 6, "1": 6}
    assert metrics.by("phase", "training_loss", rank=1) == {"train": 2, "eval": 0.5, "test": 0.25}
    assert metrics.by("phase", "training_loss", rank=0) == {"train": 2, "eval": 0.5, "test": 0.5}
    assert metrics.by("rank", "training_value", phase="test", name="accuracy") == {"0": 0.75, "1": 0.75}
    assert metrics.by("rank", "training_progress_ratio") == {"0": 1, "1": 1}
    assert {(metrics.state(rank=rank), metrics.stage(rank=rank)) for rank in (0, 1)} == {("complete", "finishing")}


def test_each_fold_has_a_run_with_its_own_steps_and_test(processes, scrape):
    processes.launch(f"""{MODULE}
    for loss in (2.0, 4.0):
        trainer, module = make_trainer(), Module(loss)
        trainer.fit(module, loader)
        (trainer if loss == 2 else make_trainer()).test(module, loader)
    """).finish()

    metrics = scrape()
    runs = metrics.by("run_id", "training_steps_total", phase="train")
    losses = [metrics.by("phase", "training_loss", run_id=run) for run in sorted(runs)]
    assert (list(runs.values()), losses) == ([12, 12], [{"train": 2, "test": 0.25}, {"train": 4, "test": 0.5}])


def test_each_of_trainers_trials_has_a_run(processes, scrape):
    processes.launch("""
        import torch, transformers
        class Model(torch.nn.Linear):
            def forward(self, x):
                return {"loss": super().forward(x).mean() * 0 + 2}
        settings = transformers.TrainingArguments("out", max_steps=3, save_strategy="no", report_to=[], use_cpu=True)
        rows = [{"x": torch.ones(4)}] * 8
        trainer = transformers.Trainer(None, settings, train_dataset=rows, model_init=lambda: Model(4, 1))
        trainer.train()
        trainer.train()
    """).finish()

    assert list(scrape().by("run_id", "training_steps_total", phase="train").values()) == [3, 3]


def test_fabrics_save_is_a_checkpoint_and_its_failure_is_counted(processes, scrape):
    processes.launch("""
        import torch, lightning
        fabric, model = lightning.Fabric(accelerator="cpu"), torch.nn.Linear(4, 1)
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.01))
        fabric.backward(model(torch.ones(4)).sum())
        optimizer.step()
        fabric.save("saved.ckpt", {"model": model, "optimizer": optimizer})
        try:
            fabric.save(path="saved.ckpt/inside", state={"model": model})
        except OSError:
            pass
    """).finish()

    metrics = scrape()
    assert metrics.value("training_last_checkpoint_timestamp_seconds")
    assert (metrics.value("training_failed_saves"), metrics.stage()) == (1, "training")
