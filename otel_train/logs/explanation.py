"""Shows what each number in a log's lines is taken for."""

from __future__ import annotations

import io
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator

from otel_train.logs import readers
from otel_train.logs.formats.custom import CustomFormat
from otel_train.logs.readers.lines import MAX_LINE, encoding_of
from otel_train.logs.readers.reader import Context
from otel_train.logs.record import Record
from otel_train.logs.text.own_lines import is_own_line
from otel_train.logs.text.prefixes import without_terminal_codes
from otel_train.model import roles as role
from otel_train.model.masking import mask_secrets
from otel_train.model.text import for_terminal, shorten

_MAX_KINDS = 12
_MAX_UNREAD = 3
_LONGEST_SHOWN = 500
_MAY_BE_TRAINING = re.compile(r"(?i)(loss|step|epoch|iter)\W{1,9}\d")
_LABELS = {
    role.LEARNING_RATE: "learning rate",
    role.GRADIENT_NORM: "gradient norm",
    role.BATCH: "step within the epoch",
    role.TOTAL_BATCHES: "steps in an epoch",
    role.NAN_STEPS: "losses that were not finite",
    role.STEP_TIME: "step time in seconds",
    role.GPU_USAGE: "GPU bytes allocated",
    role.GPU_PEAK: "peak GPU bytes allocated",
    role.GPU_CACHE: "GPU bytes reserved",
    role.GPU_CACHE_PEAK: "peak GPU bytes reserved",
}


def explain(path: str, formats: tuple[CustomFormat, ...], warn: Callable[[str], None]) -> tuple[list[str], bool]:
    """Return a paragraph for the first line of each kind, and whether any line held a figure or an end."""
    shown: dict[tuple[tuple[str, ...], bool], str] = {}
    unread: dict[str, str] = {}
    recognised = False
    own_lines: dict[str, bool] = {}
    for place, text, records in _read(path, Context(path, formats, lambda record: None, Counter(), warn)):
        if is_own_line(text.rstrip(), own_lines):
            continue
        facts = [fact for record in records for fact in _facts(record)]
        labels = tuple(label for label, _ in facts)
        kind = (labels, any(map(_is_nonfinite, records)))
        recognised = recognised or any(not record.aside for record in records)
        if facts and kind not in shown and len(shown) < _MAX_KINDS:
            width = max(map(len, labels))
            rows = (for_terminal(f"    {label:{width}}  {value}") for label, value in facts)
            shown[kind] = "\n".join((_quoted(place, text), *rows))
        elif not facts and len(unread) < _MAX_UNREAD and _MAY_BE_TRAINING.search(text):
            paragraph = f"{_quoted(place, text)}\n    Nothing is reported for this line by itself."
            unread.setdefault(re.sub(r"[\d\s.]+", "", text), paragraph)
    return [*shown.values(), *unread.values()], recognised


def _read(path: str, context: Context) -> Iterator[tuple[str, str, list[Record]]]:
    """Yield the place, the text and the records of each line. Files that have no lines give each record alone."""
    records: list[Record] = []
    with open(path, "rb") as file:
        head = file.read(readers.HEAD_BYTES)
        file.seek(0)
        kind = readers.kind_of(path, head) or readers.TEXT
        reader = readers.make_reader(kind, {}, context._replace(emit=records.append))
        if kind == readers.TEXT:
            lines, number = io.TextIOWrapper(file, encoding_of(head), "replace", newline=""), 1
            while line := lines.readline(reader.chunk_size):
                reader.feed(line.encode(), last=True)
                yield f"Line {number}", line[:MAX_LINE], records
                records.clear()
                number += line.endswith("\n")
            return
        while (data := file.read(reader.chunk_size)) and (length := reader.feed(data, last=True)):
            file.seek(length - len(data), io.SEEK_CUR)
            yield from (("A record", "", [record]) for record in records)
            records.clear()


def _is_nonfinite(record: Record) -> bool:
    numbers = (*record.numbers.values(), record.loss_parts or 0.0)
    return bool(record.numbers.get(role.NAN_STEPS)) or not all(map(math.isfinite, numbers))


def _quoted(place: str, text: str) -> str:
    plain = mask_secrets(without_terminal_codes(text).expandtabs().strip("\ufeff\r\n\b "))
    return f"{place}: {for_terminal(shorten(plain, _LONGEST_SHOWN))}".rstrip()


def _facts(record: Record) -> Iterator[tuple[str, str]]:
    if record.rank is not None and not record.follows:
        yield "rank", str(record.rank)
    for name, number in record.numbers.items():
        if name not in (role.RANK, role.FIRST_EPOCH):
            yield f"{record.phase}: {_LABELS.get(name, name.replace('_', ' '))}", f"{number:.12g}"
    for name, number in record.values.items():
        yield f'{record.phase}: value "{name}"', f"{number:.12g}"
    if record.unreadable_loss:
        yield f"{record.phase}: unreadable loss", "not exported"
    if record.announces_nan:
        yield f"{record.phase}: loss", "not finite, as the words say"
    if record.stage:
        yield f"stage {record.stage}", "begins"
    if ending := record.ending:
        yield f"end: {ending.state}", ending.reason or "no failure"
