"""The two clocks that ranks and readers share, as a value that tests can replace."""

import time
from collections.abc import Callable
from typing import NamedTuple


class Clock(NamedTuple):
    monotonic: Callable[[], float] = time.monotonic
    wall: Callable[[], float] = time.time


SYSTEM_CLOCK = Clock()
