"""Shares the process's file descriptors between served ranks and open logs."""

from __future__ import annotations

import contextlib
import resource
from typing import NamedTuple

# These are left for connections, records, and the files that are open for a moment.
_RESERVED = 128
# Each served rank also takes a memory mapping, of which Linux allows 65,530 by default.
_MOST_DESCRIPTORS = 32768


class Allowance(NamedTuple):
    ranks: int
    open_logs: int

    @classmethod
    def of(cls, descriptors: int) -> Allowance:
        spare = max(min(descriptors, _MOST_DESCRIPTORS) - _RESERVED, 8)
        return cls(spare - spare // 8, spare // 8)


def raise_descriptor_limit() -> int:
    """Raise the soft limit on open files to the hard one, and return the limit that then holds."""
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MOST_DESCRIPTORS if limit == resource.RLIM_INFINITY else limit
