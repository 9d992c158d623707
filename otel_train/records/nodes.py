"""Finds a run's other nodes in its record. Of those that write there now, the one with the lowest rank leads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from otel_train import catalog
from otel_train.diagnosis.ledger import Ledger, joined
from otel_train.model import kinds
from otel_train.records.folder import ChapterName, RecordFolder
from otel_train.records.format import Head, Heard, UnreadableError, label_of
from otel_train.records.peers import FRESH_SECONDS, Peers


def may_have_peers(head: Head) -> bool:
    return any(rank.world_size is None or rank.world_size > len(head.ranks) for rank in head.ranks)


def find_peers(folder: RecordFolder, own: Head, now: float) -> Peers | None:
    """Return what the record says of the run's other nodes, or None if there are none.

    A node that follows reads only the leader's head, so the work grows with the nodes and not with their square.
    """
    chapters, lowest = folder.chapters(), min(_numbers(own), default=0)
    for head in _of_this_attempt(folder, (one for one in chapters if one.rank < lowest), own):
        if not head.is_closed and abs(now - head.written) < FRESH_SECONDS:
            return Peers(
                now, _as_told(head), has_leader=True, heard_by_leader=head.heard.get(own.node), ranks=head.ranks
            )
    heads = sorted(_of_this_attempt(folder, chapters, own), key=lambda head: head.written)
    if not heads:
        return None
    ranks = {rank.key.rank: rank for head in heads for rank in head.ranks if rank.key.rank != catalog.COMMAND_RANK}
    heard = {head.node: Heard(head.written, head.signature) for head in heads}
    return Peers(now, joined(*map(_as_told, heads)), ranks=tuple(ranks.values()), heads=heard)


def _of_this_attempt(folder: RecordFolder, chapters: Iterable[ChapterName], own: Head) -> Iterator[Head]:
    started, numbers = min((rank.started or 0.0 for rank in own.ranks), default=0.0), _numbers(own)
    for chapter in chapters:
        try:
            head = folder.head(chapter.name)
        except (FileNotFoundError, UnreadableError):
            continue
        was_alive = any(rank.heartbeat >= started for rank in head.ranks)
        if head.node != own.node and was_alive and numbers.isdisjoint(_numbers(head)):
            yield head


def _numbers(head: Head) -> set[int]:
    return {rank.key.rank for rank in head.ranks} - {catalog.COMMAND_RANK}


def _as_told(head: Head) -> Ledger:
    """Return the findings that the node has told. If it ends before it tells one, we must find that ourselves."""
    told = (one for one in head.ledger.entries if label_of(one.finding) not in head.untold)
    known = (one for one in told if kinds.is_known(one.finding.kind, one.finding.severity))
    return Ledger(
        tuple(one._replace(finding=one.finding._replace(judged_by=one.finding.judged_by or head.host)) for one in known)
    )
