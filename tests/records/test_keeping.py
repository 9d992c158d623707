"""The record of real jobs, with real launchers and exporters."""

import json
import os
import shlex
import shutil
import signal
import stat
import subprocess
import sys
import time
import urllib.request

import pytest

from otel_train.records import folder, keeper
from otel_train.records.pruning import Retention, prune
from otel_train.store.viewing import views_of
from tests.support.metrics import Metrics
from tests.support.network import as_user
from tests.support.records import command, points, recorded
from tests.support.system import in_namespaces, require, wait_for

JOB = """
    with Run("gpt", run_id="7") as run:
        for step in range(1, 21):
            run.step(1 / step, lr=0.1)
        raise ValueError("a bad shard")
"""
STEPS_ON_REQUEST = """
    run = Run("gpt", run_id="7")
    while True:
        for _ in range(200):
            run.step(2.0)
            time.sleep(0.001)
        pause()
"""


def launch(processes, code, *options, arguments=(), prefix=()):
    job = (sys.executable, processes.script(code), *arguments)
    return processes.start(*prefix, sys.executable, "-m", "otel_train", "run", *options, "--", *job)


def test_the_summary_ends_with_a_command_that_tells_all_after_the_ranks_are_gone(processes, records, state):
    job = launch(processes, JOB, arguments=["--password", "hunter 2", "--wandb-key", "hunter3", "--sort_key=len"])
    job.finish(1)
    shutil.rmtree(state)

    title, program, *words = shlex.split(job.log.splitlines()[-1])
    text = command(*words).stdout
    assert (title, program) == ("report:", "otel-train")
    assert text.startswith(
        "gpt (7) failed\n\ncritical: gpt failed after step 20: rank 0 raised ValueError: a bad shard"
    )
    assert "train.py --password '***' --wandb-key *** --sort_key=len\n" in text
    assert "The stack of rank 0" in text
    assert points(recorded(records), "loss") == [(step, pytest.approx(1 / step)) for step in range(1, 21)]
    assert b"hunter" not in subprocess.check_output(["zcat", *records.glob("*/*")])
    assert {stat.S_IMODE(path.stat().st_mode) for path in (records, *records.rglob("*"))} == {0o700, 0o600}


def test_a_plain_script_gets_a_record_in_the_default_folder(processes, autostart_url, monkeypatch, tmp_path):
    monkeypatch.delenv("OTEL_TRAIN_RECORDS")
    processes.start(sys.executable, processes.script(JOB), "--hf-token=abc123456").finish(1)

    account = wait_for(lambda: (one := recorded(tmp_path / "home-state/otel-train")) and one["findings"] and one)
    assert account["command"].endswith("train.py --hf-token=***")
    assert "gpt" in command("runs").stdout


@pytest.mark.parametrize("options", [["--stay-up"], ["--records=off"]])
def test_a_sidecar_keeps_none_unless_it_is_given_a_folder(processes, start_run, monkeypatch, tmp_path, options):
    monkeypatch.delenv("OTEL_TRAIN_RECORDS")
    start_run().step(1.0)
    processes.serve("--linger=0", *options).stop(signal.SIGTERM)
    assert not (tmp_path / "home-state").exists()

    processes.serve("--linger=0", "--stay-up", "--records", tmp_path / "given").stop(signal.SIGTERM)
    assert recorded(tmp_path / "given")["step"] == 1


def test_an_earlier_jobs_exporter_does_not_record_a_job_that_wants_no_record(processes, records, autostart_url):
    first = processes.paused("Run('first').step(1.0); pause()")
    wait_for(lambda: recorded(records))
    processes.python("Run('plain').step(1.0)", {"OTEL_TRAIN_RECORDS": "off"}).finish()
    launch(processes, "print('step 1 loss 2.0')", "--records=off").finish()
    processes.python("Run('last').step(1.0)").finish()
    wait_for(lambda: recorded(records, "last"))
    first.stop()

    assert [run["run"] for run in json.loads(command("runs", "--json").stdout)] == ["last", "first"]


def test_it_survives_a_kill_of_the_exporter(processes, records):
    exporter, job = processes.serve(), processes.paused(STEPS_ON_REQUEST)
    for step in (200, 400):
        wait_for(lambda step=step: (one := recorded(records)) and (step, 2) in points(one, "loss"))
        exporter.stop()
        job.go_on()
        job.line()
        exporter = processes.serve()
    job.stop()

    account = wait_for(lambda: (one := recorded(records))["findings"] and one)
    steps = [step for step, loss in points(account, "loss") if loss]
    assert (steps[0], steps[-1], steps) == (1, 600, sorted(set(steps)))
    assert [one["kind"] for one in account["findings"]] == ["failure"]


def test_a_job_that_starts_again_elsewhere_continues_its_record(processes, records, tmp_path):
    launch(processes, JOB).finish(1)
    resumed = "with Run('gpt', run_id='7') as run: run.step(0.01, step=21)"
    launch(processes, resumed, "--dir", tmp_path / "other-node").finish()

    (listed,) = json.loads(command("runs", "--json").stdout)
    assert (listed["outcome"], listed["finding"]["outcome"]) == ("complete", "the job was started again")
    assert [step for step, loss in points(recorded(records), "loss") if loss] == list(range(1, 22))


