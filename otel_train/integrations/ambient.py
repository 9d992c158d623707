"""The runs that `otel-train run` or an injected copy gives a process that has none of its own: one for each trial."""

from __future__ import annotations

import os
import sys
import threading
import time

from otel_train import settings
from otel_train.model.endings import COMPLETED
from otel_train.model.processes import process_status
from otel_train.recording.identity import launchers
from otel_train.recording.process import exits
from otel_train.recording.run import Run, session_of

_PARENT_VARIABLE = "_OTEL_TRAIN_PARENT_RANK"
_PARENT_RUN_VARIABLE = "_OTEL_TRAIN_PARENT_RUN"  # a process id and a run id
_UNNUMBERED = "none"
MAX_RUNS = 32


class _OfThread(threading.local):
    run: Run | None = None


class _Ambient:
    def __init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        self.run: Run | None = None
        self._runs: list[Run] = []  # those that are open
        self._of_thread = _OfThread()
        self._lock = threading.RLock()
        self._first_id, self._count = "", 1
        self._is_opening = False

    def may_start(self, *, trains: bool = True) -> bool:
        """Whether this process is launched or injected, is a rank, and does not record by itself."""
        if exits.has_had_a_run() or not settings.is_instrumented() or launchers.is_helper_process():
            return False
        if settings.sdk_disabled():
            return False
        if _run_id_before_exec():
            return True
        # A rank's own subprocesses inherit its number. Where ranks have none, such a one must show that it trains.
        parent = os.environ.get(_PARENT_VARIABLE)
        return trains if parent == _UNNUMBERED else os.environ.get("RANK", "") != parent

    def of_this_thread(self) -> Run | None:
        """Return the run that the calling thread trains in, or else the one that trained last."""
        return self._of_thread.run or self.run

    def start(self) -> Run | None:
        """Return the calling thread's run, and make the process's first if there is none."""
        if not self.run:
            with self._lock:
                if not self.run and self.may_start():
                    self._start_first()
        return self.of_this_thread()

    def start_another(self) -> Run | None:
        """Make the run of a further trial, unless there have been too many."""
        with self._lock:
            if not self.run or not session_of(self.run).is_open:
                return None
            if self._count >= MAX_RUNS:
                session_of(self.run).life.warnings.once(
                    f"This process has trained {MAX_RUNS} models, so further ones count as part of the last run."
                )
                return None
            self._count += 1
            return self._open(f"{self._first_id}.{self._count}")

    def start_again(self, ended: Run) -> Run | None:
        """Open a trial's run again, which counts as a restart."""
        with self._lock:
            return self._open(session_of(ended).life.requested_key.run_id) if self.run else None

    def use(self, run: Run) -> None:
        self.run = self._of_thread.run = run

    def end(self, run: Run) -> None:
        """End a trial's run while another goes on. It has failed if its thread has died of an error."""
        with self._lock:
            if run in self._runs and len(self._runs) > 1:
                self._runs.remove(run)
                self.run = self._runs[-1] if self.run is run else self.run
                session_of(run).life.end_with_process(COMPLETED)

    def _start_first(self) -> None:
        earlier_id = _run_id_before_exec()
        run = self.run = self._open(None if settings.variable(settings.RUN_ID_VARIABLE) else earlier_id)
        self._first_id = session_of(run).life.requested_key.run_id
        os.environ[_PARENT_VARIABLE] = os.environ.get("RANK", _UNNUMBERED)
        os.environ[_PARENT_RUN_VARIABLE] = f"{os.getpid()} {self._first_id}"
        os.register_at_fork(after_in_child=self._forget)
        if not earlier_id:
            with (series := session_of(run).series).lock:
                series.timeline.add_start_up(_seconds_of_start_up())

    def _open(self, run_id: str | None) -> Run:
        first = session_of(self.run).life.requested_key if self.run else None
        self._is_opening = True
        try:
            run = new_run(first and first.run, run_id, first and first.rank)
        finally:
            self._is_opening = False
            exits.before_next_run(self._close_for_user_run)
        session_of(run).accept_additions()
        self._runs.append(run)
        return run

    def _close_for_user_run(self) -> None:
        if not self._is_opening:
            runs, self._runs, self.run, self._of_thread = self._runs, [], None, _OfThread()
            for run in runs:
                session_of(run).close_for_user_run()


def new_run(name: str | None = None, run_id: str | None = None, rank: int | None = None) -> Run:
    """Make a run that the script has not asked for. Under a launcher, it leaves starting the exporter to that."""
    return Run(name, run_id=run_id, rank=rank, serve=False if settings.variable(settings.LAUNCH_VARIABLE) else None)


def _seconds_of_start_up() -> float:
    """Return the process's age. A notebook's kernel or a worker of Ray may have waited for hours, so theirs is 0."""
    if hasattr(sys, "ps1") or "ipykernel" in sys.modules or "ray._private.worker" in sys.modules:
        return 0.0
    status = process_status("self")
    return max(time.clock_gettime(time.CLOCK_BOOTTIME) - status.started, 0.0) if status else 0.0


def _run_id_before_exec() -> str | None:
    """Return the id of the run that this very process had before it replaced itself with os.exec*, if it did."""
    pid, _, run_id = os.environ.get(_PARENT_RUN_VARIABLE, "").partition(" ")
    return run_id if pid == str(os.getpid()) else None


ambient = _Ambient()
