"""What the launcher's hooks add to a step, recording included, for small and large models."""

import os
import statistics
import tempfile
import time

import torch

from otel_train.integrations.pytorch import hooks

ROUNDS, STEPS = 41, 150


def make_step(tensors, distributed):
    """Only the first layer trains, so that the step stays short enough to show microseconds."""
    model = torch.nn.Linear(4, 1)
    model.unused = torch.nn.ParameterList(
        torch.nn.Parameter(torch.zeros(1), requires_grad=False) for _ in range(tensors)
    )
    trained = [model.weight, model.bias]
    optimizer = torch.optim.SGD(trained, 0.001)
    if distributed:
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        model = torch.nn.parallel.DistributedDataParallel(model)
    batch = {"input_ids": torch.ones(2, 4), "attention_mask": torch.ones(2, 4)}
    loader = torch.utils.data.DataLoader(range(2 * STEPS), 2, collate_fn=lambda _: batch)

    def train():
        for inputs in loader:
            optimizer.zero_grad()
            model(inputs["input_ids"]).sum().backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()

    return train


def start_worker(hooked, *model):
    """Hooks cannot be taken off, so each side has a process. Returns a function that times one round there."""
    (orders, order), (result, results) = os.pipe(), os.pipe()
    if not os.fork():
        os.close(order)
        if hooked:
            hooks.observer()
        train = make_step(*model)
        while os.read(orders, 1) == b"g":
            began = time.process_time()
            train()
            os.write(results, b"%20f" % ((time.process_time() - began) / STEPS * 1e6))
        os._exit(0)

    def one_round(go=b"g"):
        os.write(order, go)
        return float(os.read(result, 20)) if go == b"g" else os.wait()

    return one_round


def main():
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)])  # imports what both sides need
    for tensors, distributed in ((0, False), (10_000, False), (0, True)):
        plain, hooked = (start_worker(on, tensors, distributed) for on in (False, True))
        rounds = [(plain(), hooked()) for _ in range(ROUNDS)][1:]
        plain(b"q"), hooked(b"q")
        low, added, high = statistics.quantiles([ours - theirs for theirs, ours in rounds], n=4)
        base = statistics.median(theirs for theirs, _ in rounds)
        name = f"{tensors + 2:,} tensors{', DDP' * distributed}"
        print(f"{name}: {added:.0f} us (quartiles {low:.0f} to {high:.0f}) on a step of {base:.0f} us", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(OTEL_TRAIN_DIR=folder, OTEL_TRAIN_LAUNCH=folder, GLOO_SOCKET_IFNAME="lo")
        main()
