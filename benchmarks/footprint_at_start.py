"""What importing the library and starting a run add to a bare interpreter, beside prometheus-client."""

import compileall
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROUNDS = 61
MEASURE = """
import time
def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1])
pages, began = resident(), time.process_time()
{}
print(time.process_time() - began, resident() - pages)
"""
CONTENDERS = {
    "otel_train": "from otel_train import Run; run = Run()",
    "prometheus_client": "from prometheus_client import Gauge; gauge = Gauge('loss', 'Loss')",
}

# As pip does when it installs a package.
compileall.compile_dir(Path(__file__).parents[1] / "otel_train", quiet=1)
with tempfile.TemporaryDirectory() as folder:
    env = {**os.environ, "OTEL_TRAIN_DIR": folder, "OTEL_TRAIN_SERVE": "0"}
    results = {name: [] for name in CONTENDERS}
    for _ in range(ROUNDS):
        for name, code in CONTENDERS.items():
            seconds, pages = subprocess.check_output([sys.executable, "-c", MEASURE.format(code)], env=env).split()
            results[name].append((float(seconds) * 1000, int(pages) * os.sysconf("SC_PAGE_SIZE") / 2**20))

ours, theirs = (zip(*rounds, strict=True) for rounds in results.values())
for unit, mine, other in zip(("ms of CPU time", "MiB"), ours, theirs, strict=True):
    # Round by round, since a shared machine's speed drifts.
    ratio = statistics.median(a / b for a, b in zip(mine, other, strict=True))
    print(f"import and Run(): {statistics.median(mine):.1f} {unit}, {ratio:.2f} of prometheus-client")
