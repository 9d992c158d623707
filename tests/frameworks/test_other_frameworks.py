"""Tensors and launchers of the real frameworks, on CPU. `make test-frameworks` runs these."""

import pytest

from tests.frameworks.support import program
from tests.support.system import ROOT

PYTHON = program("frameworks", "python")

TENSORS = {
    "jax": "from jax.numpy import array as tensor",
    "tensorflow": "from tensorflow import constant as tensor",
    "tensorflow variable": "from tensorflow import Variable as tensor",
    "paddle": "from paddle import to_tensor as tensor",
    "mindspore": "from mindspore import Tensor as tensor",
}


@pytest.fixture(autouse=True)
def activated(monkeypatch):
    """msrun starts its workers with the `python` on PATH."""
    monkeypatch.setenv("PATH", str(PYTHON.parent), prepend=":")


@pytest.mark.parametrize("import_line", TENSORS.values(), ids=TENSORS)
def test_scalar_tensors_are_taken_and_larger_ones_dropped(processes, scrape, offline, import_line):
    script = f"""
        {import_line}
        with Run() as run:
            run.step(tensor(math.nan))
            run.step(tensor(2.5), step=tensor(7), tokens=tensor([3]), grad_norm=tensor([1.0, 2.0]))
    """
    processes.start(*offline, PYTHON, processes.script(script)).finish()

    metrics = scrape()
    assert [metrics.value(f"training_{name}") for name in ("loss", "step", "tokens_total")] == [2.5, 7, 3]
    assert (metrics.value("training_first_nonfinite_step"), metrics.dropped()) == (1, 1)


def test_a_jax_value_that_is_still_being_computed_is_not_waited_for(processes, offline):
    script = """
        import jax
        slow = jax.jit(lambda x: jax.lax.fori_loop(0, 300, lambda _, x: x @ x, x).sum())
        with Run() as run:
            loss = slow(jax.numpy.eye(512))
            run.step(loss)
            print(loss.is_ready())
        print(run.summary()["loss"])
    """

    assert processes.start(*offline, PYTHON, processes.script(script)).finish().split() == ["False", "512.0"]


def assert_one_run_of_two_ranks(metrics, launcher, name):
    ranks = metrics.select("training_rank_info")
    assert sorted(sample.labels["rank"] for sample in ranks) == ["0", "1"]
    assert len(metrics.by("run_id", "training_rank_info", launcher=launcher, run=name, world_size=2)) == 1
    assert metrics.by("rank", "training_rank_state", state="complete") == {"0": 1, "1": 1}


LAUNCHERS = {
    "paddle": [PYTHON, "-m", "paddle.distributed.launch", "--nproc_per_node=2"],
    "mindspore": [program("frameworks", "msrun"), "--worker_num=2", "--local_worker_num=2", "--join=True"],
    "openmpi": ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2", PYTHON],
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_real_launchers_ranks_form_one_run(processes, scrape, offline, launcher):
    processes.start(*offline, *LAUNCHERS[launcher], processes.script("Run().step(1.0)")).finish()

    assert_one_run_of_two_ranks(scrape(), launcher, "train")


def test_the_ray_example_is_one_run_whose_ranks_are_rays(processes, scrape, offline, tmp_path):
    env = {
        "RAY_USAGE_STATS_ENABLED": 0,
        "RAY_ADDRESS": "local",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,
        "HOME": tmp_path,
    }
    processes.start(*offline, PYTHON, ROOT / "examples/ray_train.py", "--steps=50", env=env).finish()

    metrics = scrape()
    assert_one_run_of_two_ranks(metrics, "ray", "ray-example")
    assert metrics.by("rank", "training_value", name="ray_world_rank") == {"0": 0, "1": 1}
    assert metrics.by("rank", "training_step") == {"0": 50, "1": 50}
