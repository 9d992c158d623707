"""A thousand kills, and a soak of many steps and of many runs. It fails if anything is lost or grows."""

import argparse
import math
import os
import tempfile
import time
from pathlib import Path

from otel_train import Run
from tests.support.kills import Kills
from tests.support.metrics import Metrics
from tests.support.system import Processes, wait_for

MIB = 2**20


def footprint(pid, state):
    process = Path(f"/proc/{pid}")
    return {
        "MiB": round(int((process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / MIB, 1),
        "descriptors": len(os.listdir(process / "fd")),
        "threads": len(os.listdir(process / "task")),
        "files": len(os.listdir(state)),
    }


def soak(title, exporter, state, one_tenth, settle):
    """Compares the end of the third tenth, when caches are full, with the end of the last."""
    seen = []
    for tenth in range(10):
        one_tenth(tenth)
        Metrics.fetch(exporter.url)
        settle()
        seen.append({"rank": footprint(os.getpid(), state), "exporter": footprint(exporter.pid, state)})
    for who, early in seen[2].items():
        late = seen[-1][who]
        print(f"{title}, {who}:", ", ".join(f"{early[what]} to {late[what]} {what}" for what in early), flush=True)
        assert all(late[what] <= early[what] * 1.1 + 2 for what in early), [one[who] for one in seen]


def soak_steps(exporter, state, count):
    def steps(_):
        for step in range(count // 10):
            run.step(math.nan if step % 10_000 == 0 else 2.5, lr=0.1, tokens=3, values={"accuracy": 0.5})
            if step % 1000 == 0:
                with run.stage("evaluating"):
                    run.step(1.0)

    with Run("long", directory=state, serve=False) as run:
        soak(f"{count:,} steps", exporter, state, steps, lambda: time.sleep(1))
        assert Metrics.fetch(exporter.url).value("training_tokens_total", phase="train") == 3 * count


def soak_runs(exporter, state, count):
    def runs(tenth):
        for number in range(count // 10):
            with Run("short", run_id=f"{tenth}-{number}", directory=state, serve=False) as run:
                run.step(2.5, values={f"value {number}": 1.0})
            time.sleep(0.005)

    soak(f"{count:,} runs", exporter, state, runs, lambda: wait_for(lambda: not list(state.glob("*.rank")), 60))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=10_000_000)
    parser.add_argument("--runs", type=int, default=10_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        folder = Path(name)
        processes = Processes(folder)
        try:
            exporter = processes.serve("--retain=1", env={"OTEL_TRAIN_DIR": folder / "soak"})
            soak_steps(exporter, folder / "soak", arguments.steps)
            soak_runs(exporter, folder / "soak", arguments.runs)
            kills = Kills(processes, {"OTEL_TRAIN_DIR": folder / "kills", "OTEL_TRAIN_SERVE": 0})
            kills.run(arguments.kills)
        finally:
            processes.end_all()
    print(f"{arguments.kills:,} kills, {kills.of_exporter} of them the exporter's, under {kills.scrapes:,} scrapes")
    assert not kills.faults, kills.faults[:20]


if __name__ == "__main__":
    main()
