"""The run that `otel-train run` gives a process that has none of its own."""

from __future__ import annotations

import os
import sys
from typing import NoReturn

from otel_train import settings
from otel_train.recording import exits, launchers
from otel_train.recording.run import Run

_PARENT_VARIABLE = "OTEL_TRAIN_PARENT_RANK"


class _Ambient:
    def __init__(self) -> None:
        self.run: Run | None = None
        self._tried_in: int | None = None

    def start(self) -> Run | None:
        """The run, unless this process is not launched, is no rank, or records by itself."""
        if self._tried_in != os.getpid():
            self._tried_in, self.run = os.getpid(), None
            if settings.variable(settings.LAUNCH_VARIABLE) and not exits.has_had_a_run() and not _is_helper():
                self.run = Run(serve=False)  # the launcher sees to that
                exits.before_next_run(self._make_way)
                if "RANK" in os.environ:
                    os.environ[_PARENT_VARIABLE] = os.environ["RANK"]
                _note_abrupt_exits()
        return self.run

    def _make_way(self) -> None:
        run, self.run = self.run, None
        if run:
            run._rank.make_way()


def _is_helper() -> bool:
    """A rank's own subprocesses inherit its number."""
    return launchers.is_helper_process() or os.environ.get("RANK", "") == os.environ.get(_PARENT_VARIABLE)


def _note_abrupt_exits() -> None:
    """Scripts that cannot get their threads to stop end with os._exit(0), which would look like a kill."""
    exit_now = os._exit

    def noting_exit(status: int) -> NoReturn:
        try:
            request = SystemExit(status)
            request.__context__ = sys.exc_info()[1]
            exits.end_all(request)
        finally:
            exit_now(status)

    os._exit = noting_exit


ambient = _Ambient()