def test_a_run_whose_node_went_without_a_word_has_no_known_end(processes, records, monkeypatch):
    exporter = processes.serve()
    processes.paused(STEPS_ON_REQUEST)
    wait_for(lambda: recorded(records))
    exporter.stop()
    later = time.time() + 120
    monkeypatch.setattr(time, "time", lambda: later)

    assert "went out of contact, so its end is not known" in command("report").stdout


@pytest.mark.parametrize(("mount", "cause"), [("ro", "Read-only file system"), ("size=4k", "No space left on device")])
def test_a_folder_that_takes_nothing_costs_one_warning(processes, records, mount, cause):
    records.mkdir()
    fill = "" if mount == "ro" else f" && head -c 4096 /dev/zero > {records}/full"
    prefix = in_namespaces(f"mount -t tmpfs -o {mount} none {records}{fill}", "--mount")
    job = launch(processes, "run = Run(); run.step(1.0); time.sleep(2); run.step(math.nan)", prefix=prefix)
    job.finish()

    assert job.log.count("Cannot keep records") == 1
    assert f"Cannot keep records in {records} ({cause})" in job.log
    assert "report:" not in job.log


def test_a_folder_that_hangs_costs_one_warning_and_holds_up_nothing(run, scanner, records, monkeypatch, warnings):
    reader, writer = os.pipe()
    monkeypatch.setattr(folder.RecordFolder, "create", lambda self: os.read(reader, 1))
    monkeypatch.setattr(keeper, "CLOSING_SECONDS", 0.2)
    kept = keeper.Keeper(scanner.directory, str(records))
    for _ in range(3):
        run.step(1.0)
        scan = scanner.scan()
        kept.note(scan.ranks, views_of(scan), scan.time, {})

    assert kept.close() == kept.close() == []
    assert [message.partition(". ")[0] for message in warnings()] == [
        f"Cannot keep records in {records} (it does not answer)"
    ]
    os.close(writer)


def test_scrapes_and_the_page_work_without_the_folder(processes, start_run, tmp_path):
    (tmp_path / "file").touch()
    exporter = processes.serve("--records", tmp_path / "file/records")
    start_run().step(1.5)
    wait_for(lambda: "Cannot keep records" in exporter.log)

    (listed,) = json.load(urllib.request.urlopen(f"{exporter.url}/runs.json"))["runs"]
    report = json.load(urllib.request.urlopen(f"{exporter.url}/report.json?run={listed['id']}"))
    assert points(report["runs"][0], "loss") == [(1, 1.5)]
    assert Metrics.fetch(exporter.url).value("training_loss", phase="train") == 1.5


def test_another_user_sees_the_served_runs_but_not_the_records(processes, records, state, start_run):
    require(os.geteuid() == 0, "root, to be another user")
    launch(processes, JOB).finish(1)
    shutil.rmtree(state)
    start_run("live").step(1.0)
    exporter, ended = processes.serve(), recorded(records, "gpt")["id"]

    def get(path, *prefix):
        return subprocess.run(
            [*prefix, "curl", "-sf", "--noproxy", "*", exporter.url + path], capture_output=True
        ).stdout

    assert [run["run"] for run in json.loads(get("/runs.json"))["runs"]] == ["live", "gpt"]
    assert [run["run"] for run in json.loads(get("/runs.json", *as_user(1234)))["runs"]] == ["live"]
    assert get(f"/report.json?run={ended}")
    assert not get(f"/report.json?run={ended}", *as_user(1234))


def test_old_records_go_by_age_and_size_and_only_our_files(tmp_path):
    def record(number, days, size=10):
        path = tmp_path / f"{number:020x}" / "0-0123456789ab.head.gz"
        path.parent.mkdir()
        path.write_bytes(bytes(size))
        os.utime(path, (0, 1e9 - days * 86400))
        return path

    record(1, 0, 600_000), record(2, 1, 300_000), record(3, 2, 300_000), record(4, 100)
    (record(5, 100).parent / "notes.txt").touch()
    elsewhere = record(6, 100).parent.rename(tmp_path / "copy")
    (tmp_path / f"{7:020x}").symlink_to(elsewhere)
    prune(str(tmp_path), Retention(megabytes=1), 1e9)

    left = {f"{path.parent.name[-1]}/{path.suffix}" for path in tmp_path.glob("*/*")}
    assert left == {"1/.gz", "2/.gz", "5/.txt", "y/.gz", "7/.gz"}
    prune(str(tmp_path), Retention(days=0.5, megabytes=0.001), 1e9)
    assert [path.name[-1] for path in sorted(tmp_path.iterdir())] == ["1", "5", "7", "y"]


def test_an_exporter_deletes_by_the_variables_and_nothing_if_one_is_bad(processes, records):
    old = records / f"{1:020x}" / "0-0123456789ab.head.gz"
    old.parent.mkdir(parents=True)
    old.touch()
    os.utime(old, (0, time.time() - 200 * 86400))

    exporter = processes.serve(env={"OTEL_TRAIN_RECORDS_DAYS": "a year"})
    wait_for(lambda: "No old record is deleted. OTEL_TRAIN_RECORDS_DAYS is 'a year'" in exporter.log)
    assert old.exists()
    processes.serve()
    wait_for(lambda: not old.parent.exists())
