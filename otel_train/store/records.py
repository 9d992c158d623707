"""The records in which a rank file describes itself, and the checks that keep a bad one out of a scrape."""

import functools
import math
import re
from typing import Any, NamedTuple

from otel_train import catalog
from otel_train.catalog import Metric
from otel_train.store.journal import PLACES, JournalPlace
from otel_train.store.layout import DamagedFileError, Labels, RankKey, decode_record, encode_record

LABEL_NAME = r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*"
_METRIC_NAME = r"(training|otel_train)(\.[a-z][a-z0-9_]*)+"


class Attempt(NamedTuple):
    key: RankKey
    number: int
    counting_since: float  # wall time at which the first attempt's counters were 0
    from_log: bool = False  # written by an exporter that follows a log, and not by the rank

    def encode(self) -> bytes:
        record = {"type": "rank", **self.key._asdict(), "attempt": self.number, "since": self.counting_since}
        return encode_record({**record, "from_log": True} if self.from_log else record)


class Series(NamedTuple):
    metric: str
    labels: Labels
    formula: str
    slots: tuple[int, ...]

    def encode(self) -> bytes:
        return encode_record({"type": "series", **self._asdict(), "labels": dict(self.labels)})


class Additions(NamedTuple):
    """The slot that is 1 while the rank takes figures from the job's output."""

    slot: int

    def encode(self) -> bytes:
        return encode_record({"type": "additions", "slot": self.slot})


def encode_metric(metric: Metric) -> bytes:
    fields = {name: field for name, field in metric._asdict().items() if field and name != "labels"}
    return encode_record({"type": "metric", **fields})


def encode_journal(place: JournalPlace) -> bytes:
    return encode_record({"type": place.kind, "slot": place.slot, "rows": place.rows, "columns": place.columns})


# Ranks write mostly the same lines, and every scrape meets them again.
@functools.lru_cache(maxsize=4096)
def parse(line: bytes) -> Attempt | Metric | Series | JournalPlace | Additions | None:
    """One record, or None for a type that a later release added."""
    record = decode_record(line)
    parser = _PARSERS.get(record["type"])
    return parser(record) if parser else None


def _attempt(record: dict[str, Any]) -> Attempt:
    key = RankKey(_text(record["run"]), _text(record["run_id"]), int(record["rank"]))
    number, since = int(record["attempt"]), float(record["since"])
    _require(0 <= number < 2**31 and 0 <= since < 2**33, "the attempt is out of range")
    return Attempt(key, number, since, bool(record.get("from_log")))


def _metric(record: dict[str, Any]) -> Metric | None:
    if record["kind"] not in (catalog.GAUGE, catalog.COUNTER, catalog.HISTOGRAM):
        return None
    _require(re.fullmatch(_METRIC_NAME, record["name"]), "a metric's name is invalid")
    bounds = tuple(map(float, record.get("bounds", ())))
    _require(all(map(math.isfinite, bounds)) and list(bounds) == sorted(set(bounds)), "bounds are invalid")
    return Metric(
        record["name"],
        record["kind"],
        _text(record["help"]),
        _text(record.get("unit", "")),
        bounds=bounds,
        event=bool(record.get("event")),
    )


def _series(record: dict[str, Any]) -> Series:
    labels = tuple(sorted((name, _text(text)) for name, text in record["labels"].items()))
    for name, _ in labels:
        _require(re.fullmatch(LABEL_NAME, name) and name not in (*catalog.RANK_LABELS, "le"), "a label is invalid")
    return Series(_text(record["metric"]), labels, _text(record["formula"]), tuple(map(int, record["slots"])))


def _journal(record: dict[str, Any]) -> JournalPlace:
    columns = tuple(map(_text, record["columns"]))
    place = JournalPlace(int(record["slot"]), int(record["rows"]), columns, record["type"])
    _require(place.slot >= 0 and place.rows > 0 and {"time", "step"} <= set(place.columns), "the journal is invalid")
    return place


def _additions(record: dict[str, Any]) -> Additions:
    return Additions(int(record["slot"]))


def _text(field: str) -> str:
    """Raises for anything but text that UTF-8 can hold."""
    return field.encode().decode()


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise DamagedFileError(problem)


_PARSERS = {
    "rank": _attempt,
    "metric": _metric,
    "series": _series,
    "additions": _additions,
    **{one.kind: _journal for one in PLACES},
}
