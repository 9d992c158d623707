"""The rotated files that lie beside a log."""

from __future__ import annotations

import contextlib
import os
import re

ROTATED = re.compile(r"(.+?)[.-](\d{1,4}|\d{4}-?\d\d-?\d\d[\w.-]{0,20}|old)(\.(gz|zst|xz|bz2))?")


class Rotations:
    """Lists each folder once for all its logs. A listing for each would take quadratic time."""

    def __init__(self) -> None:
        self._folders: dict[str, dict[str, list[str]]] = {}

    def of(self, path: str) -> list[str]:
        """Return the log's rotated files that are not compressed, oldest first."""
        folder, name = os.path.split(path)
        if folder not in self._folders:
            by_log = self._folders[folder] = {}
            with contextlib.suppress(OSError):
                for match in map(ROTATED.fullmatch, os.listdir(folder)):
                    if match and not match[3]:
                        by_log.setdefault(match[1], []).append(os.path.join(folder, match[0]))
        return oldest_first(self._folders[folder].get(name, []))

    def forget(self) -> None:
        self._folders.clear()


def oldest_first(rotated: list[str]) -> list[str]:
    def age(path: str) -> tuple[int, int, str]:
        suffix = path.rpartition(".")[2]
        return modified(path), -int(suffix) if suffix.isdecimal() and len(suffix) <= 4 else 0, path

    return sorted(rotated, key=age)


def modified(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return 0
