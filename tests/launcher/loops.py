"""Training loops that have never heard of us, each in a process of its own. They print what must be exported."""

import contextlib
import gc
import io
import itertools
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


def accumulation_with_hooks_on_saved_tensors():
    model, optimizer = setup()
    unpacked = []
    for number, batch in enumerate(loader(4 * 3 * STEPS)):
        total = total if number % 3 else 0.0  # noqa: F821
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda one: unpacked.append(1) or one):
            loss = loss_of(model, batch) * torch.ones(())
        (loss / 3).backward()
        total += loss.item() / 3
        if number % 3 == 2:
            optimizer.step()
    # The launched run must return the same figures, so a further call of the hook would show.
    model.weight_of_unpacking = nn.Parameter(torch.tensor(float(len(unpacked))))
    return model, {"loss": total, "step": STEPS}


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
    return model, {"loss": total / 2, "steps_total": STEPS}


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


def nan_beside_a_loss_that_cannot_be_known():
    model, optimizer = setup()
    for step, batch in enumerate(loader(), 1):
        model(batch[0]).backward(torch.ones(len(batch[0]), 1))
        (loss_of(model, batch) + (math.nan if step == 4 else 0)).backward()
        optimizer.step()
    return model, {"nonfinite_losses_total phase=train": 1, "first_nonfinite_step": 4}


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
    can_trace_clipping = torch.__version__ >= "2.13"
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


def fixed(model, value, inputs=None):
    return model(torch.ones(4) if inputs is None else inputs).mean() * 0 + value


def accumulating(scale, batches=8, window=4):
    """The batches' own losses are 1, 2, 3 and so on."""
    model, optimizer = setup()
    for number in range(1, batches + 1):
        scale(fixed(model, float(number))).backward()
        if number % window == 0 or number == batches:
            optimizer.step()
            optimizer.zero_grad()
    return model


def accumulation_without_dividing():
    return accumulating(lambda loss: loss), {"loss": 6.5, "step": 2}


def accumulation_with_a_short_last_window():
    return accumulating(lambda loss: loss / 4, batches=10), {"loss": 9.5, "step": 3}


def accumulation_by_a_factor_in_place():
    return accumulating(lambda loss: loss.mul_(1 / 4), batches=9), {"loss": 9.0}


def accumulation_by_one_count_of_tokens():
    count = torch.tensor(400)
    return accumulating(lambda loss: loss * 100 / count), {"loss": 6.5}


def accumulation_by_each_batchs_own_count():
    return accumulating(lambda loss: loss * 100 / torch.tensor(100)), {"loss": 6.5}


def accumulation_by_weights():
    weights = itertools.cycle((0.1, 0.2, 0.3, 0.4))
    return accumulating(lambda loss: loss * next(weights)), {"loss": 7.0}


def accumulation_under_a_scaler():
    scaler = torch.amp.GradScaler("cpu")
    model, optimizer = setup()
    for window in ((1.0, 3.0), (5.0,)):
        for value in window:
            scaler.scale(fixed(model, value) / 2).backward()
        scaler.step(optimizer)
        scaler.update()
    return model, {"loss": 5.0}


def accumulation_with_a_line_for_the_last_batch():
    model, optimizer = setup()
    for _ in range(3):
        fixed(model, 1.0).backward()
    fixed(model, 5.0).backward()
    optimizer.step()
    return model, {"loss": 2.0}


def accumulation_of_sums_over_each_batch():
    return accumulating(lambda loss: loss.expand(16).sum() / 16), {"loss": 6.5}


def accumulation_of_parts_that_are_each_divided():
    return accumulating(lambda loss: (loss / 4 + 0.5 * loss / 4).mean()), {"loss": 9.75}


def passes_with_a_sign(real=3.0):
    model, optimizer = setup()
    fixed(model, real).view(1).backward(torch.ones(1))
    fixed(model, 1.0).view(1).backward(-torch.ones(1))
    optimizer.step()
    return model, {"nonfinite_losses_total": 1} if math.isnan(real) else {"loss": 2.0}


def passes_with_a_sign_and_a_nan():
    return passes_with_a_sign(math.nan)


def training_mode_is_set_after_the_batch():
    model, optimizer = setup()
    for _ in range(2):
        for batch in loader():
            update(model.train(), optimizer, batch)
        model.eval()
        for batch in loader(20):
            loss_of(model, batch)
    return model, {"samples_total phase=train": 46, "samples_total phase=eval": 40}


def attacked(clear_each=False):
    model, optimizer = setup()
    for inputs, _ in loader():
        delta = torch.zeros_like(inputs, requires_grad=True)
        for _ in range(3):
            fixed(model, 3.0, inputs + delta).backward()
            if clear_each:
                model.zero_grad()
        optimizer.zero_grad()
        fixed(model, 1.0, inputs + delta.detach()).backward()
        optimizer.step()
    return model, {"step": STEPS, "loss_max": 1.0, "samples_total": 23}


def attacked_and_cleared_in_each_round():
    return attacked(clear_each=True)


