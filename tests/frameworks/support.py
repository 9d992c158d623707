"""Where the real programs are, and comparing an exporter with them."""

import json
import time
from pathlib import Path

import pytest

from tests.support.metrics import Metrics
from tests.support.system import ROOT

PROGRAMS = Path(__file__).parent / "programs"


def program(environment, name="python"):
    """A program in one of the environments that scripts/install-frameworks makes."""
    return ROOT / f".venv-{environment}" / "bin" / name


def truth(folder, rank=0, **wanted):
    """The program's own numbers, as the scripts in programs/ write them down."""
    records = [json.loads(line) for line in (folder / f"truth-{rank}.jsonl").read_text().splitlines()]
    return [record for record in records if wanted.items() <= record.items()]


def printed(number, decimals):
    return pytest.approx(number, abs=0.51 * 10**-decimals, nan_ok=True)


def total(metrics, name, **labels):
    samples = metrics.select(name, **labels)
    assert samples, f"no sample of {name}"
    return sum(sample.value for sample in samples)


def failures(metrics, **labels):
    counts = metrics.by("reason", "training_failures_total", **labels)
    return {reason: count for reason, count in counts.items() if count}


def eventually(exporter, check, seconds=15):
    """Pass scrapes to `check` until the exporter has caught up, and once more to see that it stays there."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            check(Metrics.fetch(exporter.url))
            break
        except (AssertionError, ValueError):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)
    time.sleep(1.5)
    check(Metrics.fetch(exporter.url))
