"""`Job`: what a check gets to see of one run."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from otel_train import catalog
from otel_train.diagnosis.finding import Finding
from otel_train.diagnosis.past import Past
from otel_train.store.view import HostMemory, RankView


class Job:
    def __init__(
        self, views: Sequence[RankView], now: float, past: Past, out_of_contact: Sequence[RankView] = ()
    ) -> None:
        self.name, self.run_id, _ = views[0].key
        self.now = now
        self.past = past
        self.out_of_contact = out_of_contact  # the last views of ranks on other nodes, which are not among `ranks`
        self.command = next((rank for rank in views if rank.key.rank == catalog.COMMAND_RANK), None)
        self.ranks = sorted((rank for rank in views if rank is not self.command), key=lambda rank: rank.key.rank)
        self.running = [rank for rank in self.ranks if rank.state == catalog.RUNNING]
        # An elastic job may have shrunk, and the files of its earlier ranks stay for a while.
        latest = max(self.ranks, key=lambda rank: rank.started or 0.0, default=None)
        self.size = (latest and latest.world_size) or len(self.ranks)
        # Other nodes' ranks may be out of sight, and any of those may be the one at fault.
        self.is_wholly_seen = len(self.ranks) >= self.size
        self._muted = {kind for rank in views for kind in rank.evidence.muted}

    def finding(self, kind: str, severity: str, ranks: Iterable[int], summary: str, **fields: Any) -> Finding:
        """Make a finding of this run. The run's name is put in front of `summary`."""
        head = (kind, severity, self.name, self.run_id, tuple(sorted(ranks)), f"{self.name} {summary}")
        return Finding(*head, muted=kind in self._muted, **fields)

    def singled_out(self, suspects: Collection[RankView], among: Collection[RankView]) -> list[int]:
        """Return the suspects' numbers, unless what they show is true of all `among` and so tells nothing."""
        is_alone = max(self.size, len(self.ranks)) == 1
        return numbers(suspects) if is_alone or len(suspects) < len(among) else []


def numbers(ranks: Iterable[RankView]) -> list[int]:
    return [rank.key.rank for rank in ranks]


def has_failed(rank: RankView) -> bool:
    return rank.state in (catalog.FAILED, catalog.KILLED)


def host_memory_used(memory: HostMemory) -> float | None:
    """Return the working set without its file cache, which the kernel drops before it kills anything."""
    return None if memory.usage is None else memory.usage - (memory.active_cache or 0.0)


def latest_step(ranks: Iterable[RankView]) -> float | None:
    return max((rank.progress.step for rank in ranks if rank.progress.step is not None), default=None)
