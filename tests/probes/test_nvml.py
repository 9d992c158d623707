"""The real pynvml against tests/support/fake_nvml.c, in processes of their own since NVML loads once."""

import pytest

from tests.support.fake_torch import GB, uuid_of
from tests.support.servers import assert_promtool_accepts
from tests.support.system import ROOT, wait_for

NVML_METRICS = (
    "device_memory_used_bytes",
    "device_memory_capacity_bytes",
    "utilization_ratio",
    "temperature_celsius",
    "power_watts",
)


@pytest.fixture
def train_on(processes, fake_nvml):
    def train_on(*devices, rank=0, **env):
        """Devices are (size in GB, UUID) in CUDA's order. The script's last line sets the faults to come."""
        script = f"""
            import threading
            from otel_train.recording.background import probe_runner
            from tests.support.fake_torch import GB, Device, FakeTorch
            probe_runner.INTERVAL_SECONDS, probe_runner.HUNG_SECONDS = 0.05, 1.0
            cuda = FakeTorch(*(Device(size * GB, uuid) for size, uuid in {devices})).install().cuda
            with Run(run_id="a", rank={rank}) as run:
                for device in cuda.devices:
                    device.use(1 * GB, 2 * GB)
                cuda.set_device(0)
                run.step(1.0, lr=1, epoch=1, tokens=1, samples=1, grad_norm=1)
                print(flush=True)
                is_over = threading.Event()
                def keep_stepping():
                    while not is_over.wait(0.05):
                        run.step(1.0)
                (stepper := threading.Thread(target=keep_stepping, daemon=True)).start()
                for faults in sys.stdin:
                    os.environ["FAKE_NVML_FAULTS"] = faults
                is_over.set()
                stepper.join()
        """
        return processes.paused(script, {"LD_LIBRARY_PATH": fake_nvml, "PYTHONPATH": ROOT, **env})

    return train_on


def inject(job, faults):
    print(faults, file=job.stdin, flush=True)


@pytest.fixture
def probed(scrape):
    def probed(gpus=1):
        """A scrape from after each NVML probe has had its turn, and the allocator one more."""
        wait_for(lambda: len(scrape().select("otel_train_probe_success", probe="nvml_power")) == gpus)
        beat = scrape().select("training_heartbeat_timestamp_seconds")
        wait_for(lambda: scrape().select("training_heartbeat_timestamp_seconds") != beat)
        return scrape()

    return probed


def readings(metrics, **labels):
    return [metrics.value(f"training_gpu_{name}", **labels) for name in NVML_METRICS]


def failing(metrics):
    return {sample.labels["probe"] for sample in metrics.select("otel_train_probe_success") if not sample.value}


def healthy(board):
    return [3 * GB, (board + 1) * 20 * GB, (90 + board) / 100, 60 + board, 300.5 + board]


@pytest.mark.parametrize(
    ("visible", "boards"),
    [("2", [2]), ("3,1", [3, 1]), (f"GPU-{uuid_of(1)}", [1]), ("0,1", [3, 2])],
    ids=["index", "list", "uuid", "CUDA's order differs"],
)
def test_each_gpu_is_matched_by_uuid(train_on, probed, visible, boards):
    job = train_on(*[((board + 1) * 20, uuid_of(board)) for board in boards], CUDA_VISIBLE_DEVICES=visible)

    metrics = probed(len(boards))
    for index, board in enumerate(boards):
        assert readings(metrics, gpu=index) == healthy(board)
        assert metrics.value("training_gpu_info", gpu=index, uuid=f"GPU-{uuid_of(board)}") == 1
    assert (failing(metrics), job.log) == (set(), "")
    assert_promtool_accepts(metrics.text)


def test_a_rank_without_a_gpu_reports_none_and_leaves_nvml_unloaded(processes, fake_nvml, scrape):
    script = "import torch; Run().step(1.0); time.sleep(1.5); print('nvidia-ml' in open('/proc/self/maps').read())"
    job = processes.python(script, {"LD_LIBRARY_PATH": fake_nvml, "CUDA_VISIBLE_DEVICES": ""})

    assert job.finish() == "False\n"
    assert "training_gpu" not in scrape().text


