"""Damages the sample logs at random. `python -m tests.support.log_fuzzing SECONDS` is the long run."""

import logging
import random
import sys
import tempfile
import time
from pathlib import Path

from prometheus_client import generate_latest

from otel_train.export.judge import Judge
from otel_train.export.prometheus import PrometheusReader
from otel_train.export.resource import exporter_resource
from otel_train.export.status import node_status
from otel_train.logs.logbook import LogOptions
from otel_train.logs.once import read_logs
from otel_train.store.directory import StateDirectory
from tests.support.metrics import Metrics
from tests.support.system import ROOT

FILES = {path: path.read_bytes() for path in sorted(ROOT.glob("tests/logs/samples/*/**/*")) if path.is_file()}
WORDS = [
    *(b"nan", b"-inf", b"1e999", b"-1", b"0", b"0/0", b"9" * 400, b"1,234", b"/", b":", b"=", b"'", b'"', b"(", b"["),
    *(b"\r", b"\n", b"\x08", b"\x1b[", b"\0", b"\xff", b"\xee\x80\x80", b"\\ud800", "٣".encode(), b"%|", b" val "),
    *(b" rank: ", b" step: ", b" epoch: ", b" loss: ", b" step_time: ", b"[rank9]:", b"\nMemoryError\n", b"tensor("),
    *(
        b'\n{"log":"',
        b"\n2026-13-45 99:99:99 ",
        b"\n2026-01-01T00:00:00Z stdout P ",
        b"\nTraceback (most recent call last)",
    ),
]
_READER = PrometheusReader(exporter_resource(StateDirectory()))


def damaged(seed):
    chance = random.Random(seed)
    path = chance.choice(list(FILES))
    data = bytearray(FILES[path][-4000:] if path.suffix == ".log" else FILES[path])
    for _ in range(chance.randrange(1, 25)):
        at, other = chance.randrange(len(data) + 1), FILES[chance.choice(list(FILES))]
        start = chance.randrange(len(other))
        pieces = [chance.choice(WORDS), chance.choice(WORDS), other[start : start + chance.randrange(300)], b""]
        data[at : at + chance.randrange(8)] = chance.choice(pieces)
    return path.name, bytes(data)


def assert_reads(folder, name, data):
    """Whatever the file holds, the reader survives and its result can be served."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("otel_train").addHandler(handler)
    (folder / name).write_bytes(data)
    try:
        scan, _ = read_logs([str(folder / name)], LogOptions(gpu_memory_limit=1e9), time.time())
    finally:
        logging.getLogger("otel_train").removeHandler(handler)
    assert not [message for message in messages if "internal error" in message], messages
    node_status(scan, Judge(StateDirectory(), is_visitor=True))
    metrics = Metrics(generate_latest(_READER.expose(scan)).decode())
    assert all(0 <= sample.value < 2**53 for sample in metrics.samples if sample.name.endswith("_total"))


if __name__ == "__main__":
    deadline, seed, slowest = time.monotonic() + float(sys.argv[1]), 0, 0.0
    with tempfile.TemporaryDirectory() as temporary:
        while (began := time.monotonic()) < deadline:
            seed += 1
            try:
                assert_reads(Path(temporary), *damaged(seed))
            except Exception as error:
                print(f"seed {seed}: {error!r}"[:300])
            slowest = max(slowest, time.monotonic() - began)
    print(f"{seed} files, the slowest in {slowest:.2f} s")
