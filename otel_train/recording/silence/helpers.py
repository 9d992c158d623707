"""The pools and subprocesses to which a rank hands work, such as simulators or a scoring script."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Sequence

from otel_train.model.places import Frame
from otel_train.model.processes import process_status
from otel_train.model.warnings import suppress_ours
from otel_train.recording.process import threads

# The kernel counts a process's CPU time in ticks, so less than this many seconds mean nothing.
NOISE = 0.03

_MAX_PROCESSES = 256
_WAITS = r"/python3[^/]*/(subprocess\.py|multiprocessing/|concurrent/futures/)|-packages/joblib/"


def are_waited_for(thread: int, stack: Sequence[Frame]) -> bool:
    """Whether the thread waits for a pool or a child process. A data worker is judged by its own stack."""
    if any("/torch/utils/data/" in frame.file for frame in stack):
        return False
    # A rank that multiprocessing has started has such frames too, but further out.
    innermost = next((frame.file for frame in stack if not frame.file.endswith(("/threading.py", "/selectors.py"))), "")
    if re.search(_WAITS, innermost):
        return True
    with suppress_ours(OSError):  # os.system leaves no frame.
        return _read(f"self/task/{threads.native_id(thread)}/wchan") == "do_wait"
    return False


def cpu_seconds() -> float:
    """Return the CPU time of this process and all its descendants, without that of the calling thread."""
    seconds, processes = 0.0, [str(os.getpid())]
    for process in processes:
        if status := process_status(process):
            seconds += status.cpu_seconds
        with suppress_ours(OSError):
            for task in os.listdir(f"/proc/{process}/task"):
                children = _read(f"{process}/task/{task}/children").split()
                processes += children[: _MAX_PROCESSES - len(processes)]
    return seconds - time.thread_time()


def _read(name: str) -> str:
    with open(f"/proc/{name}", encoding="latin-1") as file:
        return file.read()
