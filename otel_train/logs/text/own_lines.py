"""What otel_train itself has printed into a job's log. It quotes old steps and errors, so it is never read."""

from __future__ import annotations

import re
from typing import Any

_FIRST = ("otel-train: ", "otel_train: ")
# The job's own lines may be indented too, so only sentences and the rows of the launcher's summary count.
_DETAIL = re.compile(
    r"  (?:(?:earlier|notice|warning|critical|training|throughput|peak memory|time|steps' time|report): |.*\.$)"
)


def is_own_line(text: str, state: dict[str, Any]) -> bool:
    """Return whether a line is ours. `state` remembers whether the line before it was."""
    follows_own = state.pop("own_line", False)
    if text.startswith(_FIRST) or (follows_own and _DETAIL.match(text)):
        state["own_line"] = True
    return "own_line" in state
