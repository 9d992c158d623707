import os

import pytest

from tests.support.metrics import Metrics
from tests.support.system import is_running, wait_for


def test_a_forked_worker_does_not_keep_a_killed_rank_alive(processes, autostart_url):
    script = """
        run = Run("job", run_id="a")
        run.step(1.0)
        worker = os.fork()
        if not worker:
            time.sleep(100)
        pause(worker)
    """
    first = processes.python(script)
    worker = int(first.line())
    assert wait_for(lambda: Metrics.fetch(autostart_url)).state() == "running"

    first.stop()
    assert Metrics.fetch(autostart_url).state() == "killed"

    processes.paused(script)
    metrics = Metrics.fetch(autostart_url)
    assert (metrics.state(), metrics.by("run_id", "training_restarts_total")) == ("running", {"a": 1})
    assert is_running(worker)
    os.kill(worker, 9)


def test_whatever_a_forked_worker_does_leaves_the_rank_alone(processes, scrape):
    job = processes.paused("""
        with Run("job") as run:
            run.step(1.0)
            if not os.fork():
                run.step(math.nan)
                Run("job").step(math.nan)
                raise ValueError("in the worker")
            os.wait()
            pause()
    """)

    metrics = scrape()
    assert (metrics.state(), metrics.value("training_loss", phase="train")) == ("running", 1)
    assert "in the worker" in job.log


def test_terminating_a_worker_is_not_asking_the_rank_to_stop(processes, scrape):
    processes.python("""
        run = Run()
        for _ in range(50):
            worker = os.fork()
            if not worker:
                time.sleep(100)
            os.kill(worker, signal.SIGTERM)
            assert os.waitpid(worker, 0)[1] == signal.SIGTERM
        signal.raise_signal(signal.SIGKILL)
    """).finish(-9)

    assert scrape().state() == "killed"


def test_real_data_loader_workers_are_not_ranks(processes, scrape):
    script = """
        import torch
        loader = torch.utils.data.DataLoader(range(8), num_workers=2, multiprocessing_context="fork")
        with Run() as run:
            for batch in run.batches(loader):
                run.step(batch.sum())
    """
    processes.python(script).finish()

    metrics = scrape()
    assert (metrics.state(), metrics.value("training_data_wait_seconds_count")) == ("complete", 8)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_that_run_the_scripts_top_level_again_are_not_ranks(processes, scrape, method):
    processes.python(f"""
        import multiprocessing
        run = Run()
        if __name__ == "__main__":
            with multiprocessing.get_context("{method}").Pool(2) as pool:
                run.step(sum(pool.map(abs, [1, 2])))
    """).finish()

    assert (scrape().state(), scrape().value("training_loss", phase="train")) == ("complete", 3)
