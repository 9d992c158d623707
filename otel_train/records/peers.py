"""What a node knows of its run's other nodes.

The keeper reads that from the record, and leaves it in the state directory. So no judge ever waits for a shared file
system, and all judges of one node see the same.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from otel_train import catalog
from otel_train.diagnosis.job import has_failed
from otel_train.diagnosis.ledger import Ledger
from otel_train.diagnosis.standing import QUIET_SECONDS
from otel_train.digests import digest
from otel_train.model.causes import CONSEQUENCES
from otel_train.records.format import Heard
from otel_train.store import strict_json
from otel_train.store.directory import StateDirectory
from otel_train.store.view import RankView

# A node writes about every 2 s. What it said of a running rank counts for this long, and so does its claim to lead.
FRESH_SECONDS = 15.0
# A node is out of contact after this long, or much sooner if our ranks have just lost their connections.
_SILENT_SECONDS, _SILENT_SECONDS_AFTER_FAILURE = 60.0, 8.0
_SUFFIX = ".peers"


class Peers(NamedTuple):
    read_at: float
    ledger: Ledger  # the leader's findings, or if this node leads, those that other nodes have told
    # The next two are for a node that follows.
    has_leader: bool = False
    heard_by_leader: Heard | None = None
    ranks: tuple[RankView, ...] = ()  # A node that follows knows only the leader's.
    heads: Mapping[str, Heard] = {}  # what the leader has read, by node

    def leader_judges(self, own: Sequence[RankView], now: float, *, is_last: bool) -> bool:
        """Whether this node can leave its ranks to the leader. In doubt it cannot, so that nothing is missed."""
        if not (heard := self.heard_by_leader):
            return False
        if heard.signature == signature_of(own) and all(rank.state != catalog.RUNNING for rank in own):
            return True
        return abs(now - heard.written) < 2 * FRESH_SECONDS and not (is_last and self.leader_lacks_news(own))

    def leader_lacks_news(self, own: Sequence[RankView]) -> bool:
        has_news = any(has_failed(rank) or rank.nonfinite.losses for rank in own)
        heard = self.heard_by_leader
        return self.has_leader and has_news and (not heard or heard.signature != signature_of(own))

    def in_sight(self, own: Sequence[RankView], now: float) -> list[RankView]:
        progress = max((rank.progress.last_time or 0.0 for rank in own), default=0.0)
        return [
            _as_of(rank, now, progress) if rank.state == catalog.RUNNING else rank
            for rank in self.ranks
            if rank.state != catalog.RUNNING or abs(now - rank.read_at) < FRESH_SECONDS
        ]

    def out_of_contact(self, own: Sequence[RankView], now: float) -> list[RankView]:
        """Return the other nodes' ranks that have gone silent. There are none while we cannot read the folder."""
        has_followed = any(
            one.state == catalog.FAILED and one.last_failure and one.last_failure.reason in CONSEQUENCES for one in own
        )
        limit = _SILENT_SECONDS_AFTER_FAILURE if has_followed else _SILENT_SECONDS
        silent = (rank for rank in self.ranks if self.read_at - rank.read_at > limit)
        return [rank for rank in silent if rank.state == catalog.RUNNING and now - self.read_at < FRESH_SECONDS]


def _as_of(rank: RankView, now: float, own_progress: float) -> RankView:
    """Adjust another node's view for its age, so that a late view does not make its rank look stalled."""
    last_time = rank.progress.last_time
    if rank.evidence.silence or not last_time or rank.read_at - last_time > 1.5 * QUIET_SECONDS:
        return rank
    if own_progress > rank.read_at:
        return rank._replace(progress=rank.progress._replace(last_time=last_time + max(now - rank.read_at, 0.0)))
    # It may have begun to wait since.
    return rank._replace(collectives=rank.collectives._replace(wait=rank.collectives.wait or None))


def signature_of(ranks: Iterable[RankView]) -> str:
    """Return a digest that changes when a rank starts, ends or has its first NaN."""
    standing = sorted((rank.key.rank, rank.state, rank.restarts, bool(rank.nonfinite.losses)) for rank in ranks)
    return digest(repr(standing).encode(), 8)


def write_peers(directory: StateDirectory, run_stem: str, peers: Peers | None) -> None:
    with contextlib.suppress(OSError):  # With read access alone, each node judges for itself.
        if peers:
            directory.replace(run_stem + _SUFFIX, json.dumps(strict_json.encode(peers)))
        else:
            directory.remove(run_stem + _SUFFIX)


class PeersFile:
    """Reads the file again only when it has changed, since a large job's is large."""

    def __init__(self, directory: StateDirectory, run_stem: str) -> None:
        self._directory = directory
        self._name = run_stem + _SUFFIX
        self._version: object = None
        self._peers: Peers | None = None

    def read(self) -> Peers | None:
        with contextlib.suppress(OSError, ValueError, RecursionError):
            if not (status := self._directory.status(self._name)):
                return None
            if (version := (status.st_ino, status.st_mtime_ns)) != self._version:
                with open(self._directory.open_for_reading(self._name), "rb") as file:
                    self._peers, self._version = strict_json.decode(Peers, json.load(file)), version
            return self._peers
        return None
