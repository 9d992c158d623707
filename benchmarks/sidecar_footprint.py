"""Memory and CPU of `otel-train serve`, from which the sidecar's requests and limits are set."""

import argparse
import os
import re
import tempfile
import time
from pathlib import Path

from tests.support.metrics import Metrics
from tests.support.otlp import OtlpReceiver
from tests.support.system import ROOT, Processes

SCRAPE_SECONDS = 15
RANKS = """
    from tests.support.fake_torch import GB, FakeTorch
    FakeTorch().install().cuda.set_device(0).use(GB)
    runs = [Run("job", run_id="a", rank=rank, total_steps=10**6, serve=False) for rank in range({ranks})]
    print(flush=True)
    while True:
        for run in runs:
            run.step(2.0, lr=0.1, epoch=1, tokens=10, samples=1, grad_norm=1.0, values={{"accuracy": 0.5}})
        time.sleep(0.1)
"""


def cpu_seconds(process):
    ticks = Path(f"/proc/{process.pid}/stat").read_text().rpartition(") ")[2].split()[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def peak_mebibytes(process):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024


def measure(processes, folder, ranks, scrapes):
    state = {"OTEL_TRAIN_DIR": folder / "state"}
    processes.paused(RANKS.format(ranks=ranks), {**state, "PYTHONPATH": ROOT})
    receiver = OtlpReceiver("grpc")
    exporters = {
        "scraped": processes.serve("--stay-up", env=state),
        "scraped, and pushing by gRPC": processes.serve("--stay-up", env={**state, **receiver.environment}),
        "scraped, and keeping records": processes.serve("--records", folder / "records", env=state),
    }
    start_up, began = {name: cpu_seconds(exporter) for name, exporter in exporters.items()}, time.monotonic()
    for _ in range(scrapes):
        time.sleep(SCRAPE_SECONDS)
        series = [len(Metrics.fetch(exporter.url).samples) for exporter in exporters.values()]
    for name, exporter in exporters.items():
        share = (cpu_seconds(exporter) - start_up[name]) / (time.monotonic() - began)
        print(
            f"{ranks} ranks, {series[0]} series, {name}: peak {peak_mebibytes(exporter):.0f} MiB, "
            f"{share:.2%} of a core, {start_up[name]:.2f} s of CPU to start"
        )
    receiver.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--scrapes", type=int, default=8)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        processes = Processes(Path(folder))
        try:
            measure(processes, Path(folder), arguments.ranks, arguments.scrapes)
        finally:
            processes.end_all()


if __name__ == "__main__":
    main()
