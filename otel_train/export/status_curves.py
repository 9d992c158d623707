"""The field `curves` of /status.json: each rank's figures at up to 400 moments."""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from typing import Any

from otel_train import catalog
from otel_train.records import format
from otel_train.records.charts import by_curve, line_of
from otel_train.records.format import Point
from otel_train.records.keeper import Keeper
from otel_train.store import strict_json

MAX_RANKS, MAX_POINTS = 32, 400

_FIELDS = (
    *(format.LOSS, format.EVAL_LOSS, format.NONFINITE_LOSSES, format.TOKEN_RATE, format.STEP_RATE),
    *(format.GPU_MEMORY, format.HOST_MEMORY),
)


def status_curves(keeper: Keeper) -> Iterator[dict[str, Any]]:
    """Yield the curves of each rank. If there are too many ranks, running ones come before those that ended."""
    ranks = [rank for _, head in keeper.heads().values() for rank in head.ranks]
    ranks.sort(key=lambda rank: (rank.state != catalog.RUNNING, rank.state != catalog.RUNNING and -rank.heartbeat))
    keys = sorted(rank.key for rank in ranks[:MAX_RANKS])
    of_runs = {stem: by_curve({"": keeper.stretches(stem)}) for stem in {key.run_stem for key in keys}}
    for key in keys:
        lines = {name: line_of(of_runs[key.run_stem].get(name, {}).get(key.rank, {})) for name in _FIELDS}
        if times := sorted({point.time for line in lines.values() for point in line}):
            times = [*times[: -1 : len(times) // MAX_POINTS + 1], times[-1]][-MAX_POINTS:]
            figures = {name: [_value_at(line, time) for time in times] for name, line in lines.items()}
            yield strict_json.encode({**key._asdict(), "time": times, **figures})


def _value_at(line: list[Point], time: float) -> float | None:
    index = bisect.bisect_right(line, time, key=lambda point: point.time)
    return line[index - 1].value if index else None
