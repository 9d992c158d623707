"""Decides what the job gets as its standard output and error, and how the launcher comes to read them."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import stat
import subprocess
import sys
import termios
from collections.abc import Callable, Iterator

from otel_train.launcher import relay
from otel_train.launcher.console import Console
from otel_train.launcher.followed_file import FollowedFile


class RelayedStream:
    """The relay's copy of a stream."""

    def __init__(self, pipe: int) -> None:
        self.pipe = pipe
        self.has_ended = self.is_behind = False
        os.set_blocking(pipe, False)

    def read(self) -> bytes:
        try:
            data = os.read(self.pipe, relay.CHUNK)
        except BlockingIOError:
            self.is_behind = False
            return b""
        # The relay fills the pipe whenever it has more.
        self.has_ended, self.is_behind = not data, len(data) >= relay.CHUNK // 2
        return data


class Output:
    """The job writes to a file directly. Anything else that we can stand in for goes through the relay.

    The relay keeps our signal mask, so make this while all signals are blocked.
    """

    def __init__(self, warn: Callable[[str], None], *, is_read: bool) -> None:
        self.for_job: dict[int, int] = {}  # what the job gets in place of descriptors 1 and 2
        self.is_finishing = False
        self._warn = warn
        self._sources: dict[int, FollowedFile | RelayedStream] = {}
        self.channel, relays_end = socket.socketpair()
        messages, relays_messages = socket.socketpair(type=socket.SOCK_SEQPACKET)
        arguments = [relays_end.detach(), relays_messages.detach()]
        self._errors: int | None = None  # the stream that holds standard error
        for targets in _destinations() if is_read else ():
            self._errors = targets[0] if 2 in targets else self._errors
            if stat.S_ISREG(os.fstat(targets[0]).st_mode):
                with self._unless_unreadable(targets[0]):
                    self._sources[targets[0]] = FollowedFile(targets)
            elif _can_be_relayed(targets[0]):
                arguments += self._add_relayed(targets)
        own = [descriptor for descriptor in arguments if descriptor > 2]
        command = [sys.executable, "-I", "-S", relay.__file__, *map(str, arguments)]
        self.relay = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=own)
        for descriptor in own:
            os.close(descriptor)
        if 2 not in self.for_job:
            messages.close()
        self.console = Console(messages if 2 in self.for_job else None, self._skip)

    @property
    def has_ended(self) -> bool:
        return not self._sources

    @property
    def is_behind(self) -> bool:
        return any(source.is_behind for source in self._sources.values())

    @property
    def watched_output(self) -> int | None:
        """The descriptor that becomes the job's standard output, if we read that."""
        return self.for_job.get(1, 1) if 1 in self._sources else None

    def hand_over(self) -> None:
        """Close our copies of the descriptors that the job now has."""
        for descriptor in set(self.for_job.values()):
            os.close(descriptor)

    def read(self) -> list[tuple[int, bytes]]:
        """Return a piece of each stream that has any, or none after a short wait. An empty piece is a stream's end."""
        self.console.write_waiting()
        if pieces := self._read_each():
            return pieces
        pipes = [source.pipe for source in self._sources.values() if isinstance(source, RelayedStream)]
        relay.wait_for(pipes, [], relay.TICK_SECONDS)
        return self._read_each()

    def skip_all_but(self, newest: int) -> list[int]:
        """Skip ahead in files, and return those that had more. A pipe cannot be skipped."""
        skipped = []
        for stream, source in list(self._sources.items()):
            with self._unless_unreadable(stream):
                if isinstance(source, FollowedFile) and source.skip_all_but(newest):
                    skipped.append(stream)
        return skipped

    def finish(self) -> None:
        """Note the job's end. The streams end once all that it wrote has been passed on and read."""
        self.is_finishing = True
        with contextlib.suppress(OSError):
            self.channel.shutdown(socket.SHUT_WR)
        for stream, source in list(self._sources.items()):
            if isinstance(source, FollowedFile):
                with self._unless_unreadable(stream):
                    source.finish()

    def _skip(self, ours: range) -> None:
        if self._errors and isinstance(source := self._sources.get(self._errors), FollowedFile):
            with self._unless_unreadable(self._errors):
                source.skip(ours)

    def _read_each(self) -> list[tuple[int, bytes]]:
        pieces = []
        # Standard error comes first, as Trainer draws a step's bar there before it prints that step's loss.
        for stream, source in sorted(self._sources.items(), reverse=True):
            with self._unless_unreadable(stream):
                data = source.read()
                if source.has_ended:
                    del self._sources[stream]
                if data or source.has_ended:
                    pieces.append((stream, data))
        return pieces

    def _add_relayed(self, targets: list[int]) -> list[int]:
        """Return the relay's descriptors. Streams with one destination share a pipe, which keeps their order."""
        source, jobs_end = _terminal_like(targets[0]) if os.isatty(targets[0]) else os.pipe()
        self.for_job.update(dict.fromkeys(targets, jobs_end))
        copy, relays_copy = os.pipe()
        self._sources[targets[0]] = RelayedStream(copy)
        return [source, targets[0], relays_copy]

    @contextlib.contextmanager
    def _unless_unreadable(self, stream: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._sources.pop(stream, None)
            self._warn(f"The job's output cannot be read back ({error.strerror}), so no figures come from it.")


def _destinations() -> list[list[int]]:
    """Group descriptors 1 and 2 by where they lead. One that the job will not inherit stands for a closed one."""
    streams = [descriptor for descriptor in (1, 2) if os.get_inheritable(descriptor)]
    return [streams] if len(streams) == 2 and os.path.sameopenfile(1, 2) else [[stream] for stream in streams]


def _can_be_relayed(descriptor: int) -> bool:
    """Other devices, such as /dev/full, answer a write in ways that a pipe cannot."""
    status = os.fstat(descriptor)
    is_null = stat.S_ISCHR(status.st_mode) and status.st_rdev == os.stat(os.devnull).st_rdev
    return stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode) or os.isatty(descriptor) or is_null


def _terminal_like(terminal: int) -> tuple[int, int]:
    ours, jobs = os.openpty()
    with contextlib.suppress(OSError, termios.error):
        modes = termios.tcgetattr(terminal)
        modes[1] &= ~termios.OPOST  # The real terminal does that.
        termios.tcsetattr(jobs, termios.TCSANOW, modes)
        fcntl.ioctl(jobs, termios.TIOCSWINSZ, fcntl.ioctl(terminal, termios.TIOCGWINSZ, bytes(8)))
    return ours, jobs
