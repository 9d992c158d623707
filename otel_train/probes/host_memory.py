"""Host memory as the kernel's OOM killer sees it."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from otel_train import catalog
from otel_train.probes.base import Reading


class _CgroupFiles(NamedTuple):
    mount: str
    limit: str
    usage: str
    stat_prefix: str


_V2 = _CgroupFiles("", "memory.max", "memory.current", "")
_V1 = _CgroupFiles("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


class _Memory(NamedTuple):
    usage: int
    limit: int
    active_cache: int | None = None


class HostMemory:
    """Working set and limit of the cgroup that is nearest to its limit, else of the machine."""

    def __init__(self, root: str = "/sys/fs/cgroup", proc: str = "/proc") -> None:
        self.labels = {"probe": "host_memory"}
        self._root = root
        self._proc = proc

    def read(self) -> Iterator[Reading]:
        machine = self._machine()
        limited = self._limited_cgroups(below=machine.limit)
        tightest = min(limited, key=lambda memory: memory.limit - memory.usage, default=machine)
        yield Reading(catalog.HOST_MEMORY_USAGE, tightest.usage)
        yield Reading(catalog.HOST_MEMORY_LIMIT, tightest.limit)
        if tightest.active_cache is not None:
            yield Reading(catalog.HOST_MEMORY_CACHE, tightest.active_cache)
        resident_pages = int(_text(self._proc, "self/statm").split()[1])
        yield Reading(catalog.HOST_MEMORY_RESIDENT, resident_pages * os.sysconf("SC_PAGE_SIZE"))

    def _machine(self) -> _Memory:
        kibibytes = _table(self._proc, "meminfo")
        total = kibibytes["MemTotal:"]
        return _Memory((total - kibibytes["MemAvailable:"]) * 1024, total * 1024)

    def _limited_cgroups(self, below: int) -> Iterator[_Memory]:
        for files, folder in self._cgroup_and_ancestors():
            try:
                limit = _text(folder, files.limit).strip()
            except FileNotFoundError:
                continue  # the controller is off at this level, or a container sees only part of the path
            # v1 writes "no limit" as a huge number.
            if limit != "max" and int(limit) < below:
                # The kernel drops inactive file cache before it kills anything, so that part is no risk.
                stat = _table(folder, "memory.stat")
                usage = int(_text(folder, files.usage)) - stat.get(f"{files.stat_prefix}inactive_file", 0)
                yield _Memory(max(usage, 0), int(limit), stat.get(f"{files.stat_prefix}active_file"))

    def _cgroup_and_ancestors(self) -> Iterator[tuple[_CgroupFiles, str]]:
        """Ancestors count because Slurm and Kubernetes set limits above the process's own cgroup."""
        try:
            memberships = _text(self._proc, "self/cgroup").splitlines()
        except FileNotFoundError:
            return
        for line in memberships:
            _, controllers, path = line.split(":", 2)
            parts = [part for part in path.split("/") if part]
            if (not controllers or "memory" in controllers.split(",")) and ".." not in parts:
                files = _V1 if controllers else _V2
                for depth in range(len(parts) + 1):
                    yield files, os.path.join(self._root, files.mount, *parts[:depth])


def _text(folder: str, name: str) -> str:
    with open(os.path.join(folder, name), errors="surrogateescape") as file:
        return file.read()


def _table(folder: str, name: str) -> dict[str, int]:
    rows = (line.split() for line in _text(folder, name).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1}
