"""Unmodified jobs under real Ray Train and Open MPI, with nothing of ours but an injected folder."""

import sys

import pytest

from otel_train.launcher.injection import inject
from tests.frameworks.support import program

PYTHON = program("frameworks", "python")

RAY_JOB = """
    import ray.train.torch, torch
    def train():
        model = ray.train.torch.prepare_model(torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(5):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        if ray.train.get_context().get_world_rank() == 1:
            time.sleep(2)
            raise ValueError("bad batch")
    ray.init(num_cpus=3, include_dashboard=False)
    ray.train.torch.TorchTrainer(
        train, scaling_config=ray.train.ScalingConfig(num_workers=2), run_config=ray.train.RunConfig(name="tuning")
    ).fit()
"""


@pytest.fixture
def copy(tmp_path):
    inject(tmp_path / "copy")
    return tmp_path / "copy"


@pytest.mark.parametrize("v2", [1, 0], ids=["V2", "V1"])
def test_a_ray_train_worker_ends_as_its_function_does(processes, scrape, offline, copy, tmp_path, v2):
    env = {"PYTHONPATH": copy, "HOME": tmp_path, "RAY_USAGE_STATS_ENABLED": 0, "RAY_TRAIN_V2_ENABLED": v2}
    processes.start(*offline, PYTHON, processes.unmodified(RAY_JOB), env=env).finish(1)

    metrics = scrape()
    assert [metrics.state(rank=rank) for rank in (0, 1)] == ["complete", "failed"]
    assert metrics.by("rank", "training_step") == {"0": 5, "1": 5}
    # V1 joins the process group before its workers know the run's name.
    assert list(metrics.by("run", "training_step", rank=0)) == ["tuning" if v2 else "default_worker"]
    assert len(metrics.by("run_id", "training_rank_info", world_size=2)) == 1


def test_mpirun_passes_the_folder_and_the_job_to_a_node_that_gets_no_variables(processes, offline, copy, tmp_path):
    ssh = tmp_path / "login"
    ssh.write_text('#!/bin/sh\nshift; exec env -i PATH=/usr/bin:/bin sh -c "$*"')
    ssh.chmod(0o755)
    env = {
        "PYTHONPATH": copy,
        "OMPI_MCA_mca_base_envar_file_prefix": copy / "openmpi.conf",
        "OMPI_OTEL_TRAIN_JOB_NAME": "llama",
        "OMPI_OTEL_TRAIN_JOB_ID": "uid",
    }
    script = processes.unmodified("""
        from otel_train.recording.identity.identify import identify
        facts = *identify(None, None, None).key, "_otel_train_imports" in sys.modules, "OTEL_TRAIN_DIR" in os.environ
        sys.stdout.write(" ".join(map(str, facts)) + "\\n")  # With one write, the ranks' lines do not mix.
    """)
    # A job's own -x must keep working beside ours.
    mpirun = ("mpirun", "--allow-run-as-root", "--mca", "plm_rsh_agent", ssh, "-x", "A=1", "-H", "localhost,node2")
    output = processes.start(*offline, *mpirun, sys.executable, script, env=env).finish()

    assert sorted(output.splitlines()) == ["llama uid 0 True True", "llama uid 1 True False"]
