"""Several trainings in one launched process, and accelerate's loops."""

import textwrap

import pytest

from otel_train.store.viewing import views_of

PRELUDE = """
    import threading, torch
    from torch import nn
    def make():
        model = nn.Linear(4, 1)
        return model, torch.optim.SGD(model.parameters(), 0.01)
    def train(model, optimizer, steps, loss, between=lambda: None):
        for _ in range(steps):
            optimizer.zero_grad()
            (model(torch.ones(4)).sum() * 0 + loss).backward()
            between()
            optimizer.step()
"""


@pytest.fixture
def runs_of(processes, scanner):
    """Returns each run's id, state, step, loss and restarts."""

    def runs_of(code, status=0):
        job = processes.launch(textwrap.dedent(PRELUDE) + textwrap.dedent(code), "--run-id=7")
        job.finish(status)
        assert "internal error" not in job.log
        runs_of.log = job.log
        ranks = sorted(views_of(scanner.scan()), key=lambda rank: rank.started)
        return [(one.key.run_id, one.state, one.progress.step, one.loss.last, one.restarts) for one in ranks]

    return runs_of


def test_each_trial_has_a_run_and_only_the_last_fails_with_the_process(runs_of):
    script = """
        for trial in (1, 2):
            train(*make(), 5 * trial, trial)
        made_in_advance = [make(), make()]
        for trial, pair in enumerate(made_in_advance, 3):
            train(*pair, 5 * trial, trial)
        raise ValueError
    """
    assert runs_of(script, 1) == [
        ("7", "complete", 5, 1, 0),
        ("7.2", "complete", 10, 2, 0),
        ("7.3", "complete", 15, 3, 0),
        ("7.4", "failed", 20, 4, 0),
    ]


def test_past_the_limit_the_last_run_goes_on_with_one_warning(runs_of):
    runs = runs_of("kept = [train(*(pair := make()), 2, trial) or pair for trial in range(40)]")

    assert (len(runs), runs[-1]) == (32, ("7.32", "complete", 18, 39, 0))
    assert runs_of.log.count("has trained 32 models") == 1


def test_a_training_goes_on_in_its_own_run_after_a_probe(runs_of):
    script = """
        main = make()
        for _ in range(3):
            train(*main, 20, 1)
            train(*make(), 5, 9)
        train(*main, 20, 1)
    """
    assert runs_of(script) == [("7.2", "complete", 5, 9, 0), ("7", "complete", 80, 1, 1)]


def test_two_threads_have_a_run_each_which_ends_with_its_thread(runs_of):
    script = """
        from otel_train.store.directory import StateDirectory
        from otel_train.store.scanner import Scanner
        together, may_end = threading.Barrier(2), threading.Event()
        def work(pair, loss):
            train(*pair, 20, loss, together.wait)
            if loss == 2:
                may_end.wait()
                train(*pair, 10, loss)
        threads = [threading.Thread(target=work, args=(make(), loss)) for loss in (1, 2)]
        for thread in threads:
            thread.start()
        threads[0].join()
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
        states = sorted(rank.state for rank in Scanner(StateDirectory()).scan().ranks)
        may_end.set()
        assert states == ["complete", "running"], states
    """
    assert sorted(run[1:] for run in runs_of(script)) == [("complete", 20, 1, 0), ("complete", 30, 2, 0)]


def test_accelerate_gives_a_short_windows_own_loss_and_each_ranks_own_batches(processes, scrape):
    script = """
        import torch
        from accelerate import Accelerator
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                mask = torch.tensor([1, 1, 1, 0])
                return ({"input_ids": torch.ones(4), "attention_mask": mask} for _ in range(24))
        accelerator, model = Accelerator(gradient_accumulation_steps=8, cpu=True), torch.nn.Linear(4, 1)
        optimizer, loader = torch.optim.SGD(model.parameters(), 0.1), torch.utils.data.DataLoader(Stream(), 4)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        for batch in (batch for _ in range(2) for batch in loader):
            with accelerator.accumulate(model):
                accelerator.backward(model(batch["input_ids"]).mean() * 0 + 4)
                optimizer.step()
                optimizer.zero_grad()
        accelerator.end_training()
    """
    processes.launch(script, ranks=2).finish()

    for rank in (0, 1):
        figures = scrape().summary(
            *(f"{name} rank={rank}" for name in ("step", "loss", "samples_total", "tokens_total"))
        )
        assert list(figures.values()) == [2, pytest.approx(4), 24, 72]
