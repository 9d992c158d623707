"""What Linux tells of a process in /proc/PID/stat."""

from __future__ import annotations

import os
from typing import NamedTuple

from otel_train.model.warnings import suppress_ours


class ProcessStatus(NamedTuple):
    is_alive: bool
    is_stopped: bool
    parent: int
    cpu_seconds: float  # its own, and those of the children that it has waited for
    started: float  # in seconds since the machine's boot. It tells apart two processes that have had one id.


def process_status(pid: int | str, proc: str = "/proc") -> ProcessStatus | None:
    """Return None if there is no such process."""
    with suppress_ours(OSError, LookupError, ValueError), open(f"{proc}/{pid}/stat", "rb") as file:
        # The name comes before these fields, and can hold anything.
        fields, ticks = file.read().rpartition(b")")[2].split(), os.sysconf("SC_CLK_TCK")
        # A process whose first thread has ended looks like a zombie, while its other threads run on.
        is_alive = fields[0] not in b"ZX" or int(fields[17]) > 1
        cpu_seconds = sum(map(int, fields[11:15])) / ticks
        return ProcessStatus(is_alive, fields[0] == b"T", int(fields[1]), cpu_seconds, int(fields[19]) / ticks)
    return None
