"""The run that `otel-train run` or an injected copy gives a process that has none of its own."""

from __future__ import annotations

import os

from otel_train import settings
from otel_train.recording.identity import launchers
from otel_train.recording.process import exits
from otel_train.recording.run import Run, session_of

_PARENT_VARIABLE = "_OTEL_TRAIN_PARENT_RANK"
_PARENT_RUN_VARIABLE = "_OTEL_TRAIN_PARENT_RUN"  # a process id and a run id
_UNNUMBERED = "none"


class _Ambient:
    def __init__(self) -> None:
        self.run: Run | None = None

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
        return self.run

    def start(self) -> Run | None:
        if not self.run and self.may_start():
            run_id = None if settings.variable(settings.RUN_ID_VARIABLE) else _run_id_before_exec()
            # A launcher starts the exporter itself.
            self.run = Run(run_id=run_id, serve=False if settings.variable(settings.LAUNCH_VARIABLE) else None)
            exits.before_next_run(self._close_for_user_run)
            os.environ[_PARENT_VARIABLE] = os.environ.get("RANK", _UNNUMBERED)
            os.environ[_PARENT_RUN_VARIABLE] = f"{os.getpid()} {session_of(self.run).life.requested_key.run_id}"
            os.register_at_fork(after_in_child=self._forget)
        return self.run

    def _close_for_user_run(self) -> None:
        run, self.run = self.run, None
        if run:
            session_of(run).close_for_user_run()

    def _forget(self) -> None:
        self.run = None


def _run_id_before_exec() -> str | None:
    """Return the id of the run that this very process had before it replaced itself with os.exec*, if it did."""
    pid, _, run_id = os.environ.get(_PARENT_RUN_VARIABLE, "").partition(" ")
    return run_id if pid == str(os.getpid()) else None


ambient = _Ambient()
