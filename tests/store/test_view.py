import json
import math

import pytest

from otel_train import catalog
from otel_train.model.places import Frame
from otel_train.store import strict_json, view
from otel_train.store.journal import JournalRow
from otel_train.store.layout import RankKey
from otel_train.store.records import Attempt
from otel_train.store.snapshot import Snapshot
from otel_train.store.view import RankView
from otel_train.store.viewing import view_of

ROW = JournalRow(90.0, 7.0, None, -math.inf, 0.1, None, None, 8.0)


def snapshot(*series, state=catalog.RUNNING, **fields):
    samples = {(metric.name, tuple(sorted(labels.items()))): float(value) for metric, labels, value in series}
    return Snapshot(Attempt(RankKey("gpt", "7", 3), 0, 0.0), state, 99.0, {}, samples, **fields)


@pytest.fixture
def troubled():
    return snapshot(
        (catalog.RANK_INFO, {"host": "node7", "launcher": "torchrun", "world_size": "8"}, 1),
        (catalog.LOSS, {"phase": "train"}, math.nan),
        (catalog.LAST_NONFINITE_TIME, {}, 90),
        (catalog.GRADIENT_NORM, {}, math.inf),
        (catalog.LAST_FAILURE_TIME, {"reason": "oom"}, 50),
        (catalog.LAST_FAILURE_INFO, {"reason": "oom", "type": "Error", "message": "NaN"}, 1),
        (catalog.SECTION_TIME, {"section": "sync", "group": "0"}, 4),
        (catalog.COLLECTIVE_SEQUENCE, {"group": "default"}, 9633),
        (catalog.COLLECTIVE_WAIT, {}, 0),
        (catalog.COLLECTIVE_TIMEOUT, {}, 600),
        (catalog.COLLECTIVE_ERROR, {"reason": "network"}, 1),
        (catalog.GPU_ALLOCATED, {"gpu": "0"}, 1),
        (catalog.GPU_ALLOCATED, {"gpu": "1"}, 2),
        (catalog.GPU_INFO, {"gpu": "1", "uuid": "GPU-b", "model": "H100"}, 1),
        (catalog.GPU_THROTTLED_TIME, {"gpu": "1", "reason": "thermal"}, 3),
        (catalog.GPU_LAST_FAULT_TIME, {"gpu": "1", "uuid": "GPU-b", "fault": "xid_79"}, 40),
        (catalog.GPU_OOM_REQUEST, {"gpu": "1"}, 5),
        (catalog.GPU_OOM_HELD, {"gpu": "1", "holder": "weights"}, 6),
        (catalog.HOST_MEMORY_LIMIT, {}, 2**70),
        stack=(Frame("train.py", 88, "main"),),
        journal=lambda: [ROW],
    )


def test_a_view_shows_what_the_rank_recorded(start_run, clock, scanner):
    run = start_run("gpt", run_id="7", rank=3, total_steps=16)
    for loss in (4.0, math.nan, 2.0, 3.0):
        clock.advance(0.5)
        run.step(loss, lr=0.1, tokens={"source": 30, "target": 20}, samples=2)
    with run.stage("evaluating"):
        clock.advance(1)
        run.step(9.0, tokens=1000)
    run.__exit__(MemoryError, MemoryError("no room"), None)

    rank = view_of(scanner.scan().ranks[0], clock.wall())
    assert (rank.key, rank.state, rank.stage) == (("gpt", "7", 3), "failed", "training")
    assert rank.last_failure == ("oom", clock.wall(), "MemoryError", "no room")
    assert (rank.progress.step, rank.progress.ratio, rank.progress.last_time) == (4, 0.25, clock.wall())
    assert (rank.loss, rank.eval_loss.last, rank.learning_rate) == ((3, 3, 4), 9, 0.1)
    assert (rank.nonfinite.losses, rank.nonfinite.onset_step) == (1, 2)
    assert rank.rates == view.Rates(steps=2, samples=4, tokens=100)
    assert rank.stage_seconds["evaluating"] == 1


def test_a_view_holds_the_evidence_about_devices_and_peers(troubled):
    rank = view_of(troubled, 100.0)

    assert (rank.host, rank.world_size, rank.section_seconds, rank.section_group) == ("node7", 8, {"sync": 4}, "0")
    assert rank.collectives == view.Collectives({"default": 9633}, wait=0, timeout=600, error="network")
    assert rank.gpus == (
        view.Gpu("0", allocated=1),
        view.Gpu("1", "GPU-b", "H100", allocated=2, throttled_seconds={"thermal": 3}),
    )
    assert rank.gpu_faults == (view.GpuFault("1", "GPU-b", "xid_79", 40),)
    assert rank.gpu_ooms == (view.GpuOom("1", 5, {"weights": 6}),)


def test_what_a_rank_did_not_record_is_unknown():
    assert view_of(snapshot(), 100.0) == RankView(
        RankKey("gpt", "7", 3), "running", read_at=100, heartbeat=99, counting_since=0
    )


def test_the_journal_is_read_only_after_a_nan(troubled):
    assert view_of(snapshot()._replace(journal=pytest.fail), 100.0).journal is None
    assert view_of(troubled, 100.0).journal == (ROW,)


def test_a_kill_is_the_failure_even_if_it_is_dated_before_an_earlier_attempts():
    times = [(catalog.LAST_FAILURE_TIME, {"reason": reason}, time) for reason, time in (("oom", 60), ("killed", 50))]

    assert view_of(snapshot(*times, state=catalog.KILLED), 100.0).last_failure == view.Failure("killed", 50)


def test_a_view_comes_back_from_strict_json_with_its_types_and_its_nans(troubled):
    rank = view_of(troubled, 100.0)

    restored = strict_json.decode(RankView, json.loads(json.dumps(strict_json.encode(rank), allow_nan=False)))

    # The text is compared, since NaN equals nothing and a plain tuple equals a named one.
    assert repr(restored) == repr(rank)
    assert (math.isnan(restored.loss.last), restored.last_failure.message) == (True, "NaN")


def test_another_release_may_have_more_fields_or_fewer(troubled):
    fields = strict_json.encode(view_of(troubled, 100.0))
    fields["nan_origin"] = {"module": "layers.3"}
    fields["gpus"][0]["fan_speed"] = 0.5
    del fields["host_memory"], fields["collectives"]["wait"]

    rank = strict_json.decode(RankView, fields)
    assert (rank.gpus[0], rank.host_memory) == (view.Gpu("0", allocated=1), view.HostMemory())
    assert (rank.collectives.wait, rank.collectives.timeout) == (None, 600)


@pytest.mark.parametrize(
    "damage",
    [{"key": {}}, {"key": None}, {"heartbeat": "soon"}, {"heartbeat": [1]}, {"heartbeat": 10**400}, {"gpus": "01"}],
    ids=lambda damage: str(damage)[:24],
)
def test_damaged_json_is_a_value_error(troubled, damage):
    with pytest.raises(ValueError, match="not a RankView"):
        strict_json.decode(RankView, {**strict_json.encode(view_of(troubled, 100.0)), **damage})
