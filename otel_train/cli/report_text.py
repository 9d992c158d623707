"""The recorded runs, and the report of one, in a terminal."""

from __future__ import annotations

import datetime
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from otel_train.cli.status_table import figure, headline, new_console, plain_text, rank_table
from otel_train.diagnosis.finding import Finding
from otel_train.diagnosis.wording import lines_of, listed, shares, size
from otel_train.records.folder import SHORT_ID
from otel_train.store import strict_json

_OUTCOME_STYLES = {"running": "green", "failed": "bold red", "unknown": "yellow"}
_OUTCOMES = {
    "running": "is running",
    "complete": "completed",
    "stopped": "was stopped",
    "unknown": "went out of contact, so its end is not known",
}
_MAX_RANKS, _MAX_HOSTS, _MAX_STACK_LINES = 16, 8, 12


def show_runs(summaries: Sequence[Mapping[str, Any]], folder: str) -> None:
    table = Table("Id", "Run", "Began", "Length", "Outcome", "Step", "First finding", box=None, padding=(0, 1, 0, 0))
    for column in table.columns:
        column.overflow, column.no_wrap = "fold", column.header not in ("Run", "First finding")
    for run in summaries:
        finding = run["finding"]
        table.add_row(
            *map(plain_text, (run["id"][:SHORT_ID], run["run"], _moment(run["began"])[:-3], _length(run))),
            plain_text(run["outcome"], _OUTCOME_STYLES.get(run["outcome"], "")),
            plain_text(figure(run["step"], ",.0f")),
            plain_text(finding["summary"].removeprefix(f"{run['run']} ") if finding else ""),
        )
    new_console().print(table if summaries else plain_text(f"No run is recorded in {folder}."))


def show_report(report: Mapping[str, Any]) -> None:
    console = new_console()
    for run in report["runs"]:
        for part in _parts(run):
            console.print(part, soft_wrap=isinstance(part, Text))


def _parts(run: Mapping[str, Any]) -> Iterator[RenderableType]:
    outcome = _OUTCOMES.get(run["outcome"], run["outcome"])
    yield plain_text(f"{run['run']} ({run['run_id']}) {outcome}", _OUTCOME_STYLES.get(run["outcome"], "bold"))
    yield Text()
    for finding in run["findings"]:
        yield from _finding(strict_json.decode(Finding, finding))
    hosts = run["hosts"]
    sections = [rank["section_seconds"] for rank in run["ranks"]]
    facts = {
        "command": run["command"],
        "hosts": hosts
        and listed([*hosts[:_MAX_HOSTS], *[f"{len(hosts) - _MAX_HOSTS} more"] * (len(hosts) > _MAX_HOSTS)]),
        "began": _moment(run["began"]),
        "last seen": f"{_moment(run['updated'])}, after {_length(run)}",
        "time": shares([run["stage_seconds"]]),
        "steps' time": shares(sections),
    }
    yield from (plain_text(f"{title}: {text}") for title, text in facts.items() if text)
    yield Text()
    yield rank_table(run["ranks"][:_MAX_RANKS])
    if len(run["ranks"]) > _MAX_RANKS:
        yield Text(f"--json and --html have the other {len(run['ranks']) - _MAX_RANKS:,} ranks.")
    yield Text()
    if run["curves"]:
        yield _curves(run["curves"])
        yield Text()
    yield from (plain_text(problem, "yellow") for problem in run["problems"])


def _finding(finding: Finding) -> Iterator[Text]:
    summary, *details = lines_of(finding)
    yield headline(finding.severity, summary)
    ending = "" if finding.ended is None else f" It ended at {_moment(finding.ended)}, as {finding.outcome}."
    yield from map(plain_text, (f"  It began at {_moment(finding.since)}.{ending}", *details))
    for whose, frames in finding.stacks.items():
        yield plain_text(f"  The stack of {whose}, innermost first:")
        more = [f"{len(frames) - _MAX_STACK_LINES} more"] * (len(frames) > _MAX_STACK_LINES)
        yield from (plain_text(f"    {frame}", "dim") for frame in (*frames[:_MAX_STACK_LINES], *more))
    yield Text()


def _curves(curves: Sequence[Mapping[str, Any]]) -> Table:
    """Return a row for each curve. Its first and last figure are the lowest rank's, or the middle of the band."""
    table = Table("Curve", "First", "Last", "Lowest", "Highest", "", box=None, padding=(0, 1, 0, 0))
    for curve in curves:
        band, lines = curve["band"], [line["value"] for line in curve["lines"]]
        course = [value for value in (band["middle"] if band else lines[0]) if value is not None] or [None]
        columns = (band["low"], band["high"]) if band else lines
        finite = [value for column in columns for value in column if isinstance(value, (int, float))]
        figures = (course[0], course[-1], min(finite, default=None), max(finite, default=None))
        texts = [size(one) if one and curve["unit"] == "bytes" else figure(one, ".4g") for one in figures]
        first = next((mark["step"] for mark in curve["nonfinite"] if mark["step"] is not None), None)
        note = "" if first is None else f"first not finite at step {first:,.0f}"
        table.add_row(*map(plain_text, (curve["title"], *texts)), plain_text(note, "bold red"))
    return table


def _moment(time: float) -> str:
    return datetime.datetime.fromtimestamp(time).strftime("%Y-%m-%d %H:%M:%S")


def _length(run: Mapping[str, Any]) -> str:
    return str(datetime.timedelta(seconds=round(max(run["updated"] - run["began"], 0))))
