from tests.support.cluster import MINUTE

GOODPUT = "round(100 * run:training_goodput:ratio1h)"


def test_a_steady_run_is_all_good_but_for_its_evaluations(cluster):
    rank = cluster.start()
    for _ in range(7):
        with rank.run.stage("evaluating"):
            cluster.wait(MINUTE)
        cluster.train([rank], 9 * MINUTE, every=5)

    cluster.assert_recorded(GOODPUT, 90)


def test_the_downtime_of_a_recreated_pod_and_its_repeated_steps_are_lost(cluster):
    rank = cluster.start()
    cluster.train([rank], 40 * MINUTE, every=5)
    rank.kill()
    cluster.unreachable.add("a")
    cluster.wait(6 * MINUTE)
    rank = cluster.start(node="b")
    rank.step(step=31 * MINUTE // 5)
    cluster.train([rank], 24 * MINUTE, every=5)

    # Of the last hour, 6 minutes were down and 9 were spent again.
    cluster.assert_recorded(GOODPUT, 75)
