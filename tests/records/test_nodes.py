"""Nodes that share a records folder are one run."""

import sys
import time

import pytest

from otel_train.diagnosis.diagnose import diagnose
from otel_train.diagnosis.ledger import Ledger
from otel_train.records.format import Heard
from otel_train.records.peers import Peers, PeersFile, signature_of
from otel_train.store.view import Collectives
from tests.support import views
from tests.support.network import private_network
from tests.support.records import Node, points, recorded
from tests.support.system import wait_for
from tests.support.views import NOW, failed, rank, silent, waiting
from tests.support.webhook import Webhook

TRAINER = """
    import torch
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, 1000):
        if step == 100 and os.environ["RANK"] == "1":
            pause()
            raise ValueError("a bad shard")
        model(torch.ones(4)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(0.05)
"""


def test_a_hang_and_then_a_crash_on_the_second_node_are_named_and_notified_once(processes, records, tmp_path):
    script = processes.unmodified(TRAINER)
    with private_network() as network, Webhook("10.99.0.1") as webhook:
        hosts = [network.add_host(processes, name) for name in ("node-a", "node-b")]
        shared = {"MASTER_ADDR": hosts[0].address, "MASTER_PORT": 29500, "WORLD_SIZE": 2, "GLOO_SOCKET_IFNAME": "eth0"}
        jobs = [
            processes.start(
                *(*host.prefix, sys.executable, "-m", "otel_train", "run", "--run-id=7", "--stall-limit=20"),
                *("--dir", tmp_path / f"state{number}", "--notify", webhook.url, "--", sys.executable, script),
                env={**shared, "RANK": number, "no_proxy": "*"},
            )
            for number, host in enumerate(hosts)
        ]
        wait_for(lambda: all("warning: train has hung" in job.log for job in jobs), 150)
        jobs[1].go_on()
        for job in jobs:
            job.finish(1)

    opened = [(one["kind"], one["ranks"]) for one in webhook.messages if one["event"] != "ended"]
    assert opened == [("stall", [1]), ("failure", [1])]
    assert len(webhook.told()) == len(set(webhook.told()))
    for job in jobs:
        assert "at step 99: rank 1 is standing still" in job.log
        assert "critical: train failed after step 99: rank 1 raised ValueError: a bad shard" in job.log
    assert len(list(records.iterdir())) == 1
    account = recorded(records)
    assert (account["hosts"], account["outcome"]) == (["node-a", "node-b"], "failed")
    assert [(one["kind"], one["ranks"]) for one in account["findings"]] == [("failure", [1]), ("stall", [1])]
    assert [max(dict(points(account, "loss", number))) for number in (0, 1)] == [99, 99]


@pytest.fixture
def nodes(tmp_path, records):
    started = [Node(tmp_path / f"state{number}", records) for number in range(3)]
    yield started
    for node in started:
        node.keeper.close()


