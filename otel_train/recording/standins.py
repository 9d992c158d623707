"""Puts a function of ours in the place of another's."""

from __future__ import annotations

from types import ModuleType
from typing import Any


def install(owner: Any, name: str, function: Any) -> None:
    if isinstance(owner, ModuleType):
        # Pickle finds a function by these, as when a script hands torch.save to a process pool.
        function.__module__, function.__qualname__ = owner.__name__, name
    setattr(owner, name, function)
