"""How fast logs are read, whether memory stays flat, and whether any line takes more than linear time."""

import argparse
import json
import logging
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from otel_train.logs.logbook import LogOptions
from otel_train.logs.once import read_logs
from otel_train.logs.readers.lines import MAX_LINE

SAMPLE = Path(__file__).parents[1] / "tests/logs/samples/captured/funasr/ds.log"
# Each is repeated to fill a line, to make patterns backtrack.
UNITS = (
    *(
        "1",
        "1,",
        "1,234",
        "1.",
        "1/",
        "1:",
        " ",
        "a",
        "a.",
        "a ",
        "(",
        "[",
        "'",
        "-",
        "|",
        "%|",
        "\x1b[",
        "\x1b]",
        "\x08",
    ),
    *("loss ", "loss: ", "loss=1 ", "step=", "tensor(", "Tensor(shape=", "nan ", "val ", "Error", "a.py:", "ERROR "),
    *("[rank1]:", "2026-01-02 ", "1epoch results: ", "{'loss': ", "1%|a| 1/2 [", "training ", "epoch [", "a,", "a;"),
)


def write_funasr_log(path, lines):
    chance = random.Random(0)
    real = [line for line in SAMPLE.read_text().splitlines() if "train, rank" in line]
    block = "".join(
        re.sub(r"\b0\.\d{3}\b", lambda _: f"{chance.random():.3f}", chance.choice(real)) + "\n" for _ in range(1000)
    )
    with path.open("w") as file:
        for _ in range(lines // 1000):
            file.write(block)


def cpu_seconds(function, *arguments):
    began = time.process_time()
    function(*arguments)
    return time.process_time() - began


def read(path):
    read_logs([str(path)], LogOptions(), time.time())


def speed(path):
    lines = 40_000
    write_funasr_log(path, lines)
    # The same figures as JSON show what parsing alone costs in C.
    as_json = json.dumps({f"figure_number_{n}": 0.123 for n in range(26)})
    rounds = [
        (cpu_seconds(read, path), cpu_seconds(lambda: [json.loads(as_json) for _ in range(lines)])) for _ in range(5)
    ]
    ours, theirs = (sorted(times)[2] for times in zip(*rounds, strict=True))
    print(f"{lines / ours:,.0f} FunASR lines a second, {ours / theirs:.1f} times json.loads of as many figures")


def memory(path, megabytes):
    peaks = []
    for size in (megabytes // 100, megabytes):
        write_funasr_log(path, size * 10**6 // 520)
        process = subprocess.Popen([sys.executable, "-m", "otel_train", "dump", path], stdout=subprocess.DEVNULL)
        peaks.append(f"{os.wait4(process.pid, 0)[2].ru_maxrss / 1024:.0f} MiB for {path.stat().st_size / 1e6:,.0f} MB")
    print("Peak memory of dump:", ", ".join(peaks))


def linearity(path):
    results = []
    for unit in UNITS:
        for start in ("", "step=1 loss=1 "):
            times = []
            for length in (MAX_LINE // 8, MAX_LINE - 20):
                path.write_text(start + unit * (length // len(unit)) + "\n")
                times.append(min(cpu_seconds(read, path) for _ in range(2)))
            results.append((times[1] / times[0], times[1], start + unit))
    growth, _, worst = max(results)
    _, seconds, slowest = max(results, key=lambda result: result[1])
    print(f"A line 8 times as long takes at most {growth:.1f} times as long ({worst!r})")
    print(f"The slowest line of the longest length takes {seconds:.2f} s ({slowest!r})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    logging.disable()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "train.log"
        memory(path, parser.parse_args().megabytes)
        speed(path)
        linearity(path)


if __name__ == "__main__":
    main()
