"""Passes the job's output on, with a copy for the launcher. Run as a script, on the standard library alone.

It is a process of its own so that the job can go on writing whatever happens to the launcher, and however busy that is.
Arguments: a pipe that closes when the job has ended, a pipe for the signals that we get, and for each stream three
descriptors: where it comes from, where it goes, and where its copy goes.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import signal
import sys
import termios

PASSED_ON = (
    *(signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU),
)
_CHUNK = 1 << 16
_MAX_COPY = 1 << 25  # what the launcher may fall behind by
_LAST_CHUNKS = 32  # more than a pipe holds


class Stream:
    def __init__(self, source: int, target: int, copy: int) -> None:
        self.source, self.target, self.copy = source, target, copy
        self.unsent = bytearray()
        for descriptor in (source, copy):
            os.set_blocking(descriptor, False)

    def pass_on(self) -> bool:
        """Returns whether there was anything."""
        try:
            data = os.read(self.source, _CHUNK)
        except BlockingIOError:
            return False
        except OSError:  # how a terminal ends
            data = b""
        if not data or not _write_all(self.target, data):
            # If nobody reads any more, the job must notice that as it would without us.
            os.close(self.source)
            self.source = -1
        if self.copy >= 0:
            self.unsent += data if len(self.unsent) < _MAX_COPY else b"" if self.unsent.endswith(b"\n") else b"\n"
        return self.source >= 0

    def send_copy(self) -> None:
        try:
            del self.unsent[: os.write(self.copy, self.unsent[:_CHUNK])]
        except BlockingIOError:
            pass
        except OSError:
            self.end_copy()

    def end_copy(self) -> None:
        if self.copy >= 0:
            _write_all(self.copy, bytes(self.unsent))
            os.close(self.copy)
        self.copy, self.unsent = -1, bytearray()

    def copy_window_size(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            fcntl.ioctl(self.source, termios.TIOCSWINSZ, fcntl.ioctl(self.target, termios.TIOCGWINSZ, bytes(8)))


def _write_all(descriptor: int, data: bytes) -> bool:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
        except BrokenPipeError:
            return False
        except OSError:
            break  # a full disk costs these lines, and not the job
    return True


def main(job: int, signals: int, *descriptors: int) -> None:
    streams = [Stream(*descriptors[at : at + 3]) for at in range(0, len(descriptors), 3)]
    os.set_blocking(signals, False)
    signal.set_wakeup_fd(signals, warn_on_full_buffer=False)
    for number in PASSED_ON:
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGWINCH, lambda *_: list(map(Stream.copy_window_size, streams)))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)
    # After the job, for as long as anything that it left running can still write.
    while sources := [one for one in (job, *(stream.source for stream in streams)) if one >= 0]:
        readable, writable, _ = select.select(sources, [stream.copy for stream in streams if stream.unsent], [])
        for stream in streams:
            if stream.source in readable:
                stream.pass_on()
            if stream.copy in writable:
                stream.send_copy()
        if job in readable:
            job = -1
            signal.set_wakeup_fd(-1)
            for stream in streams:
                for _ in range(_LAST_CHUNKS):
                    if stream.source < 0 or not stream.pass_on():
                        break
                stream.end_copy()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
