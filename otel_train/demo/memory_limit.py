"""A cgroup for the leaking demo, which must never be able to exhaust the machine."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from otel_train import catalog
from otel_train.probes.host_memory import HostMemory

LIMIT_BYTES = 3 * 2**30
_LARGEST_LIMIT_TO_FILL = 8 * 2**30


class NoMemoryLimitError(Exception):
    pass


@contextlib.contextmanager
def limited_memory() -> Iterator[list[str]]:
    """A prefix that runs a command under a small memory limit: that of a new cgroup, or one that we are in."""
    cgroup = _create_cgroup()
    if cgroup is None:
        _require_small_limit()
        yield []
        return
    try:
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(cgroup / "cgroup.procs")]
    finally:
        for _ in range(50):  # its last processes may still be exiting
            with contextlib.suppress(OSError):
                cgroup.rmdir()
                break
            time.sleep(0.1)


def _create_cgroup() -> Path | None:
    """Make a cgroup with a small limit, or return None.

    This needs cgroup v1 and root. Under v2 a cgroup that holds processes cannot limit its children.
    """
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if "memory" in controllers.split(","):
            cgroup = Path(f"/sys/fs/cgroup/memory{path}/otel-train-demo-{os.getpid()}")
            with contextlib.suppress(OSError):
                cgroup.mkdir()
                (cgroup / "memory.limit_in_bytes").write_text(str(LIMIT_BYTES))
                return cgroup
    return None


def _require_small_limit() -> None:
    memory = {reading.metric: reading.value for reading in HostMemory().read()}
    in_cgroup = catalog.HOST_MEMORY_CACHE in memory
    if not in_cgroup or memory[catalog.HOST_MEMORY_LIMIT] > _LARGEST_LIMIT_TO_FILL:
        raise NoMemoryLimitError(
            "A leak needs a memory limit of its own, of 8 GiB at most. Run the demo in such a container, or as: "
            "systemd-run --user --scope -p MemoryMax=3G -p MemorySwapMax=0 otel-train demo --fault leak"
        )
