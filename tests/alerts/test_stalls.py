import pytest

from tests.support.cluster import MINUTE, alert

NAME = "TrainingStalled"
_FINDINGS = {
    "heartbeat": "is frozen",
    "collectives": "has not joined a collective",
    "exit": "has ended before the others",
    "silence": "is silent",
}
NEAR_TIMEOUT = " A rank has waited for more than 50% of its collective's timeout."


def stalled(evidence, silence, severity="warning", note="", **labels):
    summary = f"gpt (7) has stalled, and rank 1 {_FINDINGS[evidence]}"
    labels = {"evidence": evidence, "group": "default" if evidence == "collectives" else None, **labels}
    note = " It froze." if evidence == "heartbeat" else note
    return alert(severity, 1, summary, f"No progress for {silence}. That rank is on b.{note}", **labels)


def all_waiting(silence, severity="warning", note=""):
    summary = "gpt (7) has stalled, and all ranks wait in a collective"
    description = f"No progress for {silence}. That points to a GPU, the network or mismatched collectives.{note}"
    return alert(severity, None, summary, description, evidence="all_waiting")


def untold(silence):
    summary = "gpt (7) has stalled, and we cannot tell which rank is at fault"
    return alert("warning", None, summary, f"No progress for {silence}. Compare the ranks' stacks.", evidence="silence")


def hang(cluster, seconds, waiting=(), idle=(), timeout=10 * MINUTE, meanwhile=lambda: None):
    """Ranks say whether they wait once they have made no progress for 5 s."""
    for second in cluster.seconds(seconds):
        meanwhile()
        for rank in (*waiting, *idle) if second > 5 else ():
            rank.in_collective(second - 5 if rank in waiting else 0, timeout)


@pytest.fixture
def world(monkeypatch):
    def set_size(size):
        monkeypatch.setenv("RANK", "0")
        monkeypatch.setenv("WORLD_SIZE", str(size))

    return set_size


def report_collectives(ranks, *counts):
    for rank, count in zip(ranks, counts, strict=True):
        rank.report("training_collective_sequence", count, group="default")


def test_a_hang_warns_past_the_limit_and_is_critical_ten_minutes_later(cluster):
    ranks = cluster.job()
    cluster.train(ranks, 20)
    report_collectives(ranks, 21, 20)
    cluster.wait(12 * MINUTE)

    both = [stalled("collectives", "11m 10s"), stalled("collectives", "11m 10s", "critical")]
    early = stalled("collectives", "1m 10s")
    cluster.assert_alerts(NAME, {95: [], 100: [early], 695: both[:1], 700: both})


def test_a_frozen_rank_is_named_among_1000_whatever_its_last_count(cluster):
    ranks = cluster.job()
    cluster.train(ranks, 20)
    report_collectives(ranks, 20, 21)
    ranks[1].frozen = True
    cluster.wait(85)
    cluster.copy_rank(0, range(2, 1000))

    cluster.assert_fires(NAME, 100, stalled("heartbeat", "1m 10s"))


def test_without_better_evidence_the_alert_says_so(cluster):
    ranks = cluster.job()
    cluster.train(ranks, 20)
    report_collectives(ranks, 20, 20)
    cluster.train(ranks[:1], 2)
    cluster.wait(85)

    cluster.assert_fires(NAME, 100, untold("1m 10s"))


def test_a_stall_shows_beside_a_healthy_job_of_its_name_and_the_ranks_old_node(cluster):
    cluster.start(1, "c").fail(KeyboardInterrupt())
    rank, other = cluster.start(1, "b"), cluster.start(1, "b", run_id="8")
    cluster.train([rank, other], 20)
    with other.run.stage("evaluating"):
        cluster.train([other], 85)

    cluster.assert_fires(NAME, 100, stalled("silence", "1m 10s"))


def test_a_stage_not_seen_before_has_half_an_hour(cluster):
    rank = cluster.start(1, "b")
    cluster.train([rank], 20)
    rank.run.stage("checkpointing")
    cluster.wait(31 * MINUTE)

    cluster.assert_fires(NAME, 1840, stalled("silence", "30m 10s"))