def test_the_limit_leaves_out_what_the_driver_and_others_hold(train_on, probed):
    train_on((20, uuid_of(0)))

    # Of the 3 GB in use 2 are the allocator's own, and the driver keeps 1 more.
    assert probed().value("training_gpu_memory_limit_bytes") == 18 * GB


def test_unified_memory_costs_only_the_memory_samples(train_on, probed):
    job = train_on((20, uuid_of(0)), FAKE_NVML_FAULTS="memory_v2=3 memory_v1=3")

    metrics = probed()
    assert readings(metrics) == [None, None, *healthy(0)[2:]]
    assert (failing(metrics), job.log) == (set(), "")


def test_an_old_driver_is_asked_the_old_way(train_on, probed):
    train_on((20, uuid_of(0)), FAKE_NVML_FAULTS="memory_v2=13 temperature_v=13")

    assert readings(probed()) == [4 * GB, *healthy(0)[1:]]


SLICE = "00000013-aaaa-bbbb-cccc-dddddddddddd"


@pytest.mark.parametrize(
    ("cuda_uuid", "env"),
    [
        (SLICE, {"FAKE_NVML_MIG": 2}),
        (uuid_of(3), {"FAKE_NVML_MIG": 1}),
        (uuid_of(3), {"FAKE_NVML_MIG": 2, "CUDA_VISIBLE_DEVICES": f"MIG-{SLICE}"}),
    ],
    ids=["CUDA names the slice", "the only slice", "the visible slice"],
)
def test_under_mig_memory_is_the_slices_and_utilisation_is_absent(train_on, probed, cuda_uuid, env):
    job = train_on((10, cuda_uuid), **env)

    metrics = probed()
    assert readings(metrics) == [3 * GB, 10 * GB, None, 63, 303.5]
    assert metrics.value("training_gpu_memory_limit_bytes") == 8 * GB
    assert metrics.by("uuid", "training_gpu_info") == {f"GPU-{uuid_of(3)}": 1}
    assert (failing(metrics), job.log) == (set(), "")


def test_a_slice_that_cannot_be_told_from_others_is_not_guessed(train_on, probed):
    train_on((10, uuid_of(3)), FAKE_NVML_MIG=2)

    metrics = probed()
    assert readings(metrics) == [None, None, None, 63, 303.5]
    assert metrics.value("training_gpu_memory_limit_bytes") == 10 * GB


@pytest.mark.parametrize("fault", ["no library", "driver not loaded"])
def test_a_missing_driver_costs_only_nvmls_samples(train_on, probed, tmp_path, fault):
    (tmp_path / "libnvidia-ml.so.1").touch()
    env = {"LD_LIBRARY_PATH": tmp_path} if fault == "no library" else {"FAKE_NVML_FAULTS": "init=9"}
    job = train_on((20, uuid_of(0)), **env)

    metrics = probed()
    assert readings(metrics) == [None] * 5
    assert metrics.value("training_gpu_memory_allocated_bytes") == 1 * GB
    assert (len(failing(metrics)), len(job.log.splitlines())) == (6, 1)


def test_a_lost_gpu_costs_only_its_own_samples(train_on, probed, scrape):
    job = train_on((20, uuid_of(0)), (40, uuid_of(1)))
    probed(2)
    inject(job, "memory_v2@1=15 utilization@1=15 temperature_v@1=15 temperature_old@1=15 power@1=15")

    wait_for(lambda: readings(scrape(), gpu=1) == [None] * 5)
    assert readings(scrape(), gpu=0) == healthy(0)
    assert scrape().by("gpu", "otel_train_probe_success", probe="nvml_power") == {"0": 1, "1": 0}
    (warning,) = job.log.splitlines()
    assert "GPU is lost" in warning

    inject(job, "")
    wait_for(lambda: readings(scrape(), gpu=1) == healthy(1))


def test_a_call_that_hangs_costs_only_its_sample_and_the_process_can_exit(train_on, probed, scrape):
    job = train_on((20, uuid_of(0)))
    probed()
    inject(job, "utilization=hang")
    wait_for(lambda: failing(scrape()) == {"nvml_utilization"})
    assert readings(scrape()) == [3 * GB, 20 * GB, None, 60, 300.5]

    inject(job, "power=3")
    wait_for(lambda: readings(scrape()) == [3 * GB, 20 * GB, None, 60, None])
    job.finish()
    assert scrape().state() == "complete"
    assert len(job.log.splitlines()) == 1