def gan(critic_updates=1, generator_loss=5.0):
    (critic, of_critic), (generator, of_generator) = setup(), setup()
    for _ in loader():
        for _ in range(critic_updates):
            critic.zero_grad()
            fixed(critic, 1.0).backward()
            fixed(critic, 2.0).backward()
            of_critic.step()
        generator.zero_grad()
        fixed(generator, generator_loss).backward()
        of_generator.step()
    if math.isnan(generator_loss):
        return critic, {"nonfinite_losses_total": STEPS}
    values = {"value name=optimizer_0_loss": 3.0, "value name=optimizer_1_loss": 5.0}
    # Until the generator has had its turn, nothing shows that the critic's updates are one iteration.
    return critic, {"step": STEPS + critic_updates - 1, "loss_max": 3.0, "samples_total": 23, **values}


def gan_with_several_critic_updates():
    return gan(critic_updates=5)


def gan_whose_generator_has_a_nan():
    return gan(generator_loss=math.nan)


def temperature_actor_and_critic():
    (critic, of_critic), (actor, of_actor) = setup(), setup()
    temperature = torch.zeros(1, requires_grad=True)
    of_temperature = torch.optim.Adam([temperature])
    for _ in range(STEPS):
        for optimizer, loss in (
            (of_temperature, temperature.sum() - 1),
            (of_critic, fixed(critic, 2.0)),
            (of_actor, fixed(actor, 7.0)),
        ):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return critic, {"step": STEPS, "loss": 2.0, "value name=optimizer_2_loss": 7.0}


def new_optimizer_for_the_same_model():
    model = setup()[0]
    for _ in range(3):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for batch in loader():
            update(model, optimizer, batch)
        del optimizer
    return model, {"step": 3 * STEPS, "value": None}


def scheduled(each_step, last_epoch, expected):
    model = setup()[0]
    groups = [{"params": model[0].parameters(), "lr": 0.0}, {"params": model[2].parameters()}]
    optimizer = torch.optim.SGD(groups, lr=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)
    scheduler.load_state_dict({**scheduler.state_dict(), "last_epoch": last_epoch})
    for batch in loader():
        update(model, optimizer, batch)
        if each_step:
            scheduler.step()
    return model, {"step": expected, "learning_rate": 0.01, "steps_total": STEPS}


def resumed_with_a_scheduler_and_a_frozen_group():
    return scheduled(True, 500, 500 + STEPS)


def resumed_with_a_scheduler_of_epochs():
    return scheduled(False, 40, STEPS)


def distributed_checkpoint(resumes=True):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

    model, optimizer = setup(torch.optim.Adam)
    state = get_optimizer_state_dict(model, optimizer)
    if resumes:
        for one in state["state"].values():
            one["step"] = torch.tensor(50.0)
        set_optimizer_state_dict(model, optimizer, state)
    for batch in loader():
        update(model, optimizer, batch)
    return model, {"step": 50 * resumes + STEPS, "steps_total": STEPS}


def distributed_checkpoint_that_was_not_there():
    return distributed_checkpoint(resumes=False)


def batches_skipped_on_a_resume():
    model, optimizer = setup()
    for batch in itertools.islice(loader(4 * 300), 290, None):
        update(model, optimizer, batch)
    return model, {"samples_total": 40}


def batches_loaded_in_advance():
    model, optimizer = setup()
    for batch in list(loader(4 * 20)):
        update(model, optimizer, batch)
    return model, {"samples_total": 80}


def several_batches_in_each_pass():
    model, optimizer = setup()
    for batches in zip(*(loader(12) for _ in range(5)), strict=True):
        update(model, optimizer, [torch.cat(parts) for parts in zip(*batches, strict=True)])
    return model, {"samples_total": 60}


def embedding(classes, targets_of, expected):
    model = nn.Sequential(nn.Embedding(50, 4), nn.Linear(4, classes))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(STEPS):
        ids = torch.randint(classes, (3, 8))
        nn.functional.cross_entropy(*targets_of(model(ids), ids), label_smoothing=0.1).backward()
        optimizer.step()
    return model, {"tokens_total": expected}


def language_model():
    return embedding(50, lambda scores, ids: (scores.transpose(1, 2), ids), 24 * STEPS)


def language_model_that_shifts_its_ids():
    return embedding(50, lambda scores, ids: (scores[:, :-1].flatten(0, 1), ids[:, 1:].flatten()), 24 * STEPS)


def tagger_with_an_embedding():
    return embedding(7, lambda scores, ids: (scores.flatten(0, 1), ids.flatten()), None)


def recommender_with_an_embedding():
    return embedding(50, lambda scores, ids: (scores.mean(1), ids[:, 0]), None)


def slow_start():
    time.sleep(1)
    return plain()[0], {"stage_time_seconds_total stage=starting": ">0.98"}


if __name__ == "__main__":
    torch.set_num_threads(1)
    # Forks, so that torch is imported once.
    import torch._dynamo

    gc.freeze()  # Or each fork would spend a second on collecting torch at its exit.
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
