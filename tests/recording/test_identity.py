import json
import os
import sys
from unittest.mock import Mock

import pytest

from otel_train.recording.identity.identify import identify
from tests.support.system import free_port

SLURM = "SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_JOB_ID=77 SLURM_JOB_NAME=bert"
INJECTED = "OTEL_TRAIN_JOB_NAME=llama OTEL_TRAIN_JOB_ID=uid"
MASTER = "MASTER_ADDR=node1 MASTER_PORT=29500"


@pytest.fixture
def identity_in(monkeypatch):
    def identity_in(variables, host="node1", name=None, run_id=None, rank=None):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["/code/pretrain.py"])
            patch.setattr(os, "uname", lambda: os.uname_result(("Linux", host, "", "", "")))
            for variable in variables.split():
                patch.setenv(*variable.split("=", 1))
            return identify(name, run_id, rank)

    return identity_in


LAUNCHES = [
    ("torchrun", "pretrain", "TORCHELASTIC_RUN_ID=abc RANK={rank} WORLD_SIZE=8 LOCAL_RANK=0"),
    ("torchrun", "pretrain", f"TORCHELASTIC_RUN_ID=none RANK={{rank}} WORLD_SIZE=8 LOCAL_WORLD_SIZE=4 {MASTER}"),
    ("torchrun", "bert", f"TORCHELASTIC_RUN_ID=none RANK={{rank}} WORLD_SIZE=8 {SLURM}"),
    ("torchrun", "llama", "TORCHELASTIC_RUN_ID=none RANK={rank} WORLD_SIZE=8 PET_MASTER_ADDR=llama-node-0-0.llama"),
    ("slurm", "bert", "SLURM_PROCID={rank} SLURM_NTASKS=8 SLURM_JOB_ID=77 SLURM_JOB_NAME=bert PMI_RANK={rank}"),
    ("slurm", "pretrain", "SLURM_PROCID={rank} SLURM_NTASKS=8 SLURM_JOB_ID=77 SLURM_JOB_NAME=bash RANK=-1"),
    ("openmpi", "pretrain", "OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE=8 PMIX_NAMESPACE=1615855617"),
    ("openmpi", "bert", f"OMPI_COMM_WORLD_RANK={{rank}} OMPI_COMM_WORLD_SIZE=8 {SLURM}"),
    ("kubeflow", "my-job", "RANK={rank} WORLD_SIZE=8 PET_NODE_RANK={rank} MASTER_ADDR=my-job-master-0"),
    ("ray", "pretrain", f"RAY_JOB_ID=01000000 RANK={{rank}} WORLD_SIZE=8 {MASTER}"),
    ("paddle", "pretrain", "PADDLE_TRAINER_ID={rank} PADDLE_TRAINERS_NUM=8 PADDLE_TRAINER_ENDPOINTS=a:1,b:2"),
    ("paddle", "pretrain", "PADDLE_GLOBAL_RANK={rank} PADDLE_GLOBAL_SIZE=8 PADDLE_MASTER=a:1"),
    ("mindspore", "pretrain", "MS_ROLE=MS_WORKER MS_NODE_ID={rank} MS_WORKER_NUM=8 MS_SCHED_HOST=a MS_SCHED_PORT=1"),
    ("environment", "pretrain", f"RANK={{rank}} WORLD_SIZE=8 {MASTER}"),
    ("jax", "gemma", "JAX_PROCESS_ID={rank} JAX_NUM_PROCESSES=8 JAX_COORDINATOR_ADDRESS=gemma-node-0-0.gemma:29500"),
    ("xgboost", "trees", "DMLC_TASK_ID={rank} DMLC_NUM_WORKER=8 DMLC_TRACKER_URI=trees-node-0-0.trees"),
    ("leaderworkerset", "my-set", "LWS_WORKER_INDEX={rank} LWS_GROUP_SIZE=8 LWS_LEADER_ADDRESS=my-set-3.my-set.team"),
    (
        "environment",
        "my-set",
        "RANK={rank} WORLD_SIZE=8 JOB_COMPLETION_INDEX={rank} MASTER_ADDR=my-set-gpus-0-0.my-set",
    ),
]


@pytest.mark.parametrize(("launcher", "name", "variables"), LAUNCHES)
def test_all_nodes_of_a_job_agree_on_its_name_and_id(identity_in, launcher, name, variables):
    first, second = (identity_in(variables.format(rank=rank), host) for rank, host in [(0, "node1"), (5, "node2")])

    assert first.key[:2] == second.key[:2]
    assert (second.launcher, second.key.run, second.key.rank, second.world_size) == (launcher, name, 5, 8)


