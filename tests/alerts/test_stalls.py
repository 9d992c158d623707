import pytest

from tests.support.cluster import MINUTE, alert

NAME = "TrainingStalled"
_FINDINGS = {
    "heartbeat": "is frozen",
    "collectives": "has not joined a collective",
    "exit": "has ended before the others",
    "silence": "has been silent longest",
}


def stalled(evidence, silence, severity="warning"):
    summary = f"gpt (7) has stalled, and rank 1 {_FINDINGS[evidence]}"
    labels = {"evidence": evidence, "group": "default" if evidence == "collectives" else None}
    return alert(severity, 1, summary, f"No progress for {silence}. That rank is on b.", **labels)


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

    cluster.assert_fires(NAME, 100, stalled("silence", "1m 10s"))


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
