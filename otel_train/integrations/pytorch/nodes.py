"""Reads the graph behind a loss, without running any of the script's code and without waiting for a device."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from otel_train.recording.tensors.saved import may_unpack


def nodes_behind(node: Any, limit: int) -> Iterator[Any]:
    """Yield the node and those that lead to it, the nearest first."""
    waiting, seen = [node], {node}
    for one in waiting:
        yield one
        for earlier, _ in one.next_functions:
            if earlier is not None and earlier not in seen and len(seen) < limit:
                seen.add(earlier)
                waiting.append(earlier)


def saved(node: Any, name: str) -> Any:
    """Return what the node has saved, or None if that is gone, or if unpacking it would run the script's hook."""
    try:
        packed = getattr(node, f"_raw_saved_{name}", None)
        return getattr(node, f"_saved_{name}") if packed is not None and may_unpack(node, packed) else None
    except RuntimeError:
        return None
