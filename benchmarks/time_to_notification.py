"""Seconds from each fault to its notification, with the shipped settings and a 15 s scrape."""

import argparse
import statistics
import tempfile
from pathlib import Path

from tests.support.drill import CULPRITS, DEMOS, Drill, launched
from tests.support.system import Processes


def drill(cases):
    with tempfile.TemporaryDirectory() as folder:
        processes = Processes(Path(folder))
        try:
            done = Drill(processes, Path(folder), cases)
        finally:
            processes.end_all()
        assert not done.faults(), "\n".join(done.faults())
        return {case.name: done.seconds_to_notify(case) for case in cases if case.alert}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="of the demo, each at its own phase of the scrapes")
    parser.add_argument("--models", nargs="*", default=["plain", "batchnorm"], help="for the 4-rank jobs; 14 GB each")
    arguments = parser.parse_args()
    for model in arguments.models:
        for name, seconds in drill([launched(fault, model, *expected) for fault, expected in CULPRITS.items()]).items():
            print(f"{name}: {seconds:.0f} s", flush=True)
    rounds = [drill(DEMOS) for _ in range(arguments.rounds)]
    for name in rounds[0] if rounds else ():
        times = [one[name] for one in rounds]
        print(f"demo {name}: median {statistics.median(times):.0f} s, from {min(times):.0f} to {max(times):.0f} s")


if __name__ == "__main__":
    main()
