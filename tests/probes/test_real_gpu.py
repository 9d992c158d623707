"""What only real hardware can prove. `make test-gpu` runs these."""

import math
import threading

import pytest
import torch

from tests.support.system import wait_for

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]

MIB = 2**20


def keep_the_gpu_busy():
    """Returns an event that completes in a second or two."""
    torch.cuda._sleep(3 * 10**9)
    done = torch.cuda.Event()
    done.record()
    return done


def test_steps_never_wait_and_lose_nothing(start_run):
    run = start_run()
    losses = torch.tensor([*range(99), math.nan], device="cuda")
    run.step(losses[0])
    busy = keep_the_gpu_busy()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for loss in losses[1:]:
            run.step(loss)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not busy.query()

    run.close()
    summary = run.summary()
    assert [summary[key] for key in ("num_steps", "average_loss", "nonfinite_losses", "values_dropped")] == [
        100,
        49,
        1,
        0,
    ]


def test_memory_agrees_with_torch_and_nvml_finds_the_device(start_run, scrape):
    run = start_run()
    block = torch.empty(512 * MIB, dtype=torch.uint8, device="cuda")
    run.step(1.0)
    peak = torch.cuda.max_memory_allocated()
    del block
    torch.cuda.reset_peak_memory_stats()
    run.step(1.0)

    wait_for(lambda: scrape().value("otel_train_probe_success", probe="nvml_power") is not None)
    metrics = scrape()
    assert all(sample.value for sample in metrics.select("otel_train_probe_success"))
    assert metrics.value("training_gpu_memory_allocated_peak_bytes") == peak
    assert metrics.value("training_gpu_memory_allocated_bytes") == torch.cuda.memory_allocated()
    reachable = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
    wait_for(lambda: abs(scrape().value("training_gpu_memory_limit_bytes") - reachable) < 128 * MIB)


def test_a_real_oom_is_counted_and_named(processes, scrape):
    processes.python("import torch\nwith Run(): torch.empty(2**42, device='cuda')").finish(1)

    assert scrape().value("training_gpu_ooms_total") == scrape().value("training_failures_total", reason="oom") == 1


def test_cuda_stays_uninitialised(processes):
    script = "import torch; Run().step(1.0); time.sleep(2); print(torch.cuda.is_initialized())"

    assert processes.python(script).finish() == "False\n"


def test_graph_captures_succeed_with_a_loss_pending_and_scrapes_running(start_run, scrape):
    run, total, stop = start_run(), torch.zeros((), device="cuda"), threading.Event()

    def keep_reading():
        while not stop.wait(0.001):
            run.summary()
            scrape()

    threading.Thread(target=keep_reading, daemon=True).start()
    try:
        for _ in range(100):
            run.step(total)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                total += 1
                run.log({"capturing": 1})
            graph.replay()
    finally:
        stop.set()

    run.close()
    assert (total.item(), run.summary()["loss"]) == (100, 99)
