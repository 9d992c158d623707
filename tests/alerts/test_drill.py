"""Real jobs, real Prometheus and real Alertmanager, with the shipped settings. `make drill` has every case."""

import pytest

from tests.support.drill import CAN_LEAK, CULPRITS, DEMOS, Drill, launched
from tests.support.system import require

SOME_CULPRITS = [
    ("healthy", "batchnorm"),
    ("slow-optimizer", "batchnorm"),
    ("hang-backward", "plain"),
    ("gil", "plain"),
]


@pytest.mark.timeout(500)
def test_each_fault_of_the_demo_is_notified_with_its_run_and_rank_and_a_healthy_one_is_not(processes, tmp_path):
    assert Drill(processes, tmp_path, DEMOS).faults() == []
    require(CAN_LEAK, "root and cgroup v1 for the leak; the other faults passed")


@pytest.mark.timeout(500)
def test_the_culprit_among_four_unmodified_ranks_is_named(processes, tmp_path):
    cases = [launched(fault, model, *CULPRITS[fault]) for fault, model in SOME_CULPRITS]

    assert Drill(processes, tmp_path, cases).faults() == []
