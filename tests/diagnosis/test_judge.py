import fcntl
import os

import pytest

from otel_train.diagnosis import diagnose
from otel_train.diagnosis.wording import ranks_named
from otel_train.export.judge import Judge
from otel_train.store.directory import StateDirectory
from otel_train.store.evidence import Evidence
from tests.support.views import NOW, failed, rank, silent, terminated, waiting

HUNG = [waiting(0), silent(1)]


@pytest.fixture
def new_judge(state):
    state.mkdir()
    return lambda **options: Judge(StateDirectory(state), **options)


def moving(now):
    return [rank(number, now=now) for number in range(2)]


def test_a_hang_keeps_its_culprit_after_the_ranks_and_the_judge_have_gone(new_judge):
    (opened,) = new_judge().update(HUNG, NOW)

    (kept,) = new_judge(is_visitor=True).update([terminated(view) for view in HUNG], NOW + 5)
    assert kept == opened._replace(ended=NOW + 5, outcome="the job ended")
    assert (kept.ranks, kept.where) == ((1,), "train.py:88 in main")


def test_a_second_hang_is_another_incident_and_judges_agree_on_that(new_judge):
    first, second, later = new_judge(), new_judge(), {"view": {"now": NOW + 72}}
    first.update(HUNG, NOW)
    second.update(moving(NOW + 2), NOW + 5)

    findings = first.update([silent(0, **later), waiting(1, **later)], NOW + 72)
    assert [(one.number, one.ranks, one.outcome) for one in findings] == [
        (2, (0,), None),
        (1, (1,), "the job has moved on"),
    ]


def test_a_restart_ends_a_failure_and_leaves_what_was_said_of_it(new_judge):
    judge, crashed = new_judge(), failed(rank(0, 1))
    (opened,) = judge.update([crashed], NOW)
    restarted = rank(0, 1, now=NOW + 9, restarts=1, started=NOW + 8, last_failure=crashed.last_failure)

    for _ in range(2):
        assert judge.update([restarted], NOW + 9) == [
            opened._replace(ended=NOW + 8, outcome="the job was started again")
        ]


def test_a_new_judge_leaves_a_trend_open_until_it_has_seen_enough_itself(new_judge):
    def ranks(second, lag):
        paces = ({"compute": second - lag, "sync": lag}, {"compute": second})
        return [rank(n, now=NOW + second, step=1 + second, section_seconds=paces[n], section_group="0") for n in (0, 1)]

    old, new = new_judge(), new_judge()
    for second in range(0, 50, 5):
        old.update(ranks(second, second / 2), NOW + second)

    endings = [new.update(ranks(second, 25), NOW + second)[0].ended for second in range(200, 260, 5)]
    assert endings == [None] * 10 + [NOW + 250] * 2


def test_a_damaged_file_or_a_judge_that_holds_the_lock_hides_nothing(new_judge, state):
    (state / f"{HUNG[0].key.run_stem}.findings").write_text('{"entries": [{"finding": 3')
    descriptor = os.open(state, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)

    assert new_judge().update(HUNG, NOW)[0].ranks == (1,)
    os.close(descriptor)


def test_a_check_that_raises_costs_only_its_own_finding(new_judge, monkeypatch, caplog):
    monkeypatch.setitem(diagnose.CHECKS, "gpu_fault", lambda job: 1 / 0)
    judge = new_judge()

    assert [judge.update(HUNG, NOW)[0].kind for _ in range(2)] == ["stall"] * 2
    assert [record.getMessage() for record in caplog.records] == ["The check for gpu_fault failed. The others go on."]


def test_a_healthy_run_has_no_file_and_an_expired_one_leaves_none(new_judge, state):
    judge = new_judge()
    judge.update(moving(NOW - 70), NOW - 70)
    assert not list(state.iterdir())

    judge.update(HUNG, NOW)
    assert len(list(state.iterdir())) == 1
    assert (judge.update([], NOW), list(state.iterdir())) == ([], [])


def test_a_muted_kind_is_still_found(new_judge):
    (finding,) = new_judge().update([failed(rank(0, evidence=Evidence(muted=("failure",))))], NOW)

    assert finding.muted


@pytest.mark.parametrize(
    ("numbers", "text"),
    [([3], "rank 3"), ([1, 0], "ranks 0 and 1"), (range(0, 40, 2), "ranks 0, 2, 4, 6, 8, 10, 12, 14 and 12 more")],
)
def test_ranks_are_named_briefly(numbers, text):
    assert ranks_named(numbers) == text


def test_a_hang_that_only_status_has_seen_outlasts_the_cancelled_job(new_judge):
    launcher = new_judge()
    launcher.update(moving(NOW - 1), NOW - 1)
    (shown,) = new_judge(is_visitor=True).update(HUNG, NOW)

    findings = launcher.update([terminated(view) for view in HUNG], NOW + 1)
    assert findings == [shown._replace(ended=NOW + 1, outcome="the job ended")]


def test_status_saves_nothing_else(new_judge, state):
    assert new_judge(is_visitor=True).update([failed(rank(0, 1))], NOW)
    assert not list(state.iterdir())
