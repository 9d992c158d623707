"""A stalled rank's Python stack: a line that says whom to signal for it, then frames as faulthandler writes them."""

import contextlib
import os
import re
import signal
from typing import NamedTuple

from otel_train.store.directory import STACK_SUFFIX, StateDirectory

SIGNAL = signal.SIGRTMAX - 3
# A stack is saved after this long without progress, well before any stall limit.
SILENCE_SECONDS = 20.0
MAX_FRAMES = 100

_FRAME = r'(?m)^  File "(.*)", line (\d+) in (.*)$'


class Header(NamedTuple):
    pid_namespace: int
    idle_thread: int  # the kernel's id of a thread that a signal cannot disturb
    training_thread: int

    def encode(self) -> bytes:
        return " ".join(map(str, self)).encode() + b"\n"


class Frame(NamedTuple):
    file: str
    line: int
    function: str


def pid_namespace() -> int:
    try:
        return os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return 0


def read_stack(directory: StateDirectory, stem: str, since: float) -> tuple[Frame, ...]:
    """The training thread's frames, innermost first, if they were saved after the wall time `since`."""
    try:
        header, text, status = _read(directory, stem)
    except (OSError, TypeError, ValueError):
        return ()
    _, found, frames = text.rpartition(f"hread 0x{header.training_thread:016x}")
    if not found or status.st_mtime < since:
        return ()
    own = re.findall(_FRAME, frames.partition("\n\n")[0])
    return tuple(Frame(file, int(line), function) for file, line, function in own[:MAX_FRAMES])


def request_stack(directory: StateDirectory, stem: str, frozen_since: float) -> None:
    """Has a rank whose GIL is held write its stack, from a handler in C.

    A timer in the rank could do that too. But it would also go off when a stopped process resumes, and reading the
    frames of running threads can crash. From outside we can see that it is not stopped.
    """
    with contextlib.suppress(OSError, LookupError, TypeError, ValueError):
        header, text, file = _read(directory, stem)
        if (
            (text and file.st_mtime > frozen_since)
            or not header.pid_namespace
            or header.pid_namespace != pid_namespace()
        ):
            return
        with open(f"/proc/{header.idle_thread}/status") as lines:
            status = {name: value.split() for name, _, value in (line.partition(":") for line in lines)}
        is_caught = int(status["SigCgt"][0], 16) >> (SIGNAL - 1) & 1
        if is_caught and status["State"][0] not in "Tt" and int(status["Uid"][0]) == file.st_uid:
            os.kill(header.idle_thread, SIGNAL)


def _read(directory: StateDirectory, stem: str) -> tuple[Header, str, os.stat_result]:
    with open(directory.open_for_reading(stem + STACK_SUFFIX), "rb") as file:
        first, _, text = file.read(1 << 20).decode(errors="replace").partition("\n")
        return Header(*map(int, first.split())), text, os.fstat(file.fileno())
