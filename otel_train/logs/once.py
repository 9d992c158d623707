"""Reads logs to their ends, with no state directory."""

from __future__ import annotations

import os
from collections.abc import Iterable

from otel_train.logs.logbook import Logbook, LogOptions
from otel_train.logs.ranks.samples import samples_of
from otel_train.logs.stream import READ, UNRECOGNISED
from otel_train.store.layout import RankKey
from otel_train.store.reader import add_state
from otel_train.store.records import Attempt
from otel_train.store.scanner import Scan
from otel_train.store.snapshot import Snapshot


def read_logs(paths: Iterable[str], options: LogOptions, now: float) -> tuple[Scan, bool]:
    """The ranks that the files show, and whether each file could be read. What is wrong with the others is logged."""
    logbook = Logbook(options, {})
    logbook.discover(set(map(os.path.realpath, paths)), is_new=False)
    for stream in logbook.streams.values():
        while stream.is_behind:
            stream.poll(now, final=True)
        stream.cursor.close()
    ranks = []
    for job in logbook.jobs.all():
        job.settle(now, final=True)
        for number, rank in sorted(job.ranks.items()):
            attempt = Attempt(RankKey(job.name, job.run_id, number), 0, now, from_log=True)
            snapshot = Snapshot(attempt, rank.life.state, rank.life.ended or now, {}, {})
            for metric, labels, value in samples_of(rank, options.gpu_memory_limit):
                snapshot.put(metric, value, **labels)
            add_state(snapshot)
            ranks.append(snapshot)
    for stream in logbook.streams.values():
        if stream.status == UNRECOGNISED:
            stream.warn(stream.unrecognised())
    return Scan(now, ranks, {}, logbook.own_samples()), all(one.status == READ for one in logbook.streams.values())
