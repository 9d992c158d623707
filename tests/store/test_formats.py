"""A rank file of each released format, which every later exporter must read. Never write these files again."""

import gzip
import shutil
import sys
from pathlib import Path

import pytest

from otel_train.store import layout
from tests.support.metrics import Metrics

FORMATS = Path(__file__).with_name("formats")

pytestmark = pytest.mark.skipif(sys.byteorder != "little", reason="rank files are in the machine's byte order")


@pytest.fixture(params=range(1, layout.VERSION + 1))
def served_then(request, state, clock):
    folder = FORMATS / str(request.param)
    (packed,) = folder.glob("*.rank.gz")
    state.mkdir()
    with gzip.open(packed) as source, (state / packed.stem).open("wb") as target:
        shutil.copyfileobj(source, target)
    clock.advance(100)
    return Metrics((folder / "metrics.txt").read_text())


def test_all_that_a_file_held_is_still_served(served_then, scrape):
    now = scrape()

    assert len(served_then.samples) > 100
    for sample in served_then.samples:
        assert now.value(sample.name, **sample.labels) == pytest.approx(sample.value, nan_ok=True), sample


def test_a_restart_after_an_upgrade_continues_its_counters(served_then, start_run, scrape):
    start_run("fixture", run_id="7", rank=3).step(1.0, tokens={"source": 1})

    before, after = (
        metrics.summary("tokens_total stream=source", "restarts_total") for metrics in (served_then, scrape())
    )
    assert after == {name: count + 1 for name, count in before.items()}
