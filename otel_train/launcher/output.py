"""Puts the relay between the job and the launcher's own output, with a terminal wherever there is one."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import termios

from otel_train.launcher import relay


class Output:
    def __init__(self) -> None:
        self.for_job: dict[int, int] = {}  # what the job gets as descriptors 1 and 2
        self.copies: list[int] = []
        job_has_ended, self._job_runs = os.pipe()
        self.relays_signals, signals = os.pipe()
        arguments = [job_has_ended, signals]
        for target in (1, 2):
            if target == 2 and os.path.sameopenfile(1, 2):  # one stream keeps their order
                self.for_job[2] = self.for_job[1]
                continue
            source, self.for_job[target] = _terminal_like(target) if os.isatty(target) else os.pipe()
            copy, relays_copy = os.pipe()
            self.copies.append(copy)
            arguments += [source, target, relays_copy]
        own = [descriptor for descriptor in arguments if descriptor > 2]
        # Blocked until it has its handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, relay.PASSED_ON)
        try:
            command = [sys.executable, "-I", "-S", relay.__file__, *map(str, arguments)]
            self._relay = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=own)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for descriptor in own:
            os.close(descriptor)

    def hand_over(self) -> None:
        """The job has its descriptors."""
        for descriptor in set(self.for_job.values()):
            os.close(descriptor)

    def finish(self) -> None:
        """The copies end once all that the job wrote has been passed on."""
        os.close(self._job_runs)


def _terminal_like(terminal: int) -> tuple[int, int]:
    ours, jobs = os.openpty()
    with contextlib.suppress(OSError, termios.error):
        modes = termios.tcgetattr(terminal)
        modes[1] &= ~termios.OPOST  # the real terminal does that
        termios.tcsetattr(jobs, termios.TCSANOW, modes)
        fcntl.ioctl(jobs, termios.TIOCSWINSZ, fcntl.ioctl(terminal, termios.TIOCGWINSZ, bytes(8)))
    return ours, jobs
