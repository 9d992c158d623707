"""The hooks on tensors that stay on a device, on a stand-in for CUDA that fails on any blocking read."""

import textwrap

import pytest

from tests.support.system import ROOT

PRELUDE = """
    import types
    from otel_train.integrations.pytorch import hooks
    from tests.support.fake_torch import FakeTorch

    torch, update_hooks = FakeTorch().install(), {}
    cuda, tensor = torch.cuda, torch.tensor
    cuda.set_device(0)
    class Optimizer:
        def __init__(self):
            self.param_groups, self.state = [{"lr": 0.5, "params": []}], {}
        def step(self):
            update_hooks["pre"](self)
            update_hooks["post"](self)
    class GradScaler:
        def __init__(self):
            self._scale = tensor(1024.0)
        def scale(self, loss):
            return tensor(loss.cell.values[0] * 1024)
    namespace = types.SimpleNamespace
    torch.optim, torch.amp = namespace(Optimizer=Optimizer), namespace(GradScaler=GradScaler)
    torch.autograd = namespace(backward=lambda loss: None)
    torch.nn = namespace(utils=namespace(clip_grad_norm_=lambda norm: norm))
    sys.modules["torch.optim.optimizer"] = namespace(
        register_optimizer_step_pre_hook=lambda hook: update_hooks.update(pre=hook),
        register_optimizer_step_post_hook=lambda hook: update_hooks.update(post=hook),
    )
    hooks.install()
    optimizer, backward, clip = Optimizer(), torch.autograd.backward, torch.nn.utils.clip_grad_norm_
"""
GRAPH = """
    loss, losses, graph = tensor(0.0), iter([3.0, math.nan, 2.0]), cuda.CUDAGraph()
    backward(tensor(4.0))
    optimizer.step()
    graph.capture_begin()
    cuda.launch(lambda: loss.cell.values.insert(0, next(losses)))
    backward(loss)
"""
AFTER_REPLAYS = {"step": 4, "loss phase=train": 2, "loss_average phase=train": 3, "first_nonfinite_step": 3}

CASES = {
    "accumulation, with the host far ahead": (
        """
        for step in range(1, 301):
            backward(tensor(math.nan if step == 7 else 1.0))
            backward(tensor(0.5))
            clip(tensor(step))
            optimizer.step()
        """,
        {"step": 300, "loss phase=train": 1.5, "gradient_norm": 300, "first_nonfinite_step": 7},
    ),
    "a thousand passes in one step": (
        """
        for _ in range(1000):
            backward(tensor(0.5))
            cuda.catch_up(1)
        optimizer.step()
        """,
        {"step": 1, "loss phase=train": 0.5},
    ),
    "a scaled loss": (
        """
        backward(GradScaler().scale(tensor(2.5)))
        optimizer.step()
        """,
        {"loss phase=train": 2.5},
    ),
    "a loss that is divided after it was scaled": (
        """
        GradScaler().scale(tensor(2.5))
        backward(tensor(2.5 * 1024 / 2))
        optimizer.step()
        """,
        {"loss phase=train": 1.25},
    ),
    "a NaN in a step that never ends": (
        """
        backward(tensor(1.0))
        optimizer.step()
        backward(tensor(math.nan))
        """,
        {"step": 1, "first_nonfinite_step": 2, "nonfinite_losses_total": 1},
    ),
    "a graph of the whole step": (
        GRAPH
        + """
    clip(tensor(0.25))
    optimizer.step()
    graph.capture_end()
    for _ in range(3):
        graph.replay()
    """,
        {**AFTER_REPLAYS, "gradient_norm": 0.25},
    ),
    "a graph of the backward pass": (
        GRAPH
        + """
    graph.capture_end()
    for _ in range(3):
        graph.replay()
        optimizer.step()
    """,
        AFTER_REPLAYS,
    ),
}


@pytest.mark.parametrize(("loop", "expected"), CASES.values(), ids=CASES)
def test_the_figures_arrive_and_nothing_waits(processes, scrape, tmp_path, loop, expected):
    script = textwrap.dedent(PRELUDE) + textwrap.dedent(loop) + "cuda.catch_up()\n"
    job = processes.python(script, {"PYTHONPATH": ROOT, "_OTEL_TRAIN_LAUNCH": tmp_path})
    job.finish()

    assert (scrape().summary(*expected), job.log) == (expected, "")
