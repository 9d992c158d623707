"""Ray Train with 2 workers. The first on each node starts that node's exporter."""

import argparse

import ray.train.torch
import torch

from otel_train import Run


def train(config):
    # `with` matters here: Ray catches a worker's exception, which would otherwise look like a clean end.
    with Run(total_steps=config["steps"]) as run:
        model = ray.train.torch.prepare_model(torch.nn.Linear(64, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(config["steps"]):
            inputs = torch.randn(256, 64, device=ray.train.torch.get_device())
            loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.step(loss, lr=0.01, samples=len(inputs))
        run.log({"ray_world_rank": ray.train.get_context().get_world_rank()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config=vars(parser.parse_args()),
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(name="ray-example"),
    ).fit()
