"""What sets one trainer's lines apart. All that formats share is in `logs.text` and `model.vocabulary`."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

# In a line's shape, each number is one character from here on.
FIRST_PLACE = 0xE000
MAX_NUMBERS = 2000
NUMBER = f"[{chr(FIRST_PLACE)}-{chr(FIRST_PLACE + MAX_NUMBERS + 1)}]"


@functools.cache
def pattern(text: str) -> re.Pattern[str]:
    """A pattern for shapes, in which # is any number."""
    return re.compile(text.replace("#", NUMBER))


@dataclass(frozen=True, kw_only=True, eq=False)
class Format:
    """Patterns are searched for in a line's shape: its text with # for each number."""

    name: str
    lines: str = r"(?!)"  # the lines that are this format's
    # Replacements that bring those lines to "key: #".
    rewrites: Mapping[str, str] = field(default_factory=dict)
    # By simplified key: a role, another name, or the key itself to keep it a plain value.
    keys: Mapping[str, str] = field(default_factory=dict)
    # Lines that state a total, such as those of a printed configuration: the role of the pattern's one group.
    settings: Mapping[str, str] = field(default_factory=dict)
    finished: str | None = None
    epoch_ended: str | None = None
    placeholder_loss: float | None = None
    first_epoch: int | None = None
    steps_span_epochs: bool = False
    steps_in_bar: bool = False  # only a progress bar with no title tells the step
    headed_epochs: bool = False  # each epoch's bar follows a line such as "Epoch 2/5"
    lone_losses: bool = True  # a part of the loss that stands alone is the loss
    lone_parts: bool = True  # a NaN counts in a part that stands alone, if the log has no whole loss
    redraws: bool = False  # it may show one step several times
    # The trainer writes each line to two files. Its time, or else its timings, make it unique.
    mirrored: Literal["with its time", "without its time"] | None = None


GENERAL = Format(name="general")
