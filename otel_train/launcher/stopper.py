"""Ends the job for `--stop-on`, with all the processes that it has started."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from typing import NamedTuple

from otel_train import settings
from otel_train.launcher.signals import send
from otel_train.model.processes import ProcessStatus, process_status
from otel_train.store import presence
from otel_train.store.directory import StateDirectory

_LOOK_SECONDS = 0.25
# A process that is stuck in a driver outlasts even SIGKILL.
_AFTER_KILL_SECONDS = 5.0


class _Process(NamedTuple):
    pid: int
    started: float  # This tells it from a later process with the same id.


class Stopper:
    """The job's processes are the command, those with this launch's folder in their environment, and their offspring.

    Groups and sessions would not do. torchrun gives each rank a session, and the job's group may hold our own parent.
    """

    def __init__(self, job: int, launch_folder: str, directory: StateDirectory, grace: float) -> None:
        self._mark = os.fsencode(f"{settings.LAUNCH_VARIABLE}={launch_folder}")
        self._directory = directory
        self._kill_time = time.monotonic() + grace
        self._next_look = 0.0
        self._members = {process for process in _living() if process.pid == job}
        self._strangers: set[_Process] = set()
        self._terminated: set[_Process] = set()
        self.has_killed = False

    @property
    def is_done(self) -> bool:
        return not self._members or time.monotonic() > self._kill_time + _AFTER_KILL_SECONDS

    def advance(self) -> None:
        """Send the signals that are due. Call this often."""
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + _LOOK_SECONDS
        members = self._find_members()
        pids = {process.pid for process in members}
        must_kill = bool(self._terminated) and time.monotonic() >= self._kill_time
        for process, status in members.items():
            if must_kill:
                self.has_killed = True
                send(process.pid, signal.SIGKILL)
                continue
            # A parent such as torchrun passes SIGTERM on, and a second one could cut a last save short.
            if status.parent not in pids and process not in self._terminated:
                self._terminated.add(process)
                send(process.pid, signal.SIGTERM)
            if status.is_stopped:
                send(process.pid, signal.SIGCONT)

    def _find_members(self) -> dict[_Process, ProcessStatus]:
        living = _living()
        # If the job adopts orphans, an exporter that one of its ranks has started is among its children.
        exporter = presence.read_status(self._directory)
        for process in living.keys() - self._members - self._strangers:
            (self._members if self._has_mark(process) else self._strangers).add(process)
        found = self._members & living.keys()
        members: dict[_Process, ProcessStatus] = {}
        while found:
            members |= {process: living[process] for process in found}
            parents = {process.pid for process in found}
            found = {
                process
                for process, status in living.items()
                if status.parent in parents
                and process not in members
                and not (exporter and exporter.pid == process.pid)
            }
        self._members = set(members)
        return members

    def _has_mark(self, process: _Process) -> bool:
        with contextlib.suppress(OSError), open(f"/proc/{process.pid}/environ", "rb") as file:
            return self._mark in file.read().split(b"\0")
        return False


def _living() -> dict[_Process, ProcessStatus]:
    found = ((int(name), process_status(name)) for name in os.listdir("/proc") if name.isdecimal())
    return {_Process(pid, status.started): status for pid, status in found if status and status.is_alive}
