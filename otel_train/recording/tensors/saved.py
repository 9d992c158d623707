"""Tells whether a tensor that autograd has saved can be read without running a hook of the script's.

Such a hook may compute a whole block again, or bring an offloaded tensor back. From 2.10, torch says whether a saved
tensor has one. With older versions we note when hooks were last in force, and read only what was saved after that.
"""

from __future__ import annotations

import sys
import threading
from typing import Any

from otel_train.recording.process import registry
from otel_train.recording.process.wrapping import find, is_in_backward, wrap


class _HookBlocks:
    """The `with` blocks of `saved_tensors_hooks`, which checkpointing and offloading are built on."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.is_watched = False
        self._open = 0
        self._next_nodes: dict[int, int] = {}  # by thread, the number of its first node after its last block

    def note_entry(self, *_: Any) -> None:
        self._open += not is_in_backward()

    def note_exit(self, *_: Any) -> None:
        if not is_in_backward():
            self._open = max(self._open - 1, 0)
            self._next_nodes[threading.get_ident()] = sys.modules["torch"]._C._autograd._get_sequence_nr()

    def all_precede(self, node: Any) -> bool:
        thread = threading.get_ident()
        is_known = self.is_watched and not self._open and self._next_nodes.keys() <= {thread}
        return bool(is_known and node._sequence_nr() >= self._next_nodes.get(thread, 0))


_blocks = _HookBlocks()


def shows_hooks(torch: Any) -> bool:
    return find(torch, "_C._autograd.SavedTensor.unpack_hook") is not None


def watch_hooks(torch: Any) -> None:
    """Note the blocks from now on, as part of the patch `torch`, if this version needs that."""
    if not shows_hooks(torch) and find(torch, "_C._autograd._get_sequence_nr"):
        wrap(registry.TORCH, torch, "autograd.graph.saved_tensors_hooks.__enter__", _blocks.note_entry)
        wrap(registry.TORCH, torch, "autograd.graph.saved_tensors_hooks.__exit__", _blocks.note_exit)
        _blocks.is_watched = True
        registry.on_undo(registry.TORCH, _blocks.forget)


def may_unpack(node: Any, packed: Any) -> bool:
    """`packed` is one of the node's `_raw_saved_` attributes."""
    return packed.unpack_hook is None if hasattr(packed, "unpack_hook") else _blocks.all_precede(node)
