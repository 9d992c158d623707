"""Each scenario runs through the diagnosis and through the shipped rules, and both must give its answer.

The cluster is shared: another team runs a healthy job of the same name and id, and one pod is scraped twice.
"""

from collections import defaultdict

import pytest

from otel_train.diagnosis.diagnose import CHECKS
from otel_train.export.judge import Judge
from otel_train.model import kinds
from otel_train.store.directory import StateDirectory
from tests.alerts.scenarios import NOBODY, SCENARIOS
from tests.support.rule_engine import GROUP_WAIT, notified

KIND_OF = {alert: kind for kind, alert in kinds.ALERTS.items()}
JUDGING_SECONDS = 5
CASES = [(name, "today") for name in SCENARIOS]
CASES += [(name, "release 1") for name, one in SCENARIOS.items() if one.release_1]
AT_30_SECONDS = (
    "a_deadlock_lasts_until_the_timeout_and_the_job_restarts",
    "a_gpu_is_nearly_full",
    "a_job_that_mutes_failures_fails_and_its_pods_go",
    "a_rank_fills_its_host",
    "a_rank_loads_slowly",
    "the_network_fails_a_while_after_rank_0_worked_alone",
)
CASES += [(name, "30 s") for name in AT_30_SECONDS]


def play(scenario, cluster):
    """Return when the scenario began."""
    if scenario.at_start:
        scenario.play(cluster, cluster.start)
        return 0
    ranks = [cluster.start(number, node) for number, node in enumerate("abc"[: scenario.size])]
    cluster.train(ranks, 20)
    scenario.play(cluster, ranks)
    return 20


def verdict(warnings):
    """`warnings` holds a time, a kind and a rank for each. Return whom each kind has named, and the first time."""
    named = defaultdict(set)
    for _, kind, rank in warnings:
        named[kind].add(rank)
    return dict(named), min((time for time, _, _ in warnings), default=None)


@pytest.mark.parametrize(("name", "variant"), CASES)
def test_the_diagnosis_and_the_rules_agree(cluster, clock, tmp_path, monkeypatch, name, variant):
    scenario = SCENARIOS[name]
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", str(scenario.size))
    judge, findings = Judge(StateDirectory(tmp_path / "judge"), is_visitor=True), []

    cluster.in_pods("ours", "abc")
    cluster.in_pods("theirs", "z")
    cluster.scrape_twice("b")
    namesake = cluster.start(1, "z")

    def diagnose():
        if cluster.now % JUDGING_SECONDS == 0:
            namesake.step()
        for finding in judge.update(cluster.views("z"), clock.wall()) if cluster.now % JUDGING_SECONDS == 0 else ():
            if finding.reaches(kinds.WARNING) and not finding.muted:
                findings.extend((cluster.now, finding.kind, rank) for rank in finding.ranks or [NOBODY])

    cluster.each_second, cluster.is_release_1, cluster.scrape_delays = (
        diagnose,
        variant == "release 1",
        {"b": 7, "c": 13},
    )
    if variant == "30 s":
        cluster.scrape_seconds, cluster.scrape_delays = 30, {"b": 14, "c": 26}
    began = play(scenario, cluster)

    firings = notified(cluster.firings())
    assert all((one.labels["namespace"], one.labels["team"]) == ("ours", "of-ours") for one in firings), firings
    assert all({"pod", "node"} <= set(one.labels) for one in firings), firings
    alerts = [
        (
            one.began - GROUP_WAIT,
            KIND_OF[one.labels["alertname"]],
            int(one.labels["rank"]) if "rank" in one.labels else NOBODY,
        )
        for one in firings
    ]
    (by_diagnosis, diagnosed_at), (by_rules, fired_at) = verdict(findings), verdict(alerts)
    expected = {kind: {rank} for kind, rank in scenario.blames.items()}
    assert (by_diagnosis, by_rules) == (expected, expected), f"{by_diagnosis} and {by_rules} from {firings}"
    for time in (diagnosed_at, fired_at) if expected and variant != "30 s" else ():
        assert scenario.between[0] <= time - began <= scenario.between[1]


def test_the_table_has_every_kind_that_both_can_know():
    # A diagnosis sees a lost rank only through a shared records folder, which tests/records/test_nodes.py covers.
    assert {kind for scenario in SCENARIOS.values() for kind in scenario.blames} == set(CHECKS) - {"lost"}
