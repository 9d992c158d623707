"""What we change in the training process has a name, can be left out, and is taken back."""

import inspect
import re
import types
import warnings as python_warnings

import pytest

from otel_train import NonFiniteLossError
from otel_train.recording.process import registry
from otel_train.recording.process.wrapping import wrap
from tests.support.system import ROOT


@pytest.fixture
def library():
    def save(state, path="out", *, sync=False):
        python_warnings.warn("deprecated", stacklevel=2)

    yield types.SimpleNamespace(save=save, heard=[])
    registry.undo(registry.TORCH, registry.KERAS)


def listen(library, *names):
    for name in names:
        wrap(name, library, "save", after=lambda *_, name=name: library.heard.append(name))


def test_the_docs_describe_every_patch():
    documented = re.findall(r"`(\w+)`", " ".join(re.findall("(?m)^### .*", (ROOT / "docs/patches.md").read_text())))

    assert sorted(documented) == sorted(registry.NAMES)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_patches_share_one_wrapper_which_goes_with_the_last(library):
    original = library.save
    listen(library, "torch", "keras", "torch")
    assert library.save.__wrapped__ is original

    library.save({})
    registry.undo("torch")
    library.save({})
    registry.undo("keras")
    assert (library.heard, library.save) == (["torch", "keras", "keras"], original)


def test_a_wrapped_function_keeps_its_signature_and_warns_at_the_callers_line(library):
    described = inspect.signature(library.save), inspect.getfullargspec(library.save)
    listen(library, "torch")

    with pytest.warns(UserWarning, match="deprecated") as caught:
        library.save({})
    assert caught[0].filename == __file__
    assert (inspect.signature(library.save), inspect.getfullargspec(library.save)) == described


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_listener_that_stops_training_does_not_silence_the_others(library):
    def stop(*_):
        raise NonFiniteLossError("The loss is NaN.")

    wrap("torch", library, "save", after=stop)
    listen(library, "keras")

    with pytest.raises(NonFiniteLossError):
        library.save({})
    assert library.heard == ["keras"]


def test_an_unknown_name_costs_one_warning_and_the_others_are_obeyed(monkeypatch, warnings):
    monkeypatch.setenv("OTEL_TRAIN_DISABLE", "Keras, trch")

    assert [name for name in registry.NAMES if not registry.is_enabled(name)] == ["keras"]
    (warning,) = warnings()
    assert all(name in warning for name in ("trch", *registry.NAMES))


def test_runs_and_callbacks_leave_the_process_as_it_was_and_patch_nothing_when_disabled(processes):
    script = """
        import threading, torch
        from torch import distributed
        from otel_train.integrations.loop_adapter import LoopAdapter
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        optimizer, optimizers = torch.optim.SGD(model.parameters(), 0.1), sys.modules["torch.optim.optimizer"]
        def train():
            for batch in torch.utils.data.DataLoader(torch.ones(2, 2)):
                model(batch).backward()
                optimizer.step()
        def attributes():
            modules = [sys, os, threading, *(one for name, one in sys.modules.items() if name.split(".")[0] == "torch")]
            owners = modules + [one for module in modules for one in vars(module).values() if type in type(one).__mro__]
            found = {(id(owner), name): one for owner in owners for name, one in vars(owner).items()}
            hooks = {**optimizers._global_optimizer_pre_hooks, **optimizers._global_optimizer_post_hooks}
            return found | {(0, f"hook {number}"): hook for number, hook in hooks.items()}
        def changed():
            now = attributes()
            return {key[1] for key in before | now if before.get(key) is not now.get(key)} - {"next_id"}
        train()
        with Run():  # This imports all that a run needs.
            train()
        before = attributes()
        assert not hasattr(torch.autograd.backward, "__wrapped__")
        for variable, value, expected in [
            ("OTEL_TRAIN_DISABLE", "", {"allreduce", "excepthook", "save"}),
            ("OTEL_TRAIN_DISABLE", "sections", {"excepthook", "save"}),
            ("OTEL_TRAIN_DISABLE", "torch,exits", {"allreduce"}),
            ("OTEL_SDK_DISABLED", "true", set()),
        ]:
            os.environ[variable] = value
            with Run() as run:
                LoopAdapter(run)._begin(None, with_hooks=True)
                train()
                during = changed()
            assert during & {"allreduce", "excepthook", "save"} == expected, (value, during)
            assert not changed(), (value, changed())
        assert not during
    """
    processes.python(script, {"GLOO_SOCKET_IFNAME": "lo"}).finish()


def test_only_real_steps_count_and_they_go_on_after_exec(processes, scrape):
    script = """
        import pickle, re, torch
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(torch.ones(2)).backward()
        optimizer.step()
        if len(sys.argv) == 1:
            os.execv(sys.executable, [sys.executable, __file__, "again"])

        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental.proxy_tensor import make_fx
        def step(weight):
            own = torch.optim.SGD([weight], 0.1)
            (weight * math.nan).sum().backward()
            torch.nn.utils.clip_grad_norm_([weight], 1.0)
            own.step()
            return weight.grad
        def weight(**options):
            return torch.ones(2, requires_grad=True, **options)
        for before_dispatch in (False, True):
            graph = make_fx(step, pre_dispatch=before_dispatch)(weight())
            assert not re.search("_local_scalar_dense|aten.item", graph.code)
        with FakeTensorMode():
            step(fake := weight())
        step(fake)
        step(weight(device="meta"))
        torch.jit.trace(lambda one: (one.sum().backward(), one * 2)[1], weight(), check_trace=False)

        scaler = torch.amp.GradScaler("cpu")
        scaled = scaler.scale(model.bias.sum() * 0 + 3)
        assert b"otel_train" not in pickle.dumps(scaled)
        with torch.device("cpu"):  # Under this function mode, backward calls itself.
            torch.autograd.backward(scaled)
        scaler.step(optimizer)
    """
    job = processes.launch(script)
    job.finish()

    expected = {"step": 2, "loss phase=train": 3, "nonfinite_losses_total": 0, "failures_total": 0, "restarts_total": 1}
    assert (scrape().summary(*expected), "otel_train:" in job.log) == (expected, False)


def test_a_real_step_under_a_dispatch_mode_counts_and_the_mode_sees_nothing_of_ours(processes, scrape):
    script = """
        import torch
        from torch.utils._python_dispatch import TorchDispatchMode
        class Watching(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
                print(function)
                return function(*arguments, **keywords or {})
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        rows = [{"input_ids": torch.full((2,), one), "attention_mask": torch.ones(2)} for one in (1.0, math.nan)]
        with Watching():
            for batch in torch.utils.data.DataLoader(rows):
                model(batch["input_ids"]).sum().backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
    """
    launched, plain = processes.launch(script), processes.python(script)

    assert launched.finish() == plain.finish()
    expected = {"step": 2, "first_nonfinite_step": 2, "tokens_total": 4, "gradient_norm": "nan"}
    assert scrape().summary(*expected) == expected
