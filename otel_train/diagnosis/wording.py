"""The phrases from which findings are made, and a finding as lines of text."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from otel_train.diagnosis.finding import Finding
from otel_train.model.places import Frame, place_of
from otel_train.model.text import for_terminal

_MAX_RANGES, _MAX_SHARES = 8, 6

# The ranks of a large job are mostly in the same few places.
where_of = functools.lru_cache(maxsize=1024)(place_of)


def lines_of(finding: Finding) -> list[str]:
    """Return the summary, and then the evidence and the advice with an indent. They are safe for a terminal."""
    details = (*finding.evidence, finding.advice)
    return [for_terminal(line) for line in (finding.summary, *(f"  {detail}" for detail in details if detail))]


def ranks_named(numbers: Collection[int]) -> str:
    """Return "rank 5" or "ranks 0-4, 6 and 7"."""
    ranges: list[Sequence[int]] = []
    for _, pairs in itertools.groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0]):
        adjacent = [number for _, number in pairs]
        ranges += [adjacent] if len(adjacent) > 2 else [[number] for number in adjacent]
    parts = [f"{one[0]}-{one[-1]}" if len(one) > 1 else str(one[0]) for one in ranges[:_MAX_RANGES]]
    if left_out := sum(map(len, ranges[_MAX_RANGES:])):
        parts.append(f"{left_out:,} more")
    return f"rank{'s' * (len(numbers) > 1)} {listed(parts)}"


def ranks_that(numbers: Collection[int], singular: str, plural: str) -> str:
    """Return the ranks with the verb that fits their number."""
    return f"{ranks_named(numbers)} {singular if len(numbers) == 1 else plural}"


def listed(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}{'' if text.endswith('.') else '.'}"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 120:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def size(amount: float) -> str:
    return f"{amount / 2**30:.2f} GiB" if amount >= 2**30 else f"{amount / 2**20:.0f} MiB"


def shares(seconds_of_ranks: Iterable[Mapping[str, float]]) -> str:
    totals: dict[str, float] = defaultdict(float)
    for seconds in seconds_of_ranks:
        for name, part in seconds.items():
            totals[name] += part
    largest = sorted(totals.items(), key=lambda item: -item[1])[:_MAX_SHARES]
    return ", ".join(f"{name} {part / sum(totals.values()):.0%}" for name, part in largest if part)


def at_step(step: float | None, preposition: str = "at") -> str:
    return "" if step is None else f" {preposition} step {step:,.0f}"


def at_place(where: str | None) -> str:
    return f", at {where}" if where else ""


def stack_lines(stacks: Iterable[tuple[str, Sequence[Frame]]]) -> dict[str, tuple[str, ...]]:
    return {whose: tuple(map(str, frames)) for whose, frames in stacks if frames}
