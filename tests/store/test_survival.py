"""Short forms of benchmarks/survival.py, and files that change under the reader."""

import gc
import json
import os
import random
import threading

import pytest

from otel_train import Run
from otel_train.store import layout
from tests.support.kills import Kills
from tests.support.servers import assert_promtool_accepts

RECORDS_AT = layout.HEADER.size + layout.SLOT_COUNT * layout.SLOT_SIZE
ODD = (None, True, -1, 0, 2047, 2048, 10**30, 1e308, float("nan"), "", "le", "\ud800", [], [-1], [[]], {}, {"a": 1})


def test_kills_at_random_moments_tear_and_lose_nothing(processes):
    kills = Kills(processes, {})
    kills.run(40)

    assert (kills.faults, kills.scrapes > 0, kills.of_exporter > 0) == ([], True, True)


def test_ended_runs_leave_no_descriptor_thread_or_file(clock, scanner, state):
    threads_before = set(threading.enumerate())

    def after(runs):
        for number in range(runs):
            with Run(run_id=str(number)) as run:
                run.step(1.0)
        clock.advance(901)
        scanner.scan(remove_expired=True)
        assert threads_before.issuperset(threading.enumerate())
        gc.collect()
        return len(os.listdir("/proc/self/fd")), os.listdir(state)

    assert after(1) == after(200)


@pytest.fixture
def victim(start_run, state):
    with start_run("victim", total_steps=9) as run:
        for _ in range(4):
            run.step(1.0, tokens=1)
    (path,) = state.glob("*.rank")
    start_run("healthy").step(2.0)
    return path


def mutate(record, chance):
    record = json.loads(record.partition(b" ")[2])
    name = chance.choice(list(record))
    if chance.random() < 0.2:
        del record[name]
    elif isinstance(record[name], list) and chance.random() < 0.5:
        record[name][chance.randrange(len(record[name]))] = chance.choice(ODD)
    else:
        record[name] = chance.choice([*ODD, "counter", "histogram", "gauge", "buckets", "rate", "training.loss"])
    return layout.encode_record(record)


def test_no_record_with_a_valid_checksum_and_no_slot_breaks_the_scrape(victim, scrape):
    chance, original = random.Random(0), victim.read_bytes()
    for attempt in range(int(os.environ.get("FUZZ_ROUNDS", 600))):
        records = original[RECORDS_AT:].rstrip(b"\0").splitlines(keepends=True)
        slots = memoryview(bytearray(original[layout.HEADER.size : RECORDS_AT])).cast("d")
        if attempt % 3:
            place = chance.randrange(len(records))
            records[place] = mutate(records[place], chance)
        for _ in range(0 if attempt % 3 else 10):
            slots[chance.randrange(3, 200)] = chance.choice([0.0, -1.0, 1e308, 5e-324, float("inf"), float("nan")])
        slots[layout.RECORD_BYTES] = float(sum(map(len, records)))
        victim.write_bytes(original[: layout.HEADER.size] + slots.tobytes() + b"".join(records))

        metrics = scrape()
        assert metrics.value("training_loss", run="healthy", phase="train") == 2
        assert metrics.value("training_steps_total", run="healthy", phase="train") == 1
    assert_promtool_accepts(metrics.text)


def test_a_file_that_is_cut_or_swapped_while_it_is_read_costs_only_its_rank(victim, scrape, processes):
    processes.paused(f"""
        import pathlib, random
        path = pathlib.Path({str(victim)!r})
        whole, other = path.read_bytes(), path.with_suffix(".other")
        print(flush=True)
        while True:
            other.write_bytes(whole)
            other.replace(path)
            os.truncate(path, random.randrange(len(whole)))
            random.choice([os.mkfifo, lambda name: os.symlink("/dev/zero", name), pathlib.Path.touch])(other)
            other.replace(path)
    """)

    for _ in range(300):
        losses = scrape().by("run", "training_loss")
        assert losses in ({"healthy": 2}, {"healthy": 2, "victim": 1})
