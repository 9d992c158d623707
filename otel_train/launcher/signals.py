"""Passes each signal on to the job, unless the job got it too."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import time

from otel_train.launcher.relay import PASSED_ON

_TWIN_SECONDS = 0.25


class Signals:
    """A terminal, Slurm and systemd signal every process. A second SIGINT would make many trainers skip their save.

    The relay tells those apart from a signal for us alone: only they reach it too.
    """

    def __init__(self) -> None:
        self.closed: set[int] = set()
        self.ours, wakeup = os.pipe()
        for descriptor in (self.ours, wakeup):
            os.set_blocking(descriptor, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        # One that we were told to ignore stays ignored, for the job too.
        for number in (*PASSED_ON, signal.SIGCHLD):
            if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGCHLD:
                signal.signal(number, lambda *_: None)

    def received(self) -> list[int]:
        try:
            return [number for number in os.read(self.ours, 4096) if number in PASSED_ON]
        except BlockingIOError:
            return []

    def pass_on(self, job: int, relays_signals: int) -> None:
        numbers: list[int] = []
        twins: list[int] = []
        deadline = time.monotonic() + _TWIN_SECONDS
        while pipes := select.select(
            {self.ours, relays_signals} - self.closed, [], [], max(deadline - time.monotonic(), 0)
        )[0]:
            numbers += self.received()
            if relays_signals in pipes:
                more = os.read(relays_signals, 4096)
                self.closed |= set() if more else {relays_signals}
                twins += [number for number in more if number in PASSED_ON]
            if sorted(numbers) == sorted(twins):
                break
        for number in numbers:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if number in twins and os.getpgid(job) == os.getpgrp():
                    twins.remove(number)
                else:
                    os.kill(job, number)
