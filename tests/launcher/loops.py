"""Training loops that have never heard of us, each in a process of its own. They print what must be exported."""

import contextlib
import io
import json
import math
import os
import pickle
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

STEPS = 6


def setup(optimizer=torch.optim.SGD, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1))
    return model, optimizer(model.parameters(), lr=0.01, **options)


def loader(samples=4 * STEPS - 1):
    return DataLoader(TensorDataset(torch.randn(samples, 4), torch.randn(samples, 1)), 4, shuffle=True)


def loss_of(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def update(model, optimizer, batch):
    optimizer.zero_grad()
    loss = loss_of(model, batch)
    loss.backward()
    optimizer.step()
    return loss.item()


def plain():
    model, optimizer = setup()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for batch in loader():
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        torch.autograd.backward(loss)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        scheduler.step()
    figures = {"learning_rate": 0.01 / 32, "gradient_norm": norm.item(), "data_wait_seconds_count": STEPS}
    return model, {"loss": loss.item(), "step": STEPS, "samples_total": 23, "tokens_total": None, **figures}


def accumulation():
    model, optimizer = setup()
    for number, batch in enumerate(loader(4 * 3 * STEPS)):
        total = total if number % 3 else 0.0  # noqa: F821
        loss = loss_of(model, batch) / 3
        loss.backward()
        total += loss.item()
        if number % 3 == 2:
            optimizer.step()
    return model, {"loss": total, "step": STEPS, "samples_total": 72, "gradient_norm": None}


def scaled(fused=False, divide=1, unscale=True):
    model, optimizer = setup(torch.optim.AdamW, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18)
    for batch in loader():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, batch)
        (scaler.scale(loss) if divide == 1 else scaler.scale(loss) / divide).backward()
        if unscale:
            scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1e9)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**18, "no step was skipped"
    norm = None if not unscale else norm.item() if norm.isfinite() else str(norm.item())
    return model, {
        "loss": loss.item() / divide,
        "steps_total": STEPS,
        "nonfinite_losses_total": 0,
        "gradient_norm": norm,
    }


def scaled_and_fused():
    return scaled(fused=True)


def scaled_then_divided_and_clipped_too_early():
    return scaled(divide=2, unscale=False)


def scaled_then_divided_in_place():
    model, optimizer = setup()
    scaler, loss = torch.amp.GradScaler("cpu"), loss_of(model, next(iter(loader())))
    scaled = scaler.scale(loss)
    scaled /= 4
    scaled.backward()
    scaler.step(optimizer)
    return model, {"loss": loss.item() / 4}


def scaled_after_an_adversarial_evaluation():
    model, optimizer = setup()
    scaler, batch = torch.amp.GradScaler("cpu"), next(iter(loader()))
    update(model, optimizer, batch)
    loss_of(model.eval(), batch).backward()
    loss = loss_of(model.train(), batch)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    return model, {"loss": loss.item(), "steps_total phase=train": 2}


def exit_that_is_caught(factor=1.0):
    model, optimizer = setup()
    loss = loss_of(model, next(iter(loader()))) * factor
    loss.backward()
    with contextlib.suppress(SystemExit):
        sys.exit(1)
    optimizer.step()
    figures = {"loss": loss.item()} if loss.isfinite() else {"nonfinite_losses_total": 1}
    return model, {"steps_total": 1, **figures}


def exit_that_is_caught_after_a_nan():
    return exit_that_is_caught(math.nan)


def subclass_and_second_optimizer():
    class Mine(torch.optim.SGD):
        def step(self):
            super().step()

    model, _ = setup()
    optimizers = [Mine(layer.parameters(), lr=0.1) for layer in (model[0], model[2])]
    for batch in loader():
        loss = loss_of(model, batch)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
    return model, {"loss": loss.item(), "steps_total": STEPS}


def closure():
    model, optimizer = setup(torch.optim.LBFGS, max_iter=3)
    for batch in loader():

        def evaluate(batch=batch):
            optimizer.zero_grad()
            loss = loss_of(model, batch)
            loss.backward()
            return loss

        first = optimizer.step(evaluate)
    return model, {"loss": first.item(), "steps_total": STEPS}


def reentrant_checkpointing():
    from torch.utils.checkpoint import checkpoint

    model, optimizer = setup()
    for batch in loader():
        loss = update(lambda inputs: checkpoint(model, inputs.requires_grad_(), use_reentrant=True), optimizer, batch)
    return model, {"loss": loss, "steps_total": STEPS}


