"""What launchers, container runtimes and terminals add to a trainer's lines."""

from __future__ import annotations

import calendar
import functools
import json
import re
from typing import NamedTuple

_ANSI = re.compile(r"\x1b(?:\[[0-?]{0,64}[ -/]{0,4}[@-~]|\][^\x07\x1b]{0,512}(?:\x07|\x1b\\)|[()][A-Z0-9]|[=>78M])")
_CONTAINER = re.compile(r"(\d{4}-\S{10,40}) (stdout|stderr) ([FP]) ?")
_LAUNCHER = re.compile(
    r"\[(?:rank ?|default|trainer|worker)(?P<rank>\d{1,7})\]: ?"  # torchrun
    r"|\[\d{1,7},(?P<mpi>\d{1,7})\]<std\w{3}>: ?"  # mpirun --tag-output
    r"| {0,6}(?P<label>\d{1,7}):(?: |$)"  # srun --label
    r"|\([\w.]{1,80} pid=(?P<pid>\d{1,9})(?:, ip=(?P<ip>[^)]{1,45}))?\) ?"  # Ray
    r"|\[pod/[^\]]{1,320}\] "  # kubectl logs --prefix
    r"|[\w.-]{1,80}-\d{1,4} +\| ",  # docker compose
    re.ASCII,
)
_STAMP = re.compile(
    r"\[?(2\d{3}[-/]\d\d[-/]\d\d)[ T_-](\d\d):(\d\d):(\d\d)(?:[.,]\d{1,9}){0,2}(?:Z|[+-]\d\d:?\d\d)?\]?:? ?", re.ASCII
)
_STAMP_WITHIN = 100


class Line(NamedTuple):
    text: str
    rank: int | None = None
    label: int | None = None  # srun's task, unless the script begins its lines with the step
    worker: str | None = None  # Ray's process
    time: float | None = None

    @property
    def speaker(self) -> str:
        """A key that tells apart the processes whose lines share a file."""
        return "" if self[1:4] == (None, None, None) else str(self[1:4])


class Wrapped(NamedTuple):
    text: str
    stream: str = ""
    partial: bool = False


def unwrap(raw: str) -> Wrapped:
    """A line of a container runtime's own log file: the CRI's, or Docker's JSON."""
    if raw.startswith('{"log":"'):
        try:
            entry = json.loads(raw)
            return Wrapped(entry["log"].removesuffix("\n"), str(entry.get("stream")), not entry["log"].endswith("\n"))
        except (ValueError, AttributeError, RecursionError):
            pass
    elif match := _CONTAINER.match(raw):
        return Wrapped(raw[match.end() :], match[2], match[3] == "P")
    return Wrapped(raw)


def without_terminal_codes(text: str) -> str:
    """Backspaces stay, since like carriage returns they begin a bar's next frame."""
    return _ANSI.sub("", text) if "\x1b" in text else text


def split_prefixes(text: str) -> Line:
    rank = label = worker = time = None
    for _ in range(6):
        if match := _LAUNCHER.match(text):
            # The innermost launcher knows best.
            rank = int(number) if (number := match["rank"] or match["mpi"]) else rank
            label = int(match["label"]) if match["label"] else label
            worker = f"{match['ip']} {match['pid']}" if match["pid"] else worker
            text = text[match.end() :]
        elif time is None and (match := _STAMP.search(text, 0, _STAMP_WITHIN)):
            time = _seconds(match)
            text = text[: match.start()] + text[match.end() :]
        else:
            break
    return Line(text, rank, label, worker, time)


def last_time_in(text: str) -> float | None:
    stamps = (_STAMP.search(line, 0, _STAMP_WITHIN) for line in reversed(text.splitlines()))
    return next(map(_seconds, filter(None, stamps)), None)


def _seconds(stamp: re.Match[str]) -> float:
    """As if in UTC. Only differences between a log's times are used, since its time zone is unknown."""
    return _midnight(stamp[1]) + int(stamp[2]) * 3600 + int(stamp[3]) * 60 + int(stamp[4])


@functools.lru_cache(maxsize=16)
def _midnight(date: str) -> float:
    return float(calendar.timegm((int(date[:4]), min(max(int(date[5:7]), 1), 12), int(date[8:]), 0, 0, 0)))
