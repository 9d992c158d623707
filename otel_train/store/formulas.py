"""How a series' value follows from its slots. The rank only stores; this arithmetic runs in the reader.

"Recent" values rest on windows. A window is two adjacent slots, for the current interval and the one before.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from otel_train.store.layout import CLOCK_OFFSET, HEARTBEAT, UNSET

INTERVAL_SECONDS = 30.0
READING_LIFETIME = 15.0


class Buckets(NamedTuple):
    counts: tuple[int, ...]
    sum: float


class Moment(NamedTuple):
    """The slots as read, and the time of reading on the rank's monotonic clock."""

    slots: Sequence[float]
    now: float
    ended: bool


def value(at: Moment, slot: int) -> float | None:
    stored = at.slots[slot]
    return None if stored == UNSET else stored


def timestamp(at: Moment, slot: int) -> float | None:
    stored = value(at, slot)
    return None if stored is None else stored + at.slots[CLOCK_OFFSET]


def buckets(at: Moment, first: int, last: int) -> Buckets:
    """The slots from `first` hold a count for each bucket, and `last` holds the sum."""
    counts = tuple(map(int, at.slots[first:last]))
    if min(counts) < 0 or max(counts) > 2**53:
        raise ValueError("a histogram holds an impossible count")
    return Buckets(counts, at.slots[last])


def fresh(at: Moment, slot: int, read_at: int) -> float | None:
    """A probe's reading, until it grows old. An ended rank keeps what was fresh when it ended."""
    now = at.slots[HEARTBEAT] if at.ended else at.now
    return value(at, slot) if now - at.slots[read_at] <= READING_LIFETIME else None


def mean(at: Moment, sums: int, counts: int) -> float | None:
    count = _recent(at, counts)
    return _recent(at, sums) / count if count > 0 else None


def maximum(at: Moment, window: int) -> float | None:
    largest = max(at.slots[window], at.slots[window + 1])
    return largest if math.isfinite(largest) else None


def ratio(at: Moment, done: int, total: int) -> float | None:
    part, whole = value(at, done), value(at, total)
    return None if part is None or not whole else min(max(part / whole, 0.0), 1.0)


def rate(at: Moment, amounts: int, seconds: int, updates: int, waiting_since: int) -> float | None:
    """Recent amount per second of the work's own time. `waiting_since` is unset while other work runs."""
    elapsed, count = _recent(at, seconds), _recent(at, updates)
    if elapsed <= 0 or count <= 0:
        return None
    since = value(at, waiting_since)
    if since is None:
        since = at.slots[HEARTBEAT] if at.ended else at.now
    # Only lateness counts against the rate. Counting the step under way would make slow steps a sawtooth.
    usual = elapsed / count
    overdue = max(at.now - since - usual, 0.0)
    if overdue > max(2 * INTERVAL_SECONDS, 2 * usual):
        return 0.0
    return _recent(at, amounts) / (elapsed + overdue)


def eta(at: Moment, done: int, total: int, *rate_slots: int) -> float | None:
    part, whole = value(at, done), value(at, total)
    if part is None or whole is None:
        return None
    if part >= whole:
        return 0.0
    speed = None if at.ended else rate(at, *rate_slots)
    return (whole - part) / speed if speed else None


def _recent(at: Moment, window: int) -> float:
    return at.slots[window] + at.slots[window + 1]


Formula = Callable[..., float | Buckets | None]

# These names are stored in rank files.
BY_NAME: dict[str, Formula] = {
    "value": value,
    "timestamp": timestamp,
    "buckets": buckets,
    "fresh": fresh,
    "mean": mean,
    "maximum": maximum,
    "ratio": ratio,
    "rate": rate,
    "eta": eta,
}