def one_nan():
    model, optimizer = setup()
    for step, batch in enumerate(loader(), 1):
        (loss_of(model, batch) + (math.nan if step == 4 else 0)).backward()
        optimizer.step()
    return model, {"nonfinite_losses_total": 1, "first_nonfinite_step": 4}


def updates_skipped_for_nan():
    model, optimizer = setup()
    for step, batch in enumerate(loader(), 1):
        model.zero_grad()
        loss = loss_of(model, batch) * (math.nan if step in (3, 4) else 1)
        loss.backward()
        if step < STEPS and nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()
    optimizer.zero_grad(), model.zero_grad()
    return model, {"nonfinite_losses_total": 2, "first_nonfinite_step": 3, "step": STEPS, "loss": loss.item()}


def optimizers_that_clear_in_turn():
    model, _ = setup()
    optimizers = [torch.optim.SGD(layer.parameters(), lr=0.1) for layer in (model[0], model[2])]
    for batch in loader():
        total = 0.0
        for optimizer in optimizers:
            optimizer.zero_grad()
            loss = loss_of(model, batch)
            loss.backward()
            total += loss.item()
        for optimizer in optimizers:
            optimizer.step()
    return model, {"loss": total, "steps_total": STEPS}


def adversarial_evaluation():
    model, optimizer = setup()
    training, held_out = loader(), loader(20)
    for batch in training:
        update(model, optimizer, batch)
    model.eval()
    for inputs, targets in held_out:
        loss_of(model, (inputs.requires_grad_(), targets)).backward()
    model.train()
    loss = update(model, optimizer, next(iter(training)))
    return model, {"loss": loss, "step": STEPS + 1, "samples_total phase=train": 27, "samples_total phase=eval": 20}