@pytest.mark.parametrize(
    ("launcher", "name", "variables"), [one for one in LAUNCHES if "SLURM" not in one[2] and one[0] != "openmpi"]
)
def test_the_controllers_name_and_id_beat_the_launchers_but_not_the_users(identity_in, launcher, name, variables):
    variables = f"{variables.format(rank=5)} {INJECTED}"

    assert identity_in(variables).key == ("llama", "uid", 5)
    assert identity_in(f"{variables} OTEL_TRAIN_RUN=mine OTEL_TRAIN_RUN_ID=x").key == ("mine", "x", 5)


def test_the_pods_of_an_indexed_job_are_its_ranks(identity_in):
    first, second, other = (
        identity_in(f"JOB_COMPLETION_INDEX={host[-1]}", host) for host in ("bert-0", "bert-5", "gpt-0")
    )

    assert first.key.run_id == second.key.run_id != other.key.run_id
    assert (second.key.rank, second.world_size) == (5, None)


def test_pods_that_each_run_a_whole_torchrun_are_runs_of_their_own(identity_in):
    alone = f"{INJECTED} TORCHELASTIC_RUN_ID=none RANK=1 LOCAL_RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2"

    assert [identity_in(f"{alone} JOB_COMPLETION_INDEX={index}").key.run_id for index in (0, 3)] == ["uid", "uid-3"]
    assert identity_in(f"{alone} JOB_COMPLETION_INDEX=3 PET_NNODES=1:4").key.run_id == "uid"


@pytest.mark.parametrize("forwarded", ["", "OMPI_OTEL_TRAIN_JOB_NAME=llama OMPI_OTEL_TRAIN_JOB_ID=uid"])
def test_ranks_behind_sshd_agree_with_those_in_the_launchers_pod(identity_in, forwarded):
    mpi = f"OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=1 PMIX_NAMESPACE=7 {forwarded} OMPI_COMM_WORLD_RANK="
    local, remote = identity_in(f"{mpi}0 {INJECTED} JOB_COMPLETION_INDEX=0"), identity_in(f"{mpi}1", "node2")

    assert local.key[:2] == remote.key[:2]
    assert (remote.key == ("llama", "uid", 1)) == bool(forwarded)


def tf_config(kind, index):
    counts = {"ps": 1, "worker": 2, "chief": 1, "evaluator": 1}
    cluster = {name: [f"nmt-{name}-{n}.team.svc:2222" for n in range(count)] for name, count in counts.items()}
    return "TF_CONFIG=" + json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}}).replace(" ", "")


def test_a_tfjobs_chief_is_rank_0_and_its_evaluator_is_a_run_of_its_own(identity_in):
    trainers = [identity_in(tf_config(*task)) for task in [("chief", 0), ("worker", 0), ("worker", 1)]]

    assert [(one.key.run, one.key.rank, one.world_size) for one in trainers] == [("nmt", n, 3) for n in range(3)]
    assert len({one.key.run_id for one in trainers}) == 1
    assert identity_in(f"{tf_config('evaluator', 0)} {INJECTED}").key == ("llama", "uid-evaluator", 0)


def test_a_tfjobs_dynamic_workers_share_an_id(identity_in):
    sparse = 'TF_CONFIG={"sparseCluster":{"worker":{}},"task":{"type":"worker","index":N}}'
    first, second = (identity_in(sparse.replace(":N", f":{n}"), f"nmt-worker-{n}") for n in (0, 4))

    assert (second.key.run_id, second.key.rank, second.world_size) == (first.key.run_id, 4, None)


@pytest.mark.parametrize("text", ["{", "[]", "7", '{"task":3}', '{"task":{"type":"worker","index":"x"},"cluster":[1]}'])
def test_a_tf_config_that_cannot_be_read_is_ignored(identity_in, text):
    assert identity_in(f"TF_CONFIG={text}").launcher == "none"


def test_ray_train_workers_on_kuberays_head_and_on_its_other_pods_agree(identity_in, monkeypatch):
    def worker(rank, head, run="tune"):
        context = Mock(get_experiment_name=lambda: run, get_world_rank=lambda: rank, get_world_size=lambda: 2)
        ray = Mock(get_runtime_context=lambda: Mock(gcs_address=head, get_job_id=lambda: "01000000"))
        ray.train.get_context = lambda: context
        monkeypatch.setitem(sys.modules, "ray", ray)
        monkeypatch.setitem(sys.modules, "ray.train", ray.train)
        return identity_in(f"RAY_JOB_ID=01000000 RAY_CLUSTER_NAME=ray RAY_CLOUD_INSTANCE_ID=pod{rank} {INJECTED}").key

    first, second = worker(0, "10.0.0.1:6379"), worker(1, "ray-head-svc.team.svc.cluster.local:6379")
    assert second == ("tune", first.run_id, 1)
    assert worker(0, "10.0.0.1:6379", "other").run_id != first.run_id


