"""What becomes of a log that says no more: its rates, whether it can show an end, and its writer's exit."""

import subprocess

import pytest

OPEN_ENDED = {
    "MindSpore": "epoch: 1 step: 1, loss is 2.0\nepoch: 1 step: 2, loss is 1.9\n",
    "CSV": "step,loss\n1,2.0\n2,1.9\n",
}


@pytest.fixture
def hold():
    """Starts a process that holds a file open until it is killed."""
    started = []

    def hold(path, mode="a"):
        with path.open(mode) as file:
            started.append(subprocess.Popen(["sleep", "600"], stdout=file))
        return started[-1]

    yield hold
    for process in started:
        end(process)


def end(process):
    process.kill()
    process.wait()


def later(following):
    """The looks are far enough apart for a scan of the processes at each, also on a busy machine."""
    return [following.after(30) for _ in range(3)][-1]


def test_a_stalled_log_has_no_rate_and_no_time_left_until_it_goes_on(following):
    following.start()
    for step in range(1, 9):
        following.write(f"step={step}/100 loss=1 tokens/s=500 steps/s=2\n")
        following.after(5)
    assert following.after(290).value("training_tokens_per_second") == 500

    metrics = following.after(20)
    assert (metrics.value("training_tokens_per_second"), metrics.value("training_steps_per_second")) == (0, 0)
    assert metrics.select("training_eta_seconds") == []

    following.write("step=9/100 loss=1 tokens/s=400\n")
    assert following.after().value("training_tokens_per_second") == 400


@pytest.mark.parametrize(
    ("text", "marks"),
    [
        *((text, 1) for text in OPEN_ENDED.values()),
        ("[rank0]: step=1 loss=1\n[rank1]: step=1 loss=1\n", 1),
        ("step=1/100 loss=1\n", 0),
        ("{'loss': 2.0, 'learning_rate': 1e-05, 'epoch': 0.5}\n", 0),
    ],
)
def test_one_rank_says_that_its_log_cannot_show_an_end(following, text, marks):
    following.write(text)

    assert len(following.start().select("training_open_ended")) == marks


@pytest.mark.parametrize("text", OPEN_ENDED.values(), ids=OPEN_ENDED)
def test_a_job_with_no_end_to_show_is_complete_once_its_writer_has_exited(following, hold, text):
    writer = hold(following.write(text))
    following.start()
    assert later(following).state() == "running"
    end(writer)

    metrics = later(following)
    assert (metrics.state(), metrics.summary("failures_total")) == ("complete", {"failures_total": 0})


def test_a_job_goes_on_while_another_process_holds_its_log_and_again_if_lines_come(following, hold):
    path = following.write("step=1 loss=1\n")
    first = hold(path)
    following.start()
    later(following)
    second = hold(path)
    end(first)
    assert later(following).state() == "running"
    end(second)
    assert later(following).state() == "complete"

    following.write("step=2 loss=1\n")
    metrics = following.after()
    assert (metrics.state(), metrics.value("training_restarts_total")) == ("running", 0)


@pytest.mark.parametrize(
    ("text", "mode", "looks", "last_words", "outcome"),
    [
        ("step=1 loss=1\n", "r", 3, "", "running"),
        ("step=1 loss=1\n", "a", 0, "", "running"),
        ("step=1/100 loss=1\n", "a", 3, "", "running"),
        ("step=1 loss=1\n", "a", 3, "MemoryError\n", "failed"),
    ],
    ids=["a reader", "one append", "short of its total", "an error"],
)
def test_other_exits_complete_nothing(following, hold, text, mode, looks, last_words, outcome):
    process = hold(following.write(text), mode)
    following.start()
    following.after(2)
    for _ in range(looks):
        following.after(30)
    following.write(last_words)
    end(process)

    assert later(following).state() == outcome


def test_a_writer_that_closes_its_log_and_lives_on_has_not_ended(following):
    with following.write("step=1 loss=1\n").open("a"):
        following.start()
        later(following)

    assert later(following).state() == "running"


def test_a_job_is_complete_although_the_launcher_that_opened_its_log_lives_on(following, hold):
    path = following.write("step=1 loss=1\n")
    with path.open("a"):
        job = hold(path)
        following.start()
        later(following)
        end(job)

    assert later(following).state() == "complete"