def update_that_raises():
    model, optimizer = setup()
    with contextlib.suppress(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    for factor in (1, math.nan):
        (loss_of(model, (torch.ones(4), torch.ones(1))) * factor).backward()
    optimizer.step()
    return model, {"nonfinite_losses_total": 1}


def tried_out_first():
    nn.Linear(4, 1)(torch.ones(4)).backward()
    return plain()


def pickled_and_scripted():
    def backward_and_save(loss: torch.Tensor):
        torch.autograd.backward([loss])
        torch.save(loss, "unused")

    model, expected = plain()
    for function in (torch.save, torch.serialization.save, nn.utils.clip_grad_norm_, sys.exit, os._exit):
        assert pickle.loads(pickle.dumps(function)) is function
    torch.jit.script(backward_and_save)
    return model, expected


def loss_that_cannot_be_known():
    model, optimizer = setup()
    for inputs, _ in loader():
        model(inputs).backward(torch.ones(len(inputs), 1))
        optimizer.step()
    return model, {"loss": None, "steps_total": STEPS}


def gradients_without_backward():
    model, optimizer = setup()
    for batch in loader():
        for one, gradient in zip(
            model.parameters(), torch.autograd.grad(loss_of(model, batch), list(model.parameters())), strict=True
        ):
            one.grad = gradient
        optimizer.step()
    return model, {"loss": None, "steps_total phase=train": STEPS}


def no_optimizer():
    model = nn.Linear(4, 1)
    for _ in range(STEPS):
        loss = loss_of(model, (torch.ones(4), torch.ones(1)))
        loss.backward()
    return model, {"loss": loss.item(), "steps_total": STEPS, "learning_rate": None}


def resumed():
    model, optimizer = setup(torch.optim.Adam)
    for one in model.parameters():
        optimizer.state[one] = {
            "step": torch.tensor(500.0),
            "exp_avg": one.detach() * 0,
            "exp_avg_sq": one.detach() * 0,
        }
    for batch in loader():
        update(model, optimizer, batch)
    return model, {"step": 500 + STEPS}


def tokens():
    model, optimizer = setup()
    rows = [{"input_ids": torch.ones(4), "attention_mask": torch.tensor([1, 1, 1, 0])}] * 10
    for batch in DataLoader(rows, 2):
        update(model, optimizer, (batch["input_ids"], torch.ones(2, 1)))
    for batch in DataLoader(
        [{"input_ids": torch.ones(4)}] * 8, 8, collate_fn=lambda _: {"input_ids": torch.ones(1, 32)}
    ):
        update(model, optimizer, (batch["input_ids"].view(8, 4), torch.ones(8, 1)))
    return model, {"tokens_total": 30 + 32, "samples_total": 10}


def evaluated(model_says=True, no_grad_outside=True, wrap=lambda model: model):
    model, optimizer = setup()
    model = wrap(model)
    training, held_out = loader(), loader(20)
    for _ in range(2):
        model.train()
        for batch in training:
            update(model, optimizer, batch)
        if model_says:
            model.eval()
        with torch.set_grad_enabled(not no_grad_outside):
            for batch in held_out:
                with torch.no_grad():
                    loss_of(model, batch)
                time.sleep(0.05)
        torch.save(model.state_dict(), io.BytesIO())
    torch.save(model.state_dict(), os.devnull)
    seen = {"stage_time_seconds_total stage=evaluating": ">0.25", "last_checkpoint_timestamp_seconds": ">0"}
    return model, {"steps_total phase=train": 2 * STEPS, "samples_total phase=train": 46, **seen}


def evaluated_and_compiled():
    class WithoutLength(nn.Module):
        def __init__(self, layers):
            super().__init__()
            self.layers = layers

        def forward(self, inputs):
            return self.layers(inputs)

    return evaluated(wrap=lambda model: torch.compile(WithoutLength(model), backend="eager"))


def evaluated_with_eval_alone():
    return evaluated(no_grad_outside=False)


def evaluated_with_no_grad_alone():
    return evaluated(model_says=False)


def evaluated_with_no_sign():
    return evaluated(model_says=False, no_grad_outside=False)


def frozen_teacher():
    model, optimizer = setup()
    teacher = nn.Linear(4, 1)
    for inputs, _ in loader():
        with torch.no_grad():
            targets = teacher.eval()(inputs)
        update(model, optimizer, (inputs, targets))
    return model, {
        "samples_total phase=train": 23,
        "stage stage=evaluating": None,
        "last_checkpoint_timestamp_seconds": None,
    }


def compiled():
    from torch._dynamo.testing import CompileCounter
    from torch._dynamo.utils import counters

    model, optimizer = setup(torch.optim.Adam)
    counter = CompileCounter()

    @torch.compile(backend=counter)
    def step(batch):
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    for batch in loader(4 * STEPS):
        loss = step(batch)
    model.compiling = [
        counter.frame_count,
        counter.op_count,
        sum(counters["graph_break"].values()),
    ]
    return model, {"loss": loss.item(), "steps_total": STEPS}


def compiled_in_whole_graphs():
    from torch._dynamo.testing import CompileCounter
    from torch._dynamo.utils import counters

    model, optimizer = setup(torch.optim.Adam)
    counter = CompileCounter()
    forward = torch.compile(lambda batch: loss_of(model.eval(), batch), backend=counter, fullgraph=True)
    can_trace_clipping = torch.__version__ >= "2.7"
    clip = torch.compile(
        lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0), backend=counter, fullgraph=can_trace_clipping
    )
    step = torch.compile(optimizer.step, backend=counter)
    for batch in loader(4 * STEPS):
        loss = forward(batch)
        loss.backward()
        clip()
        step()
    model.compiling = [counter.frame_count, counter.op_count, sum(counters["graph_break"].values())]
    return model, {"loss": loss.item(), "steps_total": STEPS}


def compiled_update():
    model, optimizer = setup(torch.optim.Adam)
    step = torch.compile(lambda: optimizer.step(), backend="aot_eager")
    for number, batch in enumerate(loader(), 1):
        loss = loss_of(model, batch) + (math.nan if number == 4 else 0)
        loss.backward()
        step()
    return model, {"loss": loss.item(), "step": STEPS, "first_nonfinite_step": 4, "samples_total": 23}


if __name__ == "__main__":
    torch.set_num_threads(1)
    # Forks, so that torch is imported once.
    import torch._dynamo

    for name in sys.argv[1:]:
        if not os.fork():
            os.environ["OTEL_TRAIN_RUN"] = name
            torch.manual_seed(0)
            model, expected = globals()[name]()
            weights = torch.cat([one.flatten() for one in model.parameters()]).detach().numpy().tobytes().hex()
            *compiled, breaks = getattr(model, "compiling", [0])
            result = [weights, torch.rand(1).item(), compiled]
            print(json.dumps({"name": name, "expected": expected, "result": result, "breaks": breaks}), flush=True)
            sys.exit()
        assert os.wait()[1] == 0
