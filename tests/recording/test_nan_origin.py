"""Faults are planted in real models, and the search must find each or say that it is hidden."""

import gc
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from otel_train.recording.nan_origin import values
from otel_train.recording.process import registry
from otel_train.recording.run import session_of
from otel_train.recording.tensors import saved


@pytest.fixture(autouse=True)
def hooks_are_watched():
    """An older torch needs this, which the launcher and the callbacks do."""
    saved.watch_hooks(torch)
    yield
    registry.undo(registry.TORCH)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 4)
        self.inside = self.after = lambda x: x
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        hidden = self.inside(self.norm(self.up(x)))
        scores = (hidden @ hidden.T).masked_fill(torch.ones(6, 6).triu(1).bool(), -math.inf)
        return self.after(x + self.down(functional.dropout(scores.softmax(-1) @ hidden, 0.1)))


class Job(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.head = nn.Sequential(Block(), Block(), Block()), nn.Linear(4, 2)
        self.x, self.y = torch.randn(6, 4), torch.rand(6, 2)
        self.compare, self.run_blocks = functional.mse_loss, None

    def forward(self):
        return self.compare(self.head(self.run_blocks(self.x) if self.run_blocks else self.blocks(self.x)), self.y)


def checkpointed(job, is_reentrant):
    job.run_blocks = lambda x: checkpoint(job.blocks[1:], job.blocks[0](x), use_reentrant=is_reentrant)


def without_gradients(job):
    job.run_blocks = torch.no_grad()(job.blocks.forward)


LOG = "job.blocks[1].inside = torch.log"
SPOIL = "job.blocks[1].up.weight.data[0, 0] = math.nan"
FAULTS = {
    "job.x[2, 1] = math.nan": ("input",),
    "job.x[2, 1] = -math.inf": ("input",),
    "job.y[0, 0] = math.nan": ("target",),
    "job.y[0, 0] = math.nan; job.compare = functional.cross_entropy": ("target",),
    "job.y[0, 0] = math.inf; job.compare = lambda a, b: (a - b).square().mean()": ("target",),
    SPOIL: ("weight", "blocks.1.up.weight"),
    f"{SPOIL}; job.x[0, 0] = math.nan": ("weight", "blocks.1.up.weight"),
    f"{SPOIL}; job.blocks.requires_grad_(False)": ("weight", "blocks.1.up.weight"),
    f"{SPOIL}; checkpointed(job, True)": ("weight", "blocks.1.up.weight"),
    LOG: ("layer", "blocks.1", "log", "blocks.1.norm"),
    "job.blocks[1].after = torch.sqrt": ("layer", "blocks", "sqrt", "blocks.1.down"),
    "job.blocks[2].inside = lambda x: x / 0": ("layer", "blocks.2", "div"),
    f"{LOG}; job.blocks[0].inside = lambda x: torch.where(x > 0, x.log(), 0)": ("layer", "blocks.1", "log"),
    f"{LOG}; job.blocks[1].requires_grad_(False)": ("layer",),
    "job.compare = lambda a, b: -(b * a.log()).mean()": ("loss_function", None, "log"),
    "job.compare = lambda a, b: functional.cross_entropy(a, torch.full((6,), -100))": ("loss_function",),
    "job.compare = lambda a, b: a[b > 2].mean()": ("loss_function", None, "mean"),
    "job.compare = lambda a, b: (a - b).pow(2).mean() * math.nan": ("loss_function", None, "mul"),
    "job.compare = lambda a, b: a.sum() + math.nan": ("loss_function",),
    "job.compare = lambda a, b: a.log().sum() + job.head.weight.square().sum()": ("loss_function",),
    f"{LOG}; checkpointed(job, False)": ("hidden",),
    f"{LOG}; checkpointed(job, True)": ("hidden",),
    f"{LOG}; job.blocks.requires_grad_(False)": ("hidden",),
    f"{LOG}; without_gradients(job)": ("hidden",),
    "job.head.weight.data *= 1e30": ("hidden",),
    "job.y[0, 0] = 1e30": ("hidden",),
}


@pytest.fixture(autouse=True)
def _without_earlier_objects():
    """Hide earlier tests' objects from the search. They would slow it, and a spoilt model among them would count."""
    gc.freeze()
    yield
    gc.unfreeze()


def origin(run):
    return session_of(run).life.evidence.current.nan_origin


@pytest.mark.parametrize(("fault", "expected"), FAULTS.items(), ids=list(FAULTS))
def test_a_fault_is_located_and_the_search_leaves_no_trace(run, fault, expected):
    job = Job()
    exec(fault, {**globals(), "job": job})
    for is_autocast in (False, True):
        with torch.autocast("cpu", enabled=is_autocast):
            loss = job()
        before = [block.calls for block in job.blocks], torch.get_rng_state().tolist()
        for finite in range(10):
            run.step(finite)
        run.step(loss)

        found = origin(run)
        assert (found.source, found.module, found.operation, found.follows)[: len(expected)] == expected
        assert ([block.calls for block in job.blocks], torch.get_rng_state().tolist()) == before
        assert all(weight.grad is None for weight in job.parameters())
        loss.backward()
        job.zero_grad()


def test_only_a_bouts_first_loss_is_searched_and_a_used_graph_tells_nothing(run):
    job = Job()
    job.x[0, 0] = math.nan
    run.step(job())
    job.head.bias.data[0] = math.nan
    run.step(job())
    assert origin(run).source == "input"

    for _ in range(10):
        run.step(1.0)
    (loss := job()).backward()
    run.step(loss)
    assert origin(run) is None


def test_a_search_that_takes_too_long_gives_up(run, monkeypatch):
    monkeypatch.setattr(values, "_MAX_SECONDS", -1)
    run.step(Job()() * math.nan)

    assert origin(run).source == "hidden"


def test_an_input_that_a_spoilt_model_has_made_is_not_blamed(run):
    generator, job = nn.Linear(4, 4), Job()
    generator.weight.data[0, 0] = math.nan
    job.x = generator(job.x).detach()
    run.step(job())

    assert origin(run).source == "hidden"