def test_real_jax_processes_take_their_place_from_jax(processes, scrape):
    script = f"""
        import jax
        jax.distributed.initialize("127.0.0.1:{(port := free_port())}", 2, int(os.environ["INDEX"]),
                                   coordinator_bind_address="127.0.0.1:{port}")
        Run().step(int(os.environ["INDEX"]))
    """
    for job in [processes.python(script, {"INDEX": index}) for index in range(2)]:
        job.finish()

    assert scrape().by("rank", "training_loss") == {"0": 0, "1": 1}
    assert len(scrape().by("run_id", "training_rank_info", world_size=2, launcher="jax")) == 1


def test_a_node_that_calls_itself_localhost_agrees_with_the_others(identity_in):
    leader = identity_in("RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=29500", "node1")

    assert leader.key.run_id == identity_in(f"RANK=1 WORLD_SIZE=2 {MASTER}", "node2").key.run_id


def test_ranks_with_no_address_are_one_run_if_one_launcher_started_them(identity_in):
    def id_of(rank, size, launch):
        return identity_in(f"RANK={rank} WORLD_SIZE={size} _OTEL_TRAIN_LAUNCH={launch}").key.run_id

    assert id_of(0, 2, "/a") == id_of(1, 2, "/a") != id_of(1, 2, "/b")
    assert id_of(0, 1, "/a") != id_of(0, 1, "/a")


def test_unrelated_jobs_get_different_ids(identity_in):
    local = "TORCHELASTIC_RUN_ID=none RANK=0 WORLD_SIZE=1 LOCAL_WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=1"
    identities = [
        *(identity_in(""), identity_in(""), identity_in(local, "node1"), identity_in(local, "node2")),
        *(identity_in(f"{local} TORCHELASTIC_ERROR_FILE=/tmp/{launch}/attempt_0/0/error.json") for launch in "ab"),
    ]

    assert len({identity.key.run_id for identity in identities}) == 6


def test_arguments_beat_our_variables_which_beat_the_launchers(identity_in):
    ours = f"{SLURM} OTEL_TRAIN_RUN=mine OTEL_TRAIN_RUN_ID=x"

    assert identity_in(SLURM).key == ("bert", "77", 1)
    assert identity_in(ours).key == ("mine", "x", 1)
    assert identity_in(ours, name="given", run_id="y", rank=0).key == ("given", "y", 0)


@pytest.mark.parametrize("role", ["MS_ROLE=MS_SCHED", tf_config("ps", 0)], ids=["MindSpore", "TensorFlow"])
def test_a_scheduler_or_parameter_server_is_not_a_rank(start_run, state, monkeypatch, role):
    monkeypatch.setenv(*role.split("=", 1))
    start_run().step(1.0)

    assert not state.exists()


def test_two_live_processes_that_claim_one_rank_stay_apart(processes, scrape):
    jobs = [processes.python(f"Run('job', run_id='a').step({loss}); pause()") for loss in (1, 2, 3)]
    for job in jobs:
        job.line()

    losses = scrape().by("run_id", "training_loss")
    assert (sorted(losses), sorted(losses.values())) == (["a", "a~2", "a~3"], [1, 2, 3])
    assert sorted(job.log.count("already running") for job in jobs) == [0, 1, 1]


def test_two_runs_in_one_process_stay_apart_and_alive(start_run, processes):
    for loss in (1, 2):
        start_run(run_id="a").step(loss)

    dump = processes.otel_train("dump").finish()
    assert dump.count('state="running"} 1') == 2


def test_a_restart_by_real_torchrun_keeps_the_id(processes, scrape):
    script = """
        with Run() as run:
            assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
    """
    processes.torchrun(script, "--max-restarts=1").finish()

    metrics = scrape()
    assert (metrics.state(run="train"), metrics.value("training_restarts_total")) == ("complete", 1)


def test_spawned_ranks_take_their_place_from_the_process_group(processes, scrape, tmp_path):
    script = f"""
        import torch
        def train(rank):
            torch.distributed.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
            Run().step(rank)
            torch.distributed.barrier()
            torch.distributed.destroy_process_group()
        if __name__ == "__main__":
            torch.multiprocessing.spawn(train, nprocs=2)
    """
    processes.python(script, env={"GLOO_SOCKET_IFNAME": "lo"}).finish()

    assert scrape().by("rank", "training_loss") == {"0": 0, "1": 1}
    assert len(scrape().by("run_id", "training_rank_info", world_size=2)) == 1