def test_an_idle_notebook_is_silent(cluster):
    rank = cluster.start(1, "b")
    cluster.train([rank], 20)
    rank.run.stage("idle")
    cluster.wait(45 * MINUTE)

    cluster.assert_silent()


def test_slow_steps_raise_the_limit(cluster):
    cluster.train([cluster.start(1, "b")], 20 * MINUTE, every=2 * MINUTE)
    cluster.wait(9 * MINUTE)

    cluster.assert_fires(NAME, 28 * MINUTE + 25, stalled("silence", "8m 15s"))


def test_a_long_start_and_compilation_are_silent(cluster):
    ranks = cluster.job()
    cluster.wait(15 * MINUTE)
    cluster.train(ranks, 12 * MINUTE, every=6 * MINUTE)
    cluster.train(ranks, 2 * MINUTE)

    cluster.assert_silent()


@pytest.mark.parametrize("stage", ["evaluating", "checkpointing"])
@pytest.mark.parametrize("taking_part", [1, 2], ids=["rank 0 alone", "all ranks"])
def test_long_evaluations_and_checkpoints_are_silent(cluster, stage, taking_part):
    ranks = cluster.job()
    for minutes in (6, 9):
        cluster.train(ranks, 11 * MINUTE, every=3)
        for rank in ranks[:taking_part]:
            rank.run.stage(stage)
        cluster.wait(minutes * MINUTE)
        for rank in ranks:
            rank.run.stage("training")
    cluster.train(ranks, 6 * MINUTE, every=3)

    cluster.assert_silent()


def test_a_failed_scrape_does_not_put_off_the_critical_alert(cluster):
    rank = cluster.start(1, "b")
    cluster.train([rank], 20)
    for second in cluster.seconds(12 * MINUTE):
        cluster.unreachable = {"b"} if 400 <= second < 415 else set()

    both = [stalled("silence", "11m 10s", severity) for severity in ("warning", "critical")]
    cluster.assert_alerts(NAME, {700: both})


def test_a_rank_that_left_early_is_named(cluster):
    ranks = cluster.job()
    cluster.train(ranks, 20)
    ranks[1].run.close()
    cluster.wait(85)

    cluster.assert_fires(NAME, 100, stalled("exit", "1m 10s"))


def test_a_peers_checkpoint_is_no_excuse_for_a_frozen_rank(cluster):
    ranks = cluster.job()
    cluster.train(ranks, 20)
    ranks[0].run.stage("checkpointing")
    ranks[1].frozen = True
    cluster.wait(85)

    cluster.assert_fires(NAME, 100, stalled("heartbeat", "1m 10s"))


def test_a_rank_that_only_evaluates_is_no_excuse(cluster):
    evaluator, learner = cluster.job()
    evaluator.run.stage("evaluating")
    cluster.train([evaluator, learner], 20)
    cluster.train([evaluator], 85)

    cluster.assert_fires(NAME, 100, stalled("silence", "1m 10s"))


def test_waiting_for_evaluation_steps_outside_a_stage_is_silent(cluster):
    ranks = cluster.job()
    cluster.train(ranks, 20)
    cluster.train(ranks[:1], 3 * MINUTE, phase="eval")
    cluster.train(ranks, 20)

    cluster.assert_silent()


def test_steps_recorded_on_rank_0_alone_are_silent(cluster):
    cluster.train(cluster.job()[:1], 42 * MINUTE, every=5)

    cluster.assert_silent()


def test_a_failed_scrape_of_rank_0_does_not_make_its_onlookers_stalled(cluster):
    rank = cluster.job()[0]
    for second in cluster.seconds(35 * MINUTE, every=5):
        rank.step()
        cluster.unreachable = {"a"} if 0 <= second - 33 * MINUTE < 30 else set()

    cluster.assert_alerts(NAME, {33 * MINUTE + second: [] for second in range(0, 60, 5)})


