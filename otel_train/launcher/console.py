"""The launcher's own lines on standard error. They wait for no reader, and are never read as the job's."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import select
import socket
import stat
import time
from collections import deque
from collections.abc import Callable

from otel_train.launcher import relay

_LAST_LINES_SECONDS = 5.0
_MAX_WAITING = 1000


class Console(logging.Handler):
    """Queues the launcher's lines and log records.

    Any thread may `say` or log. The thread that reads the job's output calls `write_waiting`.
    """

    def __init__(self, to_relay: socket.socket | None, skip: Callable[[range], None]) -> None:
        """`to_relay` is given if the relay writes our standard error. `skip` is told where in a file we wrote."""
        super().__init__(logging.WARNING)
        self._to_relay = to_relay
        self._skip = skip
        self._waiting: deque[tuple[bytes, bool, float]] = deque(maxlen=_MAX_WAITING)
        self._unanswered = 0
        if to_relay:
            to_relay.setblocking(False)

    def say(self, text: str, *, amid_job: bool = True) -> None:
        """Add lines. Amid the job's output, they are kept apart from its unfinished line."""
        lines = text.encode(errors="backslashreplace")[: relay.MAX_MESSAGE - 2] + b"\n"
        self._waiting.append((lines, amid_job, time.monotonic() + relay.LINE_END_SECONDS))

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        self.say(text if text.startswith("otel_train: ") else f"otel-train: {text}")

    def write_waiting(self, *, at_once: bool = False) -> None:
        self._count_answers()
        while self._waiting:
            lines, amid_job, due = self._waiting[0]
            try:
                if self._to_relay:
                    self._to_relay.send(bytes([amid_job]) + lines)
                    self._unanswered += 1
                elif not self._write(lines, amid_job, may_wait=not at_once and time.monotonic() < due):
                    return
            except BlockingIOError:
                return
            except OSError:
                if self._to_relay:  # It has been killed.
                    self._to_relay, self._unanswered = None, 0
                    continue
            self._waiting.popleft()

    def drain(self) -> None:
        """Wait briefly until all is written. The relay outlives us, so a slow reader still gets the rest."""
        deadline = time.monotonic() + _LAST_LINES_SECONDS
        self.write_waiting(at_once=True)
        while (self._waiting or self._unanswered) and time.monotonic() < deadline:
            relay.wait_for([self._to_relay.fileno()] if self._to_relay else [], [], relay.TICK_SECONDS)
            self.write_waiting(at_once=True)

    def _count_answers(self) -> None:
        if self._to_relay and self._unanswered:
            try:
                while self._unanswered:
                    self._unanswered = self._unanswered - 1 if self._to_relay.recv(1) else 0
            except BlockingIOError:
                pass
            except OSError:
                self._unanswered = 0

    def _write(self, lines: bytes, amid_job: bool, *, may_wait: bool) -> bool:
        """Write to a file or a device. Returns False to be asked again."""
        if not stat.S_ISREG(os.fstat(2).st_mode):
            if is_ready := bool(relay.wait_for([], [2], 0)):
                os.write(2, lines[: select.PIPE_BUF])
            return is_ready
        appends = fcntl.fcntl(2, fcntl.F_GETFL) & os.O_APPEND
        start = os.fstat(2).st_size if appends else os.lseek(2, 0, os.SEEK_CUR)
        if amid_job and start and _read_back(start - 1, 1) not in (b"\n", b""):
            if may_wait:
                return False
            lines = b"\n" + lines
        written = lines[: os.write(2, lines)]
        # The job may have written just before or after us.
        found = _read_back(start, os.lseek(2, 0, os.SEEK_CUR) - start).find(written)
        if found >= 0:
            self._skip(range(start + found, start + found + len(written)))
        return True


def _read_back(start: int, length: int) -> bytes:
    with contextlib.suppress(OSError), open("/proc/self/fd/2", "rb", buffering=0) as file:
        return os.pread(file.fileno(), max(length, 0), start)
    return b""
