"""A small DDP job for torchrun, which the deployment examples run. It fits a random linear function."""

import argparse

import torch
from torch import distributed

from otel_train import Run

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100_000)
steps = parser.parse_args().steps

with Run(total_steps=steps) as run:
    distributed.init_process_group("gloo")
    torch.manual_seed(0)
    truth = torch.randn(64, 1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(1 + distributed.get_rank())

    for inputs in run.batches(torch.randn(256, 64) for _ in range(steps)):
        loss = torch.nn.functional.mse_loss(model(inputs), inputs @ truth + 0.1 * torch.randn(len(inputs), 1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.step(loss, lr=0.01, samples=len(inputs))

distributed.barrier()
distributed.destroy_process_group()
