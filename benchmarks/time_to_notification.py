"""Seconds from each of the demo's faults to its notification, with the shipped settings and a 15 s scrape."""

import argparse
import statistics
import tempfile
from pathlib import Path

from tests.support.drill import HEALTHY, KINDS, Drill
from tests.support.system import Processes


def one_round():
    with tempfile.TemporaryDirectory() as folder:
        processes = Processes(Path(folder))
        try:
            drill = Drill(processes, Path(folder))
        finally:
            processes.end_all()
        assert not drill.notifications(HEALTHY)
        return {
            kind: (drill.seconds_to_notify(kind), drill.notifications(kind)[0]["commonAnnotations"]["summary"])
            for kind in KINDS
            if kind != HEALTHY
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="each has its own phase of scrapes and evaluations")
    times = {}
    for number in range(1, parser.parse_args().rounds + 1):
        for kind, (seconds, summary) in one_round().items():
            times.setdefault(kind, []).append(seconds)
            print(f"round {number}: {seconds:4.0f} s  {summary}", flush=True)
    for kind, values in times.items():
        print(f"{kind}: median {statistics.median(values):.0f} s, from {min(values):.0f} to {max(values):.0f} s")


if __name__ == "__main__":
    main()