def view(kind, number, **more):
    own = {"size": 3, "now": time.time(), "started": time.time() // 3600 * 3600 - 7200}
    return rank(number, **own) if kind is rank else kind(number, view=own, **more)


def until(nodes, ranks, condition):
    """Show each node its rank again and again, until its findings meet the condition."""

    def holds():
        found = [node.see([ranks(number)], time.time()) for number, node in nodes.items()]
        return all(map(condition, found)) and found

    return wait_for(holds)


def meet(nodes):
    """Wait until the first node leads the others."""
    files = [PeersFile(node.directory, rank(0).key.run_stem) for node in nodes[1:]]

    def have_met(findings):
        return all((peers := one.read()) and peers.heard_by_leader for one in files)

    until(dict(enumerate(nodes)), lambda number: view(rank, number), have_met)


def test_the_next_node_takes_over_from_a_leader_that_ends_and_repeats_nothing(nodes):
    def hung(number, seconds=70):
        return view(silent if number == 2 else waiting, number, seconds=seconds)

    meet(nodes)
    until(dict(enumerate(nodes)), lambda number: hung(number, 50), lambda found: found and found[0].ranks == (2,))
    until(dict(enumerate(nodes)), hung, lambda found: found[0].reaches())
    nodes[0].see([view(rank, 0)._replace(state="complete")], time.time(), is_last=True)
    nodes[0].keeper.close()
    rest = {1: nodes[1], 2: nodes[2]}
    until(rest, lambda number: view(rank, number), lambda found: found[0].ended)

    assert [[change.event for change in node.notified] for node in nodes] == [["rose"], ["ended"], []]


def test_a_leader_that_only_followed_waits_to_hear_of_the_cause(nodes, monkeypatch):
    meet(nodes)
    monkeypatch.setattr(views, "NOW", time.time())
    ended = [failed(view(rank, 0), "network"), failed(view(rank, 1), "network"), failed(view(rank, 2), ago=0.5)]

    assert nodes[0].see([ended[0]], time.time()) == []
    until(dict(enumerate(nodes)), ended.__getitem__, lambda found: found and nodes[0].notified)
    assert [[change.finding.ranks for change in node.notified] for node in nodes] == [[(2,)], [], []]


def test_what_a_killed_leader_had_not_told_yet_is_told_by_another(nodes, monkeypatch):
    meet(nodes)
    monkeypatch.setattr(views, "NOW", time.time() - 20)
    crashed = failed(view(rank, 1))
    nodes[1].see([crashed], time.time())
    # The leader finds the failure, and dies in the seconds for which it holds that back.
    wait_for(lambda: nodes[0].see([view(rank, 0)], time.time()))
    until({1: nodes[1]}, lambda _: crashed, lambda _: nodes[1].notified)

    assert [[change.finding.ranks for change in node.notified] for node in nodes] == [[], [(1,)], []]


@pytest.mark.parametrize("dead", [0, 1])
def test_a_node_that_is_killed_whole_is_named_before_the_other_ends(nodes, monkeypatch, dead):
    meet(nodes[:2])
    monkeypatch.setattr(views, "NOW", time.time())
    survivor, own = nodes[1 - dead], [failed(view(rank, 1 - dead), "network")]
    survivor.judge.wait_for_peers(lambda: survivor.see(own, time.time()))

    found = survivor.see(own, time.time(), is_last=True)
    assert [(one.kind, one.ranks, one.judged_by) for one in found] == [("lost", (dead,), None), ("failure", (), None)]


def following(heard_ago, of):
    return Peers(NOW, Ledger(), has_leader=True, heard_by_leader=Heard(NOW - heard_ago, signature_of(of)))


def test_a_node_speaks_for_itself_if_the_leader_may_not_know():
    healthy, crashed = [rank(1)], [failed(rank(1))]

    assert following(2, healthy).leader_judges(crashed, NOW, is_last=False)
    assert following(600, crashed).leader_judges(crashed, NOW, is_last=True)
    assert not following(2, healthy).leader_judges(crashed, NOW, is_last=True)
    assert not following(40, healthy).leader_judges(healthy, NOW, is_last=False)
    assert not Peers(NOW, Ledger(), has_leader=True).leader_judges(healthy, NOW, is_last=False)


@pytest.mark.parametrize("age", [5, 14, 50])
def test_an_old_view_of_a_healthy_rank_is_no_evidence_against_it(age):
    peers = Peers(NOW, Ledger(), ranks=(rank(1, 2, now=NOW - age, limit=4.0, collectives=Collectives(wait=0.0)),))
    hung, going_on = [waiting(0, age + 1, view={"size": 2, "limit": 4.0})], [rank(0, 2, limit=4.0)]

    assert [one.ranks for one in diagnose([*hung, *peers.in_sight(hung, NOW)], NOW)] == [()]
    assert diagnose([*going_on, *peers.in_sight(going_on, NOW)], NOW) == []


@pytest.mark.parametrize(
    ("own", "read_ago", "expected"),
    [
        (waiting(0, 90, view={"size": 2}), 0, [("lost", (1,)), ("stall", ())]),
        (waiting(0, 90, view={"size": 2}), 80, [("stall", ())]),  # It is we who cannot read the folder.
        (silent(0, 90, view={"size": 2}), 0, [("stall", ())]),  # Nobody waits for it.
        (rank(0, 2), 0, []),  # Only its exporter is gone.
    ],
)
def test_a_node_that_falls_silent_is_named_only_if_the_others_wait_since_then(own, read_ago, expected):
    peers = Peers(NOW - read_ago, Ledger(), ranks=(rank(1, 2, now=NOW - 91, host="node-b"),))

    found = diagnose([own, *peers.in_sight([own], NOW)], NOW, out_of_contact=peers.out_of_contact([own], NOW))
    assert [(one.kind, one.ranks) for one in found] == expected
