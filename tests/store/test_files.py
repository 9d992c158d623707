import os
import random
import shutil
import stat
from pathlib import Path

import pytest

from otel_train import catalog
from otel_train.catalog import Metric
from otel_train.store import layout
from otel_train.store.claim import Claim
from otel_train.store.directory import StateDirectory
from otel_train.store.layout import RankKey
from otel_train.store.writer import RankWriter
from tests.support.servers import assert_promtool_accepts
from tests.support.system import require


@pytest.fixture
def victim(start_run, state):
    """The file of an ended rank, beside a healthy rank."""
    with start_run("victim") as run:
        run.step(1.0, tokens=1)
    (path,) = state.glob("*.rank")
    start_run("healthy").step(2.0)
    return path


def overwrite(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


RECORDS_AT = layout.HEADER.size + layout.SLOT_COUNT * layout.SLOT_SIZE
DAMAGE = {
    "empty": (lambda path: os.truncate(path, 0), "damaged"),
    "cut in the slots": (lambda path: os.truncate(path, 1001), "damaged"),
    "cut in the records": (lambda path: os.truncate(path, RECORDS_AT + 1000), "damaged"),
    "zeroed": (lambda path: overwrite(path, 0, bytes(path.stat().st_size)), "damaged"),
    "slots zeroed": (lambda path: overwrite(path, layout.HEADER.size, bytes(8192)), "damaged"),
    "a flipped byte": (lambda path: overwrite(path, RECORDS_AT + 500, b"~"), "damaged"),
    "foreign": (lambda path: path.write_text("some notes\n" * 5000), "damaged"),
    "renamed": (lambda path: path.rename(path.with_name("copy.rank")), "damaged"),
    "newer": (lambda path: overwrite(path, 0, layout.HEADER.pack(layout.MAGIC, 2, 0)), "newer"),
    "fifo": (lambda path: (path.unlink(), os.mkfifo(path)), "unreadable"),
    "folder": (lambda path: (path.unlink(), path.mkdir()), "unreadable"),
    "link": (lambda path: path.symlink_to(path.rename(path.with_suffix(".moved"))), "unreadable"),
}


@pytest.mark.parametrize(("damage", "reason"), DAMAGE.values(), ids=DAMAGE)
def test_an_unusable_file_is_skipped_with_one_message_and_a_count(victim, scrape, warnings, damage, reason):
    scrape()
    damage(victim)
    scrape()

    metrics = scrape()
    assert metrics.by("run", "training_loss") == {"healthy": 2}
    assert metrics.active("reason", "otel_train_files_skipped") == reason
    assert len(warnings()) == 1


def test_no_damage_to_one_file_breaks_the_scrape(victim, scrape):
    rng, original = random.Random(0), victim.read_bytes()
    for _ in range(300):
        victim.write_bytes(original)
        for _ in range(rng.randint(1, 20)):
            overwrite(
                victim, rng.randrange(rng.choice([64, 1200, 24_000])), rng.choice([b"\xff" * 8, rng.randbytes(3)])
            )

        assert scrape().value("training_loss", run="healthy", phase="train") == 2


def test_a_metric_from_a_later_release_is_served_and_an_unknown_formula_costs_one_series(state, clock, scrape):
    writer = RankWriter(RankKey("job", "a", 0), clock.wall())
    writer.slots[layout.HEARTBEAT] = clock.wall()
    slot = writer.series(Metric("training.future.energy", catalog.COUNTER, "Energy used.", "J"), {"source": "grid"})
    writer.slots[slot] = 7.0
    writer.derive(catalog.MFU, None, "not invented yet", slot)
    claim = Claim.take(StateDirectory(state), writer.attempt.key)
    claim.publish(writer)

    metrics = scrape()
    assert metrics.value("training_future_energy_joules_total", source="grid", run="job") == 7
    assert (metrics.state(), metrics.value("training_mfu_ratio")) == ("running", None)
    assert_promtool_accepts(metrics.text)
    claim.release()


def modes(folder):
    return {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())}


def test_a_given_directory_is_readable_by_other_users_whatever_the_umask(processes, state):
    processes.python("os.umask(0o077); Run()").finish()

    (command,) = state.glob("*.command")
    assert command.stat().st_mode & 0o777 == 0o600  # Its secrets are not masked yet.
    command.unlink()
    assert modes(state) == {0o755, 0o644}


@pytest.fixture
def default_directory(monkeypatch):
    monkeypatch.delenv("OTEL_TRAIN_DIR")
    monkeypatch.setenv("SLURM_JOB_ID", f"test{os.getpid()}")
    path = Path(StateDirectory().path)
    yield path
    path.unlink() if path.is_symlink() else shutil.rmtree(path)


def test_the_default_directory_is_in_memory_and_private_to_the_user_and_job(start_run, default_directory):
    start_run().close()

    assert str(default_directory) == f"/dev/shm/otel-train-{os.geteuid()}-test{os.getpid()}"
    assert modes(default_directory) == {0o700, 0o600}


def test_a_default_directory_that_someone_else_prepared_is_not_used(start_run, default_directory, tmp_path, warnings):
    default_directory.symlink_to(tmp_path)
    start_run().close()

    assert not list(tmp_path.iterdir())
    assert "Not a directory of this user" in warnings()[0]


def test_a_reader_with_another_uid_and_pid_namespace_tells_alive_from_dead(processes, state):
    require(os.geteuid() == 0, "root, to change the UID")
    jobs = [processes.paused(f"Run(rank={rank}, run_id='a'); pause()") for rank in range(2)]
    jobs[1].stop()
    script = f"""
        from otel_train.store.directory import StateDirectory
        from otel_train.store.scanner import Scanner
        os.chroot({str(state)!r})
        os.setuid(65534)
        print(os.getpid(), *(rank.state for rank in Scanner(StateDirectory("/")).scan().ranks))
    """

    assert processes.python(script, prefix=["unshare", "--pid", "--fork"]).finish() == "1 running killed\n"
