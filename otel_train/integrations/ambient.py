"""The run that `otel-train run` gives a process that has none of its own."""

from __future__ import annotations

import os
import sys
from typing import NoReturn

from otel_train import settings
from otel_train.recording import exits, launchers
from otel_train.recording.patches import install
from otel_train.recording.run import Run

_PARENT_VARIABLE = "_OTEL_TRAIN_PARENT_RANK"
_UNNUMBERED = "none"


class _Ambient:
    def __init__(self) -> None:
        self.run: Run | None = None
        os.register_at_fork(after_in_child=self._forget)

    def may_start(self, *, trains: bool = True) -> bool:
        """Whether this process is launched, is a rank, and does not record by itself."""
        if exits.has_had_a_run() or not settings.variable(settings.LAUNCH_VARIABLE) or launchers.is_helper_process():
            return False
        # A rank's own subprocesses inherit its number. Where ranks have none, such a one must show that it trains.
        parent = os.environ.get(_PARENT_VARIABLE)
        return trains if parent == _UNNUMBERED else os.environ.get("RANK", "") != parent

    def start(self) -> Run | None:
        if not self.run and self.may_start():
            self.run = Run(serve=False)  # the launcher sees to that
            exits.before_next_run(self._make_way)
            os.environ[_PARENT_VARIABLE] = os.environ.get("RANK", _UNNUMBERED)
            _note_abrupt_exits()
        return self.run

    def _make_way(self) -> None:
        run, self.run = self.run, None
        if run:
            run._rank.make_way()

    def _forget(self) -> None:
        self.run = None


def _note_abrupt_exits() -> None:
    """Scripts that cannot get their threads to stop end with os._exit(0), which would look like a kill."""
    exit_now = os._exit

    def noting_exit(status: int) -> NoReturn:
        try:
            request = SystemExit(status)
            request.__context__ = sys.exc_info()[1]
            exits.end_at_once(request)
        finally:
            exit_now(status)

    install(os, "_exit", noting_exit)


ambient = _Ambient()
