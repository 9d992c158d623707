"""How many collectives this rank has issued. In a hang, the rank with the fewest is the one being waited for."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

from otel_train import catalog
from otel_train.probes.base import Reading

MAX_GROUPS = 12


class Collectives:
    """Read from the background thread, as the training thread is the one that is stuck."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self.labels = {"probe": "collectives"}
        self._names: set[str] = set()

    def read(self) -> Iterator[Reading]:
        distributed: Any = sys.modules.get("torch.distributed")
        try:
            default = distributed.group.WORLD
            known = getattr(getattr(distributed.distributed_c10d, "_world", None), "pg_group_ranks", {})
            # A name can stand for several groups with different members.
            others = {
                f"{group.group_name}@{min(ranks)}": group
                for group, ranks in list(known.items())
                # A rank that is no member has a number in the group's place.
                if group is not default and len(ranks) > 1 and not isinstance(group, int)
            }
        except (AttributeError, RuntimeError):
            return  # no process group, or a torch version without these private names
        for name, group in {"default": default, **others}.items():
            if name in self._names or len(self._names) < MAX_GROUPS:
                try:
                    sequence = group._get_sequence_number_for_group()
                except (AttributeError, RuntimeError):
                    continue  # a backend that does not count
                self._names.add(name)
                yield Reading(catalog.COLLECTIVE_SEQUENCE, sequence, (("group", name),), lasting=True)
            else:
                self._warn(f"Collectives are counted for {MAX_GROUPS} process groups at most, and this rank has more.")
