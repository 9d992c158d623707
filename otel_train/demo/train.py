"""An ordinary DDP training loop, recorded with `Run`."""

from __future__ import annotations

import argparse
import json
import math
import os
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from otel_train import Run
from otel_train.demo.faults import Fault
from otel_train.demo.job import FAULTS, FAULTY_RANK
from otel_train.demo.model import TinyTransformer, load_text, random_batches

PEAK_LEARNING_RATE = 5e-3
EVALUATE_EVERY = 100
EVALUATION_BATCHES = 8


def train(run: Run, steps: int, device: torch.device, fault: Fault) -> dict[str, float]:
    """Returns the loop's own last values."""
    rank = distributed.get_rank()
    torch.manual_seed(0)
    model = DistributedDataParallel(TinyTransformer().to(device))
    optimizer = torch.optim.AdamW(model.parameters())
    training_text, held_out_text = load_text()
    loader = fault.in_data(random_batches(training_text, steps, rank, device))
    tokens = 0

    for step, (inputs, targets) in enumerate(run.batches(loader), 1):
        lr = PEAK_LEARNING_RATE * min(step / 20, 0.55 + 0.45 * math.cos(math.pi * step / steps))
        optimizer.param_groups[0]["lr"] = lr
        optimizer.zero_grad()
        loss = fault.in_loss(_loss(model(inputs), targets), step)
        torch.autograd.backward(loss)
        grad_norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        tokens += inputs.numel()
        epoch = tokens * distributed.get_world_size() / len(training_text)
        run.step(loss, lr=lr, epoch=epoch, tokens=inputs.numel(), samples=len(inputs), grad_norm=grad_norm)

        if step % EVALUATE_EVERY == 0 or step == steps:
            with run.stage("evaluating"):
                evaluation = _evaluate(run, model.module, held_out_text, device)
            with run.stage("checkpointing"), tempfile.TemporaryFile() as checkpoint:
                torch.save(model.module.state_dict(), checkpoint)

    last = {"step": step, "loss": loss.item(), "lr": lr, "grad_norm": grad_norm.item(), "tokens": tokens}
    return {**last, **{name: value.item() for name, value in evaluation.items()}}


@torch.no_grad()
def _evaluate(run: Run, model: nn.Module, text: Tensor, device: torch.device) -> dict[str, Tensor]:
    accuracies = []
    for inputs, targets in random_batches(text, EVALUATION_BATCHES, distributed.get_rank(), device):
        logits = model(inputs)
        loss = _loss(logits, targets)
        accuracies.append((logits.argmax(-1) == targets).float().mean())
        run.step(loss, tokens=inputs.numel(), samples=len(inputs))
        run.progress(len(accuracies), EVALUATION_BATCHES)
    accuracy = torch.stack(accuracies).mean()
    run.log({"accuracy": accuracy})
    return {"eval_loss": loss, "accuracy": accuracy}


def _loss(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def _join_process_group() -> torch.device:
    if not torch.cuda.is_available():
        distributed.init_process_group("gloo")
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
    torch.cuda.set_device(device)
    # NCCL refuses two ranks on one GPU.
    distributed.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    return device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--results", type=Path)
    parser.add_argument("--fault", choices=FAULTS)
    parser.add_argument("--fault-step", type=int, default=1)
    arguments = parser.parse_args()
    rank = int(os.environ["RANK"])

    def save(name: str, result: object) -> None:
        if arguments.results:
            arguments.results.mkdir(parents=True, exist_ok=True)
            (arguments.results / f"{name}.json").write_text(json.dumps(result))

    kind = arguments.fault if rank == FAULTY_RANK else None
    fault = Fault(kind, arguments.fault_step, on_strike=lambda: save("fault", {"time": time.time()}))
    with Run("demo", total_steps=arguments.steps) as run:
        save(f"rank{rank}", train(run, arguments.steps, _join_process_group(), fault))
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
