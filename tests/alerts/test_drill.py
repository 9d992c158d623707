"""Real jobs, real Prometheus and real Alertmanager, with the shipped settings. `make drill` measures the times."""

import pytest

from tests.support.drill import CAN_LEAK, HEALTHY, Drill
from tests.support.system import require

EXPECTED = {
    "nan": ("TrainingLossNotFinite", "Rank 1 of demo (nan) had a NaN or infinite loss at step 100"),
    "kill": ("TrainingRankFailed", "Rank 1 of demo (kill) was killed"),
    "hang": ("TrainingStalled", "demo (hang) has stalled, and rank 1 has not joined a collective"),
    "leak": ("TrainingHostOomRisk", "Rank 1 of demo (leak) is at its host memory limit"),
}


@pytest.mark.timeout(400)
def test_each_fault_is_notified_with_its_run_and_rank_and_a_healthy_job_is_not(processes, tmp_path):
    drill = Drill(processes, tmp_path)

    assert drill.rule_errors == {}
    assert [labels for labels in drill.ever_fired if labels.get("run_id") in (HEALTHY, None)] == []
    for fault in drill.jobs.keys() - {HEALTHY}:
        name, summary = EXPECTED[fault]
        notifications = drill.notifications(fault)
        (first,) = notifications[0]["alerts"]
        assert (first["labels"]["alertname"], first["annotations"]["summary"]) == (name, summary)
        alerts = [alert["labels"] for notification in notifications for alert in notification["alerts"]]
        assert {(labels["alertname"], labels["run"], labels["rank"]) for labels in alerts} == {(name, "demo", "1")}
        assert len(alerts) == len({labels["severity"] for labels in alerts})
    require(CAN_LEAK, "root and cgroup v1 for the leak; the other faults passed")