def test_in_a_chain_of_groups_the_rank_that_waits_for_nobody_is_named(cluster):
    ranks = [*cluster.job(), cluster.start(2)]
    cluster.train(ranks, 20)
    # Rank 2 waits for rank 0, which waits for rank 1.
    for rank, counts in zip(ranks, ({"default": 91, "2@0": 5}, {"default": 90}, {"2@0": 6}), strict=True):
        for group, count in counts.items():
            rank.report("training_collective_sequence", count, group=group)
    cluster.wait(85)

    cluster.assert_fires(NAME, 100, stalled("collectives", "1m 10s"))


@pytest.mark.parametrize(
    ("counts", "group"),
    [((21, 20), "default"), ((20, 20), None), ((20, 21), None)],
    ids=["it is behind", "the numbers tie", "the waiting rank is behind"],
)
def test_the_rank_with_nothing_in_flight_is_named_whatever_the_numbers(cluster, world, counts, group):
    world(2)
    ranks = cluster.job()
    cluster.train(ranks, 20)
    report_collectives(ranks, *counts)
    hang(cluster, 85, waiting=ranks[:1], idle=ranks[1:])

    cluster.assert_fires(NAME, 100, stalled("collectives", "1m 10s", group=group))


@pytest.mark.parametrize("counts", [(21, 20, 19), (21, 20, 22)], ids=["the other is not behind", "it is less so"])
def test_the_numbers_choose_among_ranks_with_nothing_in_flight(cluster, counts):
    ranks = [*cluster.job(), cluster.start(2)]
    cluster.train(ranks, 20)
    report_collectives(ranks, *counts)
    hang(cluster, 85, waiting=ranks[2:], idle=ranks[:2])

    cluster.assert_fires(NAME, 100, stalled("collectives", "1m 10s"))


def test_numbers_are_no_evidence_while_nobody_in_that_run_waits(cluster):
    ranks, other = cluster.job(), cluster.start(run_id="8")
    cluster.train(ranks, 20)
    report_collectives(ranks, 20, 30)
    cluster.train(ranks[:1], 2)
    hang(cluster, 85, waiting=[other], idle=ranks)

    cluster.assert_fires(NAME, 100, untold("1m 10s"))


def test_a_wait_within_a_slow_step_is_no_evidence_against_another_rank(cluster):
    ranks = cluster.job()
    cluster.train(ranks, 20)
    ranks[0].in_collective(2)
    ranks[1].in_collective(0)
    cluster.train(ranks[:1], 85, every=10)

    cluster.assert_fires(NAME, 105, stalled("silence", "1m 10s"))


@pytest.mark.parametrize(("counts", "evidence"), [((21, 20), "collectives"), ((20, 21), "silence")])
def test_a_rank_that_cannot_tell_whether_it_waits_is_named_before_one_that_waits(cluster, world, counts, evidence):
    world(2)
    ranks = cluster.job()
    cluster.train(ranks, 20)
    report_collectives(ranks, *counts)
    cluster.train(ranks[1:], 2)
    hang(cluster, 85, waiting=ranks[:1])

    cluster.assert_fires(NAME, 100, stalled(evidence, "1m 10s") if evidence == "collectives" else untold("1m 10s"))


def test_no_rank_is_named_when_all_wait(cluster, world):
    world(2)
    ranks = cluster.job()
    cluster.train(ranks, 20)
    report_collectives(ranks, 20, 25)
    hang(cluster, 12 * MINUTE, waiting=ranks, timeout=30 * MINUTE)

    both = [all_waiting("11m 10s", severity) for severity in ("warning", "critical")]
    cluster.assert_alerts(NAME, {95: [], 100: [all_waiting("1m 10s")], 695: both[:1], 700: both})


def test_all_of_1000_ranks_wait(cluster, world):
    world(1000)
    ranks = cluster.job()
    cluster.train(ranks, 20)
    hang(cluster, 85, waiting=ranks)
    cluster.copy_rank(0, range(2, 1000))

    cluster.assert_fires(NAME, 100, all_waiting("1m 10s"))


