"""Following many files: rotations, the search, idle logs, and the limit on descriptors."""

import glob
import os

import pytest

from otel_train.logs.search import Search

WEEK = 7 * 86400


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def write_logs(following, count, age):
    for number in range(count):
        following.write("step=1 loss=1\n", f"job{number}.log", age)


@pytest.mark.parametrize("name", ["job.{}.log", "job.log.{}", "job-2026-01-{:02}.log"])
def test_a_rotated_file_never_returns_as_a_run(following, name):
    path = following.write("step=1 loss=nan\n")
    following.start()
    for step in range(2, 31):
        path.rename(path.with_name(name.format(step)))
        following.write(f"step={step} loss=nan\n")
        if step == 25:
            following.start()
        metrics = following.after()

    assert metrics.by("run", "training_nonfinite_losses_total", phase="train") == {"job": 30}


def test_a_log_that_is_renamed_while_it_is_closed_is_read_to_its_end(following):
    path = following.write("step=1 loss=1\n", age=WEEK)
    following.start()
    following.write("step=2 loss=nan\n")
    path.rename(path.with_name("job.1.log"))
    following.write("step=3 loss=1\n")
    following.after()

    assert following.after().by("run", "training_steps_total", phase="train") == {"job": 3}


def test_deleted_rotations_are_forgotten(following, state):
    path, sizes = following.write("step=100 loss=1\n"), []
    following.start()
    for step in range(101, 200):
        path.rename(path.with_name("job.old.log"))
        following.write(f"step={step} loss=1\n")
        following.after()
        sizes.append(next(state.glob("logs-*.json")).stat().st_size)

    assert sizes[-1] < sizes[30] + 200


@pytest.mark.parametrize("pattern", ["*", "**", "**/*.log", "*/b/*.log", "a/**/b/x.log", "**/.*", "[ac]/?.log", "no/*"])
def test_the_search_finds_what_glob_finds(tmp_path, pattern):
    search = Search(f"{tmp_path}/{pattern}")
    for name in ("x.log", "a/x.log", "a/b/x.log", "a/c/b/x.log", ".d/x.log", "a/.x.log", "c/y.log", "c/y.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
        search.refresh(1.0)

        assert search.files == set(filter(os.path.isfile, glob.glob(search.pattern, recursive=True)))


def test_a_folder_is_listed_again_only_once_it_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr("otel_train.logs.search._TICK_SECONDS", -1.0)
    monkeypatch.setattr("otel_train.logs.search._version", lambda folder: (0, versions.get(folder, 0)))
    versions, search = {}, Search(f"{tmp_path}/*")
    search.refresh(1.0)
    (tmp_path / "a").touch()
    assert (search.refresh(3.0), len(search.files)) == (False, 0)
    versions[str(tmp_path)] = 1
    assert (search.refresh(5.0), len(search.files)) == (True, 1)

    (tmp_path / "b").touch()
    assert (search.refresh(61.0), len(search.files)) == (True, 2)


def test_old_logs_hold_no_descriptor_and_their_folder_is_not_listed_for_each(following, monkeypatch):
    write_logs(following, 100, WEEK)
    before, listed, listdir = descriptors(), [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda folder: listed.append(folder) or listdir(folder))
    following.start()

    assert listed.count(str(following.folder)) == 1
    assert descriptors() - before < 5


def test_news_in_one_of_many_idle_logs_is_seen_and_saved_without_the_others(following, state):
    write_logs(following, 100, WEEK)
    following.start()
    whole = next(state.glob("logs-*.json")).read_bytes()
    following.write("step=2 loss=nan\nstep=3 loss=1\n", "job7.log")
    following.write("MemoryError\n", "job8.log")
    following.write("step=1 loss=nan\n", "new.log")
    assert following.after(2).value("training_nonfinite_losses_total", run="job7", phase="train") == 1
    assert following.after(3).state(run="job8") == "failed"
    assert next(state.glob("logs-*.json")).read_bytes() == whole

    # What they held can now be known only from the saved place.
    for name in ("job7.log", "job8.log", "new.log"):
        (following.folder / name).unlink()
    for _ in range(2):
        metrics = following.start()
        assert metrics.by("run", "training_steps_total", phase="train") == {"job7": 3, "job8": 1, "new": 1}
        assert metrics.state(run="job8") == "failed"


def test_past_the_limit_it_is_said_once_and_a_log_in_trouble_is_still_served(following, warnings):
    write_logs(following, 60, 0)
    before = descriptors()
    served = set(following.start(descriptors=160).by("run", "training_step"))
    assert len(served) == 28
    assert descriptors() - before <= 32 + 1
    assert set(following.after().by("run", "training_step")) == served

    left_out = min({f"job{number}" for number in range(60)} - served)
    following.write("step=2 loss=nan\n", f"{left_out}.log")
    assert following.after().value("training_nonfinite_losses_total", run=left_out, phase="train") == 1
    assert ["more than 28 ranks" in message for message in warnings()] == [True]
