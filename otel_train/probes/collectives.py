"""How many collectives this rank has issued. In a hang, the rank with the fewest is the one being waited for."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from otel_train import catalog
from otel_train.probes.base import Reading


class Collectives:
    """Read from the background thread, as the training thread is the one that is stuck."""

    def __init__(self) -> None:
        self.labels = {"probe": "collectives"}

    def read(self) -> Iterator[Reading]:
        distributed: Any = sys.modules.get("torch.distributed")
        try:
            sequence = distributed.group.WORLD._get_sequence_number_for_group()
        except (AttributeError, RuntimeError):
            return  # no process group, or a torch version or backend without this private call
        yield Reading(catalog.COLLECTIVE_SEQUENCE, sequence, (("group", "default"),), lasting=True)
