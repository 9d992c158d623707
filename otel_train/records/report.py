"""Reads a record, and gives its summary or its whole account as strict JSON. docs/records.md lists the fields."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from otel_train import catalog
from otel_train.diagnosis.job import latest_step
from otel_train.diagnosis.rank_status import rank_status, worst_first
from otel_train.records import format
from otel_train.records.charts import curves_of
from otel_train.records.folder import RecordFolder
from otel_train.records.format import Head, Stretch, UnreadableError
from otel_train.records.merging import Merged, merged
from otel_train.store import strict_json

# The curves of more ranks would take too long to read. Those that a finding names are always among them.
MAX_RANKS_WITH_CURVES = 64


class Record(NamedTuple):
    id: str
    heads: Mapping[str, Head]  # by chapter
    run: Merged | None  # This is None if no chapter can be read.
    problems: Sequence[str] = ()

    @classmethod
    def of(cls, id: str, heads: Mapping[str, Head], now: float, problems: Sequence[str] = ()) -> Record:
        return cls(id, heads, merged(list(heads.values()), now), problems)

    @property
    def named_ranks(self) -> list[int]:
        return list(dict.fromkeys(rank for one in (self.run.findings if self.run else ()) for rank in one.ranks))

    @property
    def ranks_with_curves(self) -> set[int]:
        others = sorted({rank.key.rank for head in self.heads.values() for rank in head.ranks} - {catalog.COMMAND_RANK})
        return set(itertools.islice(dict.fromkeys((*self.named_ranks[:8], *others)), MAX_RANKS_WITH_CURVES))


def read_record(folder: RecordFolder, now: float) -> Record:
    heads, problems = {}, []
    for chapter in folder.chapters():
        try:
            heads[chapter.name] = folder.head(chapter.name)
        except FileNotFoundError:
            continue
        except (OSError, UnreadableError) as error:
            problems.append(str(error))
    return Record.of(folder.id, heads, now, problems)


def read_stretches(folder: RecordFolder, record: Record, but: str = "") -> dict[str, list[Stretch]]:
    wanted, chapters = record.ranks_with_curves, {}
    for name, head in record.heads.items():
        if name != but and any(rank.key.rank in wanted for rank in head.ranks):
            # Points move from the tail to the curves, so in this order none is missed.
            contents = [folder.read(name + kind) for kind in (format.TAIL, format.CURVES)]
            chapters[name] = [one for data in contents for one in format.decode_stretches(data) if one.rank in wanted]
    return chapters


def summary_of(record: Record) -> dict[str, Any]:
    run = record.run
    assert run
    ranks = [rank for rank in run.ranks if rank.key.rank != catalog.COMMAND_RANK]
    return {
        "id": record.id,
        "run": run.run,
        "run_id": run.run_id,
        "outcome": run.outcome,
        "began": run.began,
        "updated": max(rank.heartbeat for rank in run.ranks),
        "step": strict_json.encode(latest_step(ranks)),
        "rank_count": len(ranks),
        "finding": run.findings[0].to_json() if run.findings else None,
    }


def account_of(record: Record, chapters: Mapping[str, Iterable[Stretch]]) -> dict[str, Any]:
    run = record.run
    assert run
    still_open = [one for one in run.findings if one.ended is None]
    ranks = [
        {
            **rank_status(rank, still_open),
            "host": rank.host,
            "heartbeat": rank.heartbeat,
            "section_seconds": strict_json.encode(dict(rank.section_seconds)),
        }
        for rank in run.ranks
    ]
    of_ranks = [seconds for seconds in run.stage_seconds.values() if seconds]
    stages = {stage: sum(one.get(stage, 0.0) for one in of_ranks) / len(of_ranks) for own in of_ranks for stage in own}
    return {
        **summary_of(record),
        "command": run.command,
        "hosts": list(dict.fromkeys(rank.host for rank in run.ranks if rank.host)),
        "findings": [finding.to_json() for finding in run.findings],
        "stage_seconds": strict_json.encode({stage: seconds for stage, seconds in stages.items() if seconds}),
        "ranks": sorted(ranks, key=worst_first),
        "curves": list(curves_of(chapters, record.named_ranks)),
        "curve_ranks": len(record.ranks_with_curves),
        "problems": list(record.problems),
    }


def report_of(accounts: Sequence[dict[str, Any]], now: float) -> dict[str, Any]:
    return {"time": now, "findings": [one for run in accounts for one in run["findings"]], "runs": list(accounts)}
