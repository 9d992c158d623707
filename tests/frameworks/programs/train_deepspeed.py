"""Trains a tiny model with DeepSpeed, alone or under a trainer, and writes its own figures to figures.json."""

import hashlib
import json
import math
import os
import sys
from unittest import mock

import deepspeed
import torch
from torch.utils.data import DataLoader

# DeepSpeed would take a minute to compile this extension.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
os.environ["LOCAL_SIZE"] = "0"
# It refuses fp16 on a CPU with no instructions for it, where torch is only slower.
deepspeed.get_accelerator().is_fp16_supported = lambda: True
kind, options = sys.argv[1], json.loads(sys.argv[2])
torch.manual_seed(0)
config = {
    "train_micro_batch_size_per_gpu": 4,
    "zero_allow_untested_optimizer": True,
    "gradient_clipping": 100.0,
    **options.get("config", {}),
}
losses, rates = [], []
loader = DataLoader(torch.randn(48, 8), batch_size=4)


def make_model():
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1))


def make_optimizer(model):
    return torch.optim.SGD([{"params": layer.parameters()} for layer in model], lr=0.01, momentum=0.5)


def loss_of(model, batch):
    loss = model(batch.to(next(model.parameters()).dtype)).float().square().mean()
    losses.append(loss.item())
    return loss + math.nan if len(losses) == options.get("nan_at") else loss


def make_engine():
    model = make_model()
    optimizer = make_optimizer(model)
    return deepspeed.initialize(
        model=model,
        optimizer=optimizer,
        lr_scheduler=lambda given: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        config={**config, "gradient_accumulation_steps": 2},
    )[0]


def train(engine, critic=None):
    for batch in loader:
        rates.append(engine.get_lr()[0])
        engine.backward(loss_of(engine, batch))
        assert len(losses) != options.get("raise_at")
        engine.step()
        if critic:
            critic.backward(critic(batch).mean() * 0 + 7)
            critic.step()


def alone():
    engine = make_engine()
    if os.path.exists("saved"):
        engine.load_checkpoint("saved")
    train(engine, make_engine() if options.get("critic") else None)
    if options.get("again"):
        train(engine := make_engine())
    engine.eval()
    with torch.no_grad():
        for batch in DataLoader(torch.randn(20, 8), batch_size=4):
            engine(batch.to(next(engine.parameters()).dtype))
    engine.save_checkpoint("saved")
    return engine


def with_accelerate():
    from accelerate import Accelerator, DeepSpeedPlugin

    plugin = DeepSpeedPlugin(hf_ds_config={**config, "gradient_accumulation_steps": 2})
    accelerator, model = Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=2), make_model()
    engine, optimizer, batches = accelerator.prepare(model, make_optimizer(model), loader)
    for batch in batches:
        with accelerator.accumulate(engine):
            rates.append(optimizer.param_groups[0]["lr"])
            accelerator.backward(loss_of(engine, batch))
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_state("saved")
    return engine


def with_trainer():
    import transformers

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            rates.append(self.optimizer.param_groups[0]["lr"])
            return loss_of(model, inputs["input"])

    settings = transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        max_grad_norm=100.0,
        optim="sgd",
        report_to=[],
        deepspeed={**config, "gradient_accumulation_steps": 2},
    )
    trainer = Trainer(make_model(), settings, train_dataset=[{"input": row} for row in loader.dataset])
    trainer.train()
    return trainer.model_wrapped


def with_lightning():
    import lightning
    from lightning.pytorch.strategies import DeepSpeedStrategy, ParallelStrategy

    class OnTheCpu(DeepSpeedStrategy):
        """Lightning allows DeepSpeed only on CUDA, although the engine runs anywhere."""

        def setup_environment(self):
            self.set_world_ranks()
            ParallelStrategy.setup_environment(self)

        def determine_ddp_device_ids(self):
            return None

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = make_model()

        def training_step(self, batch, index):
            rates.append(0.01)
            return loss_of(self.layers, batch)

        def configure_optimizers(self):
            return make_optimizer(self.layers)

    trainer = lightning.Trainer(
        strategy=OnTheCpu(config=config), accelerator="cpu", max_epochs=1, accumulate_grad_batches=2, logger=False
    )
    # The strategy tells the engine its GPU's number, and has none.
    with mock.patch("lightning.pytorch.strategies.deepspeed.argparse", **{"Namespace.return_value": None}):
        trainer.fit(Module(), loader)
    return trainer.strategy.deepspeed_engine


deepspeed.init_distributed("gloo")
trained = globals()[kind]()
weights = b"".join(one.detach().float().numpy().tobytes() for one in trained.parameters())
figures = {
    "step": trained.global_steps,
    "loss phase=train": sum(losses[-2:]) / 2,
    "learning_rate": rates[-1],
    "gradient_norm": float(trained.get_global_grad_norm()),
}
# The launcher would export them if they were printed.
with open("figures.json", "w") as file:
    json.dump([figures, trained.skipped_steps, hashlib.sha256(weights).hexdigest()], file)
