"""Keeps every signal from the launcher, and passes it on to the job unless the job got it too."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import time

from otel_train.launcher.relay import CATCHABLE, TICK_SECONDS, take_signals

# Slurm and systemd signal one process after another, and get this long to reach the relay.
_TWIN_SECONDS = 0.25
_ANSWER_SECONDS = 10.0
ASKING_TO_STOP = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_SUSPENDING = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)

# A signal's number and its sender's process id.
Sent = tuple[int, int]


class BlockedSignals:
    """Blocks all signals, which leaves their dispositions for the job to inherit. Make this before any thread."""

    def __init__(self) -> None:
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, CATCHABLE)
        # While SIGCHLD is ignored, the kernel discards the job's status.
        self._ignored_children = signal.signal(signal.SIGCHLD, signal.SIG_DFL) == signal.SIG_IGN
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)

    def restore(self) -> None:
        """Set what the job would have had without us, in the process that is about to become the job."""
        if self._ignored_children:
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        # Python ignores these two as it starts.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)


def received() -> list[Sent]:
    """Take our signals, without those that our own writes and children have caused."""
    return [
        (one.si_signo, one.si_pid)
        for one in take_signals()
        if one.si_pid != os.getpid() and not (one.si_signo == signal.SIGCHLD and one.si_code > 0)
    ]


class Forwarder:
    """Passes the launcher's signals on to the job, except those that the job got too.

    A terminal, Slurm and systemd signal every process, and a second SIGINT makes many trainers skip their save. Such a
    signal also reaches the relay, and that copy is its "twin". A signal for the launcher alone has none. Make this just
    before the job starts, as a signal from before then has missed the job, twin or not.
    """

    def __init__(self, channel: socket.socket, relay: int) -> None:
        self._channel, self._relay = channel, relay
        self._answers = channel.makefile("rb")
        self._suspended_by: int | None = None
        self.was_asked_to_stop = False
        channel.settimeout(_ANSWER_SECONDS)
        self._ask_relay()

    def pass_on(self, job: int, *, ask_anyway: bool, has_ended: bool = False) -> None:
        """Forward the signals that reached only the launcher.

        With `ask_anyway` the relay is asked even if we have no signal. That discards signals for the relay alone, which
        could later pass for twins.
        """
        ours = received()
        if not ours and not ask_anyway:
            return
        if any(number == signal.SIGCONT for number, _ in ours):
            # A SIGSTOP for the whole group has stopped the relay too.
            send(self._relay, signal.SIGCONT)
        twins = self._collect(ours)
        if _without(ours, twins):
            time.sleep(_TWIN_SECONDS)
            twins += self._collect(ours)
        # What the job sends to its parent is meant for ours. That is 0 if it is outside our PID namespace.
        for_parent = [one for one in _without(ours, twins) if one[1] == job]
        for number, _ in for_parent if os.getppid() else ():
            send(os.getppid(), number)
        ours = [one for one in ours if one not in for_parent]
        for number, _ in () if has_ended else _without(ours, twins if _is_in_our_group(job) else []):
            send(job, number)
        for number, _ in ours:
            self.was_asked_to_stop |= number in ASKING_TO_STOP
            if number in (*_SUSPENDING, signal.SIGCONT):
                self._suspended_by = None if number == signal.SIGCONT else number

    def note_last_signals(self) -> None:
        """Check once more for a request to stop, since one for the whole group may have ended the job first."""
        self.was_asked_to_stop |= any(number in ASKING_TO_STOP for number, _ in received())

    def stop_with(self, job: int) -> None:
        """Stop once Ctrl-Z or the like has stopped the job, since a shell watches only the launcher."""
        if not (number := self._suspended_by):
            return
        change = os.waitid(os.P_PID, job, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if not change or change.si_code != os.CLD_STOPPED:
            return
        # The relay must pass on how the job has left the terminal, before the shell takes that back.
        time.sleep(2 * TICK_SECONDS)
        if signal.SIGCONT not in signal.sigpending():
            self._suspended_by = None
            signal.raise_signal(number)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
            signal.pthread_sigmask(signal.SIG_BLOCK, [number])

    def _collect(self, ours: list[Sent]) -> list[Sent]:
        """Return the relay's signals, and add to ours until both cover the same time."""
        twins = self._ask_relay()
        while more := received():
            ours += more
            twins += self._ask_relay()
        return twins

    def _ask_relay(self) -> list[Sent]:
        try:
            self._channel.send(b"?")
            return [(number, sender) for number, sender in json.loads(self._answers.readline())]
        except (OSError, ValueError):
            return []  # Without the relay, a signal too many is better than one lost.


def _without(signals: list[Sent], twins: list[Sent]) -> list[Sent]:
    """Return the signals that have no twin.

    The kernel merges equal signals that wait, except real-time ones. So one twin may stand for several.
    """
    rest = list(signals)
    for twin in twins:
        if twin[0] < signal.SIGRTMIN:
            rest = [one for one in rest if one != twin]
        elif twin in rest:
            rest.remove(twin)
    return rest


def _is_in_our_group(job: int) -> bool:
    try:
        return os.getpgid(job) == os.getpgrp()
    except OSError:
        return False


def send(process: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(process, number)
