"""What the hooks make of the loops in loops.py, and that they change nothing there."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.metrics import Metrics

LOOPS = Path(__file__).with_name("loops.py")
NAMES = (
    *("accumulation_of_sums_over_each_batch", "accumulation_of_parts_that_are_each_divided", "passes_with_a_sign"),
    *("passes_with_a_sign_and_a_nan", "training_mode_is_set_after_the_batch"),
    *("plain", "accumulation", "scaled", "scaled_and_fused", "scaled_then_divided_and_clipped_too_early"),
    *("subclass_and_second_optimizer", "closure", "reentrant_checkpointing", "one_nan", "loss_that_cannot_be_known"),
    *("gradients_without_backward", "no_optimizer", "resumed", "tokens", "evaluated", "evaluated_with_eval_alone"),
    *("evaluated_with_no_grad_alone", "evaluated_with_no_sign", "frozen_teacher", "compiled"),
    *("compiled_in_whole_graphs", "compiled_update", "updates_skipped_for_nan", "optimizers_that_clear_in_turn"),
    *("adversarial_evaluation", "update_that_raises", "tried_out_first", "pickled_and_scripted"),
    *("scaled_then_divided_in_place", "scaled_after_an_adversarial_evaluation", "evaluated_and_compiled"),
    *("exit_that_is_caught", "exit_that_is_caught_after_a_nan"),
    *("accumulation_without_dividing", "accumulation_with_a_short_last_window", "accumulation_by_a_factor_in_place"),
    *("accumulation_by_one_count_of_tokens", "accumulation_by_each_batchs_own_count", "accumulation_by_weights"),
    *("accumulation_under_a_scaler", "accumulation_with_a_line_for_the_last_batch", "attacked"),
    *("attacked_and_cleared_in_each_round", "gan", "gan_with_several_critic_updates"),
    *("gan_whose_generator_has_a_nan", "temperature_actor_and_critic", "new_optimizer_for_the_same_model"),
    *("resumed_with_a_scheduler_and_a_frozen_group", "resumed_with_a_scheduler_of_epochs", "distributed_checkpoint"),
    *("distributed_checkpoint_that_was_not_there", "batches_skipped_on_a_resume", "batches_loaded_in_advance"),
    *("several_batches_in_each_pass", "language_model", "language_model_that_shifts_its_ids"),
    *("tagger_with_an_embedding", "recommender_with_an_embedding", "slow_start"),
    *("nan_beside_a_loss_that_cannot_be_known", "accumulation_with_hooks_on_saved_tensors"),
)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    env = {"PATH": os.environ["PATH"], "OTEL_TRAIN_SERVE": "0", "OTEL_TRAIN_DIR": str(tmp_path_factory.mktemp("state"))}

    def output(*arguments):
        result = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)
        assert (result.returncode, "otel_train:" in result.stderr) == (0, False), result.stderr
        return result.stdout

    alone, launched = (
        {one["name"]: one for one in map(json.loads, output(*prefix, LOOPS, *NAMES).splitlines())}
        for prefix in ((), ("-m", "otel_train", "run", sys.executable))
    )
    return alone, launched, Metrics(output("-m", "otel_train", "dump"))


@pytest.mark.parametrize("name", NAMES)
def test_a_loop_is_exported_rightly_and_its_results_and_compilation_are_identical(outcomes, name):
    alone, launched, metrics = outcomes

    assert launched[name].pop("breaks") <= alone[name].pop("breaks")
    assert launched[name] == alone[name]
    assert metrics.state(run=name) == "complete"
    for selector, expected in alone[name]["expected"].items():
        (found,) = metrics.summary(f"{selector} run={name}").values()
        if str(expected).startswith(">"):
            assert found > float(expected[1:]), selector
        elif isinstance(expected, float):
            assert found == pytest.approx(expected, rel=1e-6), selector
        else:
            assert found == (float("inf") if expected == "inf" else expected), selector


def test_a_torch_that_lacks_a_hook_loses_that_signal_alone(processes, scrape):
    script = f"""
        sys.path.insert(0, "{LOOPS.parent}")
        import loops, torch
        from otel_train.integrations.pytorch import hooks
        os.environ["_OTEL_TRAIN_LAUNCH"] = "."
        del torch.amp.GradScaler, torch.nn.utils.clip_grads_with_norm_, torch._C._current_graph_task_id
        module = sys.modules["torch.utils.data.dataloader"]
        kept, module._BaseDataLoaderIter = module._BaseDataLoaderIter, None
        hooks.install()
        module._BaseDataLoaderIter = kept
        torch._C._current_graph_task_id = lambda: -1
        import torch.amp.grad_scaler
        torch.amp.GradScaler = torch.amp.grad_scaler.GradScaler
        loops.plain()
    """
    processes.python(script).finish()

    assert scrape().summary("step", "samples_total") == {"step": 6, "samples_total": None}


def test_recording_goes_on_wherever_a_signal_handlers_exception_lands(processes, scrape):
    script = """
        import itertools, torch, torch.distributed as dist
        from otel_train.integrations.ambient import ambient
        from otel_train.recording.process import sync_watch
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        model = torch.nn.Linear(2, 1)
        optimizer, loader = torch.optim.SGD(model.parameters(), 0.0), torch.utils.data.DataLoader(torch.ones(1, 2))
        def train(scale=1.0):
            (model(next(iter(loader))).sum() * scale).backward()
            dist.all_reduce(model.weight.grad)
            optimizer.step()
            torch.save({}, "checkpoint")
        def interrupt(frame, event, _):
            # Python runs a handler as a function begins, and after a call into C.
            if event in ("call", "c_return") and frame.f_globals["__name__"].startswith("otel_train."):
                if next(places) == place:
                    raise KeyboardInterrupt
        train()
        for place in itertools.count():
            places = itertools.count()
            try:
                sys.setprofile(interrupt)
                train()
                sys.setprofile(None)
                break
            except KeyboardInterrupt:
                train()
            before, waits = ambient.run.summary(), sync_watch._watch.waits_begun
            train()
            after = ambient.run.summary()
            assert [after[name] - before[name] for name in ("step", "samples")] == [1, 1], place
            assert sync_watch._watch.waits_begun > waits and not sync_watch.current_wait(), place
            assert after["stage"] == "training", place
        train(float("nan"))
        print(place)
    """

    assert int(processes.launch(script).finish().splitlines()[-1]) > 100
    assert scrape().summary("nonfinite_losses_total") == {"nonfinite_losses_total": 1}
