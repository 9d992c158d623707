"""The ranks' status as tables in a terminal."""

from __future__ import annotations

import datetime
from collections.abc import Iterable, Iterator
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from otel_train import catalog
from otel_train.diagnosis.finding import Finding
from otel_train.diagnosis.wording import duration, lines_of, size
from otel_train.model import kinds
from otel_train.model.text import for_terminal
from otel_train.store import strict_json

_STATE_STYLES = {catalog.RUNNING: "green", catalog.FAILED: "bold red", catalog.KILLED: "bold red"}
_SEVERITY_STYLES = {kinds.NOTICE: "cyan", kinds.WARNING: "yellow", kinds.CRITICAL: "bold red"}
_LEFT = ("State", "Stage")
_HEADERS = ("Rank", *_LEFT, "Step", "Done", "ETA", "Loss", "Throughput", "Memory", "Last step")
_WIDTH_WHEN_PIPED = 300


def new_console() -> Console:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _WIDTH_WHEN_PIPED
    return console


def rank_table(ranks: Iterable[dict[str, Any]]) -> Table:
    columns = (Column(name, justify="left" if name in _LEFT else "right", overflow="fold") for name in _HEADERS)
    table = Table(*columns, box=None, padding=(0, 1, 0, 0))
    for rank in ranks:
        table.add_row(*_cells(rank))
    return table


def headline(severity: str, summary: str) -> Text:
    return Text.assemble((f"{severity}: ", _SEVERITY_STYLES[severity]), (summary, "bold"))


def show_tables(updates: Iterable[dict[str, Any]], directory: str, *, in_place: bool) -> None:
    console = new_console()
    views = (Group(*_parts(update, directory)) for update in updates)
    if in_place and console.is_terminal:
        with Live(console=console, auto_refresh=False) as live:
            for view in views:
                live.update(view, refresh=True)
    else:
        for view in views:
            console.print(view)


def _parts(status: dict[str, Any], directory: str) -> Iterator[RenderableType]:
    for finding in status["findings"]:
        yield from _finding(strict_json.decode(Finding, finding), status["time"])
    runs: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for rank in status["ranks"]:
        runs.setdefault((rank["run"], rank["run_id"]), []).append(rank)
    for (run, run_id), ranks in runs.items():
        yield Text.assemble(plain_text(run, "bold"), " ", plain_text(f"({run_id})", "dim"))
        yield rank_table(ranks)
        yield Text()
    if not runs:
        yield plain_text(f"No ranks in {directory}.")
        yield Text("`otel-train runs` lists the runs that have ended, and `otel-train report` tells of the newest.")
    if status["files_skipped"]:
        yield plain_text(f"Rank files skipped: {status['files_skipped']}.", "yellow")


def _finding(finding: Finding, now: float) -> Iterator[Text]:
    """Yield a finding's lines. One that is over gets one line, and none if it was only a pause."""
    summary, *details = lines_of(finding)
    if finding.ended is None:
        yield headline(finding.severity, summary)
        yield from map(Text, (*details, ""))
    elif not finding.was_only_a_pause:
        yield Text(f"ended {duration(max(now - finding.ended, 1))} ago, as {finding.outcome}: {summary}\n", "dim")


def _cells(rank: dict[str, Any]) -> list[Text]:
    running, loss, eta = rank["state"] == catalog.RUNNING, rank["loss"], rank["eta_seconds"]
    return [
        plain_text("command" if rank["rank"] == catalog.COMMAND_RANK else str(rank["rank"])),
        plain_text("waiting" if rank["waiting"] else rank["state"], _STATE_STYLES.get(rank["state"], "")),
        plain_text(rank["stage"] or ""),
        plain_text(figure(rank["step"], ".0f")),
        plain_text(figure(rank["progress"], ".0%")),
        plain_text(str(datetime.timedelta(seconds=round(eta))) if running and _is_number(eta) and eta < 1e9 else ""),
        plain_text(figure(loss, ".4g"), "bold red" if isinstance(loss, str) else ""),
        plain_text(_throughput(rank) if running else ""),
        plain_text(_memory(rank)),
        plain_text("" if rank["silent_seconds"] is None else f"{duration(max(rank['silent_seconds'], 0.001))} ago"),
    ]


def _throughput(rank: dict[str, Any]) -> str:
    if _is_number(rank["tokens_per_second"]):
        return f"{rank['tokens_per_second']:,.0f} tok/s"
    return f"{rank['steps_per_second']:.3g} step/s" if _is_number(rank["steps_per_second"]) else ""


def _memory(rank: dict[str, Any]) -> str:
    """The rank's own memory. The host's usage is shared by all ranks, so it would say nothing of this one."""
    if _is_number(rank["gpu_peak_bytes"]) and _is_number(rank["gpu_limit_bytes"]):
        return f"GPU {rank['gpu_peak_bytes'] / 2**30:.1f}/{rank['gpu_limit_bytes'] / 2**30:.1f} GiB"
    if _is_number(gpu := rank["gpu_peak_bytes"] or rank["gpu_allocated_bytes"]):
        return f"GPU {size(gpu)}"
    return size(rank["host_resident_bytes"]) if _is_number(rank["host_resident_bytes"]) else ""


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float))


def figure(value: float | str | None, style: str) -> str:
    """Format a number of strict JSON, which may also be unknown, or a word such as "NaN"."""
    return format(value, style) if _is_number(value) else str(value or "")


def plain_text(text: str, style: str = "") -> Text:
    """Show text as it is, since a user's names may look like markup."""
    return Text(for_terminal(text), style)
