"""Deletes old records. It touches only files that have our names, in folders that have our names."""

from __future__ import annotations

import contextlib
import os
from typing import NamedTuple

from otel_train import settings
from otel_train.records.format import CHAPTER_FILE, RECORD_NAME

# A record that was written this lately may be a live run's, and stays whatever its size.
_LIVE_SECONDS = 900.0
_BLOCK = 4096


class Retention(NamedTuple):
    days: float = 90.0
    megabytes: float = 1000.0

    @classmethod
    def from_environment(cls) -> Retention:
        """Raises ValueError for a variable that is no number above 0."""
        variables = (settings.RECORDS_DAYS_VARIABLE, settings.RECORDS_MB_VARIABLE)
        return cls(*map(_above_zero, variables, cls()))


class Stored(NamedTuple):
    written: float
    id: str
    size: int
    files: list[str]


def stored_records(records: str) -> list[Stored]:
    """Return the records, those that were written last first. Links are not followed."""
    found = []
    with os.scandir(records) as entries:
        folders = [one for one in entries if RECORD_NAME.fullmatch(one.name) and one.is_dir(follow_symlinks=False)]
    for folder in folders:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            files = {}
            for one in entries:
                with contextlib.suppress(FileNotFoundError):
                    if CHAPTER_FILE.fullmatch(one.name) and one.is_file(follow_symlinks=False):
                        files[one.path] = one.stat()
            if files:
                size = _BLOCK + sum(-(-status.st_size // _BLOCK) * _BLOCK for status in files.values())
                found.append(Stored(max(status.st_mtime for status in files.values()), folder.name, size, list(files)))
    return sorted(found, reverse=True)


def prune(records: str, retention: Retention, now: float) -> None:
    total = 0
    for record in stored_records(records):
        total, age = total + record.size, now - record.written
        if age > _LIVE_SECONDS and (age > retention.days * 86400 or total > retention.megabytes * 1e6):
            with contextlib.suppress(OSError):
                for path in record.files:
                    os.unlink(path)
                os.rmdir(os.path.join(records, record.id))  # This fails if the user has put a file there.


def _above_zero(variable: str, default: float) -> float:
    text = settings.variable(variable)
    with contextlib.suppress(ValueError):
        if (number := float(text or default)) > 0:
            return number
    raise ValueError(f"{variable} is {text!r}. Set it to a number above 0, or to inf.")
