"""CPU time of `otel-train serve --follow` on many logs, to start and then while they are idle."""

import argparse
import os
import resource
import tempfile
import time
from pathlib import Path

from benchmarks.sidecar_footprint import cpu_seconds, peak_mebibytes
from tests.support.metrics import Metrics
from tests.support.system import Processes

WEEK = 7 * 86400
SCRAPE_SECONDS = 15
DESCRIPTORS = 1024
LINES = "".join(f"step={step} loss={1 / step:.4f} tokens/s=100\n" for step in range(1, 21))
FLAT, NESTED = "job{}.log", "job{}/train.log"
# Each has the number of logs, their names and age, and whether the first of them grows.
CASES = {
    "1,000 old logs": (1000, FLAT, WEEK, False),
    "2,000 old logs": (2000, FLAT, WEEK, False),
    "4,000 old logs": (4000, FLAT, WEEK, False),
    "4,000 old logs, a folder each": (4000, NESTED, WEEK, False),
    "4,000 old logs, one grows": (4000, FLAT, WEEK, True),
    "500 recent logs": (500, FLAT, 0, False),
}


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def measure(processes, folder, seconds, count, name, age, grows):
    paths = [folder / "logs" / name.format(number) for number in range(count)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(LINES)
        os.utime(path, (time.time() - age,) * 2)
    environment = {"OTEL_TRAIN_DIR": folder / "state"}
    server = processes.serve("--follow", folder / "logs/**/*.log", "--records", folder / "records", env=environment)
    start_up = cpu_seconds(server)
    time.sleep(3)
    before, began = cpu_seconds(server), time.monotonic()
    for second in range(seconds):
        if grows:
            append(paths[0], f"step={21 + second} loss=0.1\n")
        if second % SCRAPE_SECONDS == 0:
            served = len(Metrics.fetch(server.url).select("training_rank_info"))
        time.sleep(1)
    share = (cpu_seconds(server) - before) / (time.monotonic() - began)
    append(paths[-1], "step=21 loss=nan\n")
    began = time.monotonic()
    while not Metrics.fetch(server.url).select("training_last_nonfinite_timestamp_seconds"):
        assert time.monotonic() - began < 60, "The NaN was not served."
        time.sleep(0.5)
    return (
        f"{start_up:.2f} s of CPU to start, {share:.1%} of a core, peak {peak_mebibytes(server):.0f} MiB, "
        f"{served} served, a NaN served after {time.monotonic() - began:.1f} s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--only", default="", help="Run the cases whose names end in this.")
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))
    for title, case in CASES.items():
        if title.endswith(arguments.only):
            with tempfile.TemporaryDirectory() as folder:
                processes = Processes(Path(folder))
                try:
                    print(f"{title}: {measure(processes, Path(folder), arguments.seconds, *case)}", flush=True)
                finally:
                    processes.end_all()


if __name__ == "__main__":
    main()
