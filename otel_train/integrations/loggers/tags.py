"""What the names and objects in a logger's call stand for."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from otel_train import catalog
from otel_train.model import roles
from otel_train.model.sources import VALUE, Figure, figure_of
from otel_train.model.text import MAX_NAME_LENGTH, as_name
from otel_train.model.vocabulary import ONLY_IF_ALONE, meaning

_DEEPEST = 3


class Tag(NamedTuple):
    figure: Figure
    grade: int | None = None  # Only a loss, or a part of one, has a grade.
    is_step: bool = False


@functools.lru_cache(maxsize=4096)
def tag_of(key: str, default_phase: str) -> Tag | None:
    if len(key) > MAX_NAME_LENGTH:
        return None
    known = meaning(key, {})
    if not known.phase and "/" in key:
        # The phase may follow a section, as in "metrics/val/loss".
        tails = (meaning(key.split("/", count)[-1], {}) for count in range(1, key.count("/") + 1))
        known = next((tail for tail in tails if tail.phase), known)
    if "/" in known.name:
        # A section such as "charts/" or "losses/" says nothing of its own.
        inner = meaning(known.name.rpartition("/")[2], {})
        if inner.role and inner.role != roles.LOSS and not known.role:
            known = inner._replace(phase=known.phase)
        elif inner.role == roles.LOSS and key.lower().startswith(("loss/", "losses/", "charts/", "metrics/")):
            known = known._replace(role=roles.LOSS, grade=inner.grade)
    phase, name = known.phase or default_phase, as_name(known.name)
    if not name or known.role == roles.RANK:
        return None
    if known.role != roles.LOSS:
        return Tag(figure_of(known.role, phase, name), is_step=known.role == roles.STEP)
    # A logged cost is more often one in money.
    if "loss" not in name.lower():
        return Tag(Figure(VALUE, phase, name))
    return Tag(figure_of(None if known.grade == ONLY_IF_ALONE else roles.LOSS, phase, name), known.grade)


def scalars_in(data: Any, default_phase: str = catalog.TRAIN) -> list[tuple[str, Tag, Any]]:
    """Return each single number with its key and tag. Text, images and histograms are left out."""
    tagged = ((key, tag_of(key, default_phase), raw) for key, raw in _flattened(data, "", _DEEPEST))
    return [(key, tag, raw) for key, tag, raw in tagged if tag]


def is_scalar(raw: Any) -> bool:
    if isinstance(raw, (int, float)):
        return not isinstance(raw, bool)
    return hasattr(type(raw), "__float__") and all(size == 1 for size in getattr(raw, "shape", ()))


def _flattened(data: Any, prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(data, Mapping) and depth:
        for key, raw in list(data.items()):
            if not isinstance(key, str) or key.startswith("_"):
                continue
            if is_scalar(raw):
                yield prefix + key, raw
            else:
                yield from _flattened(raw, f"{prefix}{key}/", depth - 1)