@pytest.mark.parametrize(
    ("size", "others"),
    [(3, []), (None, []), (3, [(0, "c")])],
    ids=["a rank is not seen", "the size is unknown", "a rank is seen twice"],
)
def test_not_all_ranks_are_said_to_wait_unless_all_are_seen(cluster, world, size, others):
    if size:
        world(size)
    ranks = [*cluster.job(), *(cluster.start(*place) for place in others)]
    cluster.train(ranks, 20)
    report_collectives(ranks[:2], 20, 21)
    cluster.train([ranks[0], *ranks[2:]], 2)
    hang(cluster, 85, waiting=ranks)

    cluster.assert_fires(NAME, 100, untold("1m 10s"))


@pytest.mark.parametrize("evidence", ["heartbeat", "exit"])
def test_a_rank_that_froze_or_ended_is_named_though_it_was_last_seen_waiting(cluster, world, evidence):
    world(2)
    ranks = cluster.job()
    cluster.train(ranks, 20)
    ranks[1].in_collective(1)
    if evidence == "exit":
        ranks[1].run.close()
    ranks[1].frozen = True
    hang(cluster, 85, waiting=ranks[:1])

    cluster.assert_fires(NAME, 100, stalled(evidence, "1m 10s"))


@pytest.mark.parametrize(("timeout", "note"), [(10 * MINUTE, NEAR_TIMEOUT), (30 * MINUTE, "")], ids=["NCCL", "gloo"])
def test_a_wait_for_a_first_checkpoint_warns_after_five_minutes(cluster, timeout, note):
    ranks = cluster.job()
    cluster.train(ranks, 20)
    ranks[1].run.stage("checkpointing")
    hang(cluster, 340, waiting=ranks[:1], idle=ranks[1:], timeout=timeout)

    cluster.assert_fires(NAME, 340, stalled("collectives", "5m 5s", note=note, group=None))


def test_a_hang_of_all_ranks_at_the_start_warns_at_half_the_timeout(cluster, world):
    world(2)
    hang(cluster, 6 * MINUTE, waiting=cluster.job())

    cluster.assert_fires(NAME, 325, all_waiting("5m 10s", note=NEAR_TIMEOUT))


def test_a_rank_whose_evaluation_goes_on_is_named_at_four_fifths_of_the_timeout(cluster):
    ranks = cluster.job()
    cluster.train(ranks, 20)
    report_collectives(ranks, 21, 20)
    ranks[1].run.stage("evaluating")
    hang(cluster, 9 * MINUTE, waiting=ranks[:1], meanwhile=ranks[1].step)

    cluster.assert_fires(NAME, 520, stalled("collectives", "8m 5s", note=NEAR_TIMEOUT, group=None))


def test_a_short_timeout_still_needs_a_quiet_minute(cluster):
    ranks = cluster.job()
    cluster.train(ranks, 15)
    ranks[1].run.stage("checkpointing")
    hang(cluster, 80, waiting=ranks[:1], idle=ranks[1:], timeout=40)

    cluster.assert_fires(NAME, 75, stalled("collectives", "55s", note=NEAR_TIMEOUT, group=None))


def test_a_wait_for_a_checkpoint_that_ends_within_five_minutes_is_silent(cluster):
    ranks = cluster.job()
    cluster.train(ranks, 20)
    with ranks[1].run.stage("checkpointing"):
        hang(cluster, 4 * MINUTE + 30, waiting=ranks[:1], idle=ranks[1:], timeout=30 * MINUTE)
    for rank in ranks:
        rank.readings.clear()
    cluster.train(ranks, 2 * MINUTE)

    cluster.assert_silent()


def test_the_last_wait_of_a_rank_that_has_ended_is_silent(cluster):
    _still_starting, rank = cluster.job()
    hang(cluster, 20, waiting=[rank], timeout=20)
    rank.fail(KeyboardInterrupt())
    cluster.wait(3 * MINUTE)

    cluster.assert_silent()


def test_the_timeout_changes_the_text_of_a_firing_alert_and_not_its_labels(cluster):
    ranks = cluster.job()
    cluster.train(ranks, 20)
    report_collectives(ranks, 21, 20)
    hang(cluster, 6 * MINUTE, waiting=ranks[:1], idle=ranks[1:])

    before, after = stalled("collectives", "4m 55s"), stalled("collectives", "5m 10s", note=NEAR_TIMEOUT)
    cluster.assert_fires(NAME, 330, after, before=[before])
