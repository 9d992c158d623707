"""The size of a month's record, and what it costs the leading node to judge for many that share a folder."""

import argparse
import math
import random
import tempfile
import time
from pathlib import Path

from otel_train import catalog
from otel_train.diagnosis.finding import Finding
from otel_train.diagnosis.ledger import Entry, Ledger
from otel_train.records.chapter import Chapter, Verdict
from otel_train.records.folder import RecordFolder
from otel_train.records.nodes import find_peers
from otel_train.records.peers import write_peers
from otel_train.records.pruning import stored_records
from otel_train.records.writing import ChapterFiles
from otel_train.store.directory import StateDirectory
from otel_train.store.journal import JournalRow
from otel_train.store.view import Gpu, HostMemory, Rates
from tests.support.records import Node, points, recorded, snapshot_of
from tests.support.views import NOW, rank, silent, waiting

DAY, RANKS_PER_NODE, LIMIT_MB = 86400, 8, 20
# Steps of 1 s would take hours to simulate. The number of kept points depends on the time, and hardly on the steps.
STEP_SECONDS, SCAN_SECONDS, VALUES = 20, 120, 10


def month(folder, days, restart_days):
    """Every figure is noisy. Each day has a finding, and each rank a spike and a NaN."""
    noise, stem, spikes = random.Random(1), rank(0).key.run_stem, set()
    for first_day in range(0, days, restart_days):
        began, chapter = NOW + first_day * DAY, None
        for now in range(int(began) + SCAN_SECONDS, int(began) + restart_days * DAY + 1, SCAN_SECONDS):
            times = range(now - SCAN_SECONDS + STEP_SECONDS, now + 1, STEP_SECONDS)
            ranks = [scanned(number, began, times, noise, spikes) for number in range(RANKS_PER_NODE)]
            if not chapter:
                chapter = Chapter(ranks[0][1], StateDirectory(folder / "state"), ["train.py"])
                chapter.spans.run_began = NOW
                files = ChapterFiles(RecordFolder(str(folder), stem), chapter.name)
            chapter.extend(ranks, now)
            number = int(now - NOW + DAY / 2) // DAY
            finding = Finding("straggler", "warning", "gpt2", "7", (1,), "gpt2 is slow", now, number=number)
            chapter.note(Verdict(Ledger((Entry(finding, now),))))
            if now % (6 * 3600) == NOW % (6 * 3600):
                files.write(chapter.head, files.collect(chapter))
    began = time.monotonic()
    account = recorded(folder)
    seconds = time.monotonic() - began
    assert spikes <= {step for step, loss in points(account, "loss", 1) if loss in (500, "NaN")}
    return stored_records(str(folder))[0].size / 1e6, seconds


def scanned(number, began, times, noise, spikes):
    rows = []
    for at in times:
        step, loss = (at - NOW) // STEP_SECONDS, 2 + noise.gauss(0, 0.1)
        if step % (DAY // STEP_SECONDS) in (1000, 3000):
            loss = 500.0 if step % (DAY // STEP_SECONDS) == 1000 else math.nan
            spikes.add(step)
        figures = (loss, 1e-3 * math.cos(step / 1e5), noise.lognormvariate(0, 0.3), 8.0, 8192.0)
        rows.append(JournalRow(at + noise.random(), step, STEP_SECONDS, *figures))
    view = rank(
        number,
        RANKS_PER_NODE,
        now=times[-1] + 1,
        step=rows[-1].step,
        started=began,
        counting_since=began,
        last_rates=Rates(*(scale * noise.uniform(0.9, 1) for scale in (0.05, 0.4, 400))),
        gpus=(Gpu("0", allocated=float(noise.randrange(2**35, 2**36, 512))),),
        host_memory=HostMemory(resident=float(noise.randrange(2**33, 2**34, 4096))),
    )
    snapshot = snapshot_of(view, journal=lambda skipped: rows, journal_length=int(times[-1] - began) // STEP_SECONDS)
    for value in range(VALUES):
        snapshot.samples[catalog.VALUE.name, (("name", str(value)), ("phase", "train"))] = noise.random()
    return snapshot, view


def shared_hang(folder, count):
    """Return the seconds until every node names the rank, and the leader's CPU seconds for one round."""
    size, culprit = count * RANKS_PER_NODE, count * RANKS_PER_NODE - 3
    nodes = [Node(folder / f"state{number}", folder / "records") for number in range(count)]
    started, hangs_at = time.time(), time.time() + 10

    def views(node, now):
        own = {"size": size, "now": now, "started": started}
        numbers = range(node * RANKS_PER_NODE, (node + 1) * RANKS_PER_NODE)
        if now < hangs_at:
            return [rank(number, **own) for number in numbers]
        # The simulation skips to just before the stall limit.
        return [(silent if number == culprit else waiting)(number, now - hangs_at + 40, view=own) for number in numbers]

    while True:
        found = [node.see(views(number, time.time()), time.time()) for number, node in enumerate(nodes)]
        if all(one and one[0].reaches() and one[0].ranks == (culprit,) for one in found):
            break
        assert time.time() < hangs_at + 90, "Some node has not named the rank."
        time.sleep(1)
    seconds = time.time() - hangs_at - 20
    notified = [change.finding.ranks for node in nodes for change in node.notified]
    assert notified == [(culprit,)], notified
    ((stem, (_, head)),) = nodes[0].keeper.heads().items()
    began = time.thread_time()
    write_peers(nodes[0].directory, stem, find_peers(RecordFolder(str(folder / "records"), stem), head, time.time()))
    nodes[0].see(views(0, time.time()), time.time())
    cost = time.thread_time() - began
    for node in nodes:
        node.keeper.close()
    return seconds, cost


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="*", default=[8, 32, 64])
    parser.add_argument("--days", type=int, default=30)
    options = parser.parse_args()
    for count in options.nodes:
        with tempfile.TemporaryDirectory() as folder:
            seconds, cost = shared_hang(Path(folder), count)
        print(f"{count} nodes: all name the rank {seconds:.1f} s after the limit; the leader's round is {cost:.2f} s")
    for restart_days in (options.days, 1) if options.days else ():
        with tempfile.TemporaryDirectory() as folder:
            megabytes, seconds = month(Path(folder), options.days, restart_days)
        print(f"{options.days} days, in attempts of {restart_days}: {megabytes:.1f} MB, read in {seconds:.1f} s")
        if megabytes > LIMIT_MB:
            raise SystemExit(f"That is above the limit of {LIMIT_MB} MB.")


if __name__ == "__main__":
    main()
