import os
import signal
import time

import pytest

from otel_train import catalog
from otel_train.probes.host_memory import HostMemory
from otel_train.store.clock import Clock
from otel_train.store.scanner import Scanner

MEMINFO = "MemTotal:  1000 kB\nMemFree:  100 kB\nMemAvailable:  600 kB\nHugePages_Total:  0\n"
MACHINE = (409_600, 1_024_000)


def v2(folder, limit, current, inactive=0):
    stat = f"anon 1\nactive_file 7\ninactive_file {inactive}\n"
    return {f"{folder}/memory.max": limit, f"{folder}/memory.current": current, f"{folder}/memory.stat": stat}


def v1(folder, limit, usage, inactive=0):
    return {
        f"memory/{folder}/memory.limit_in_bytes": limit,
        f"memory/{folder}/memory.usage_in_bytes": usage,
        f"memory/{folder}/memory.stat": f"inactive_file 1\ntotal_active_file 7\ntotal_inactive_file {inactive}\n",
    }


CASES = {
    "v2 container": ("0::/", v2(".", 5000, 4000, 1500), (2500, 5000)),
    "v2 without a limit": ("0::/user", v2("user", "max", 4000), MACHINE),
    "v2 limit on the Slurm job": ("0::/job/task", v2("job", 5000, 4000) | v2("job/task", "max", 10), (4000, 5000)),
    "v2 parent is tighter": ("0::/pod/box", v2("pod", 9000, 8900) | v2("pod/box", 5000, 10), (8900, 9000)),
    "v2 limit above the machine": ("0::/", v2(".", 10**12, 4000), MACHINE),
    "v1": ("5:cpu:/\n4:memory:/job\n0::/", v1("job", 5000, 4000, 1000), (3000, 5000)),
    "v1 container sees only its own": ("4:cpu,memory:/docker/abc", v1(".", 5000, 4000), (4000, 5000)),
    "v1 without a limit": ("4:memory:/", v1(".", 9223372036854771712, 4000), MACHINE),
    "no cgroups": (None, {}, MACHINE),
}


@pytest.mark.parametrize(("membership", "files", "expected"), CASES.values(), ids=CASES)
def test_the_working_set_is_measured_against_the_tightest_limit(tmp_path, membership, files, expected):
    tree = {f"cgroup/{name}": text for name, text in files.items()}
    tree |= {"proc/meminfo": MEMINFO, "proc/self/statm": "90 10 2"}
    if membership:
        tree["proc/self/cgroup"] = membership
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")

    readings = HostMemory(str(tmp_path / "cgroup"), str(tmp_path / "proc")).read()
    active_cache = [] if expected == MACHINE else [7]
    assert [reading.value for reading in readings] == [*expected, *active_cache, 10 * os.sysconf("SC_PAGE_SIZE")]


def test_this_machine_is_measured_from_the_start(run, scrape):
    metrics = scrape()

    assert 0 < metrics.value("training_host_memory_usage_bytes") < metrics.value("training_host_memory_limit_bytes")
    assert metrics.value("otel_train_probe_success", probe="host_memory") == 1


def test_the_readings_of_a_frozen_rank_expire(processes, scanner):
    job = processes.paused("Run(); pause()")
    job.send_signal(signal.SIGSTOP)

    def has_usage(seconds_later):
        (rank,) = Scanner(scanner.directory, clock=Clock(wall=lambda: time.time() + seconds_later)).scan().ranks
        return (catalog.HOST_MEMORY_USAGE.name, ()) in rank.samples

    assert (has_usage(0), has_usage(20)) == (True, False)
