"""Finds the files that match a pattern, and lists a folder again only when it has changed."""

from __future__ import annotations

import fnmatch
import os
import time
from typing import NamedTuple

# A folder's time moves in ticks, so a listing this close to a change may miss the next one.
_TICK_SECONDS = 2.0
# Some mounts of object stores never change a folder's time.
_TRUST_SECONDS = 60.0

_Place = tuple[str, int]  # a folder, and the number of the pattern's part that applies in it
_Version = tuple[int, int] | None


class _Listing(NamedTuple):
    version: _Version
    is_trusted: bool
    files: list[str]
    below: list[_Place]


class Search:
    """Matches an absolute pattern as a recursive `glob` does. The files have their real paths."""

    def __init__(self, pattern: str) -> None:
        self.pattern = pattern
        self.files: set[str] = set()
        self._parts = [part for part in pattern.split("/") if part]
        if self._parts[-1:] in ([], ["**"]):
            self._parts.append("*")
        self._listings: dict[_Place, _Listing] = {}
        self._listed_all = 0.0

    def refresh(self, now: float) -> bool:
        """Bring `files` up to date. Returns whether any folder had changed."""
        # A real name may hold brackets, which a pattern would read as a set.
        if os.path.isfile(self.pattern):
            self.files, self._listings = {os.path.realpath(self.pattern)}, {}
            return True
        if not 0 <= now - self._listed_all < _TRUST_SECONDS:
            self._listed_all, self._listings = now, {}
        stale = {
            place for place, one in self._listings.items() if not one.is_trusted or one.version != _version(place[0])
        }
        if self._listings and not stale:
            return False
        earlier, self._listings, waiting = self._listings, {}, [("/", 0)]
        while waiting:
            place = waiting.pop()
            if place not in self._listings:
                listing = earlier[place] if place in earlier and place not in stale else self._list(*place)
                self._listings[place] = listing
                waiting += listing.below
        self.files = {path for listing in self._listings.values() for path in listing.files}
        return True

    def _list(self, folder: str, number: int) -> _Listing:
        version = _version(folder)
        is_trusted = version is None or abs(time.time() - version[1] / 1e9) > _TICK_SECONDS
        listing = _Listing(version, is_trusted, [], [])
        entries: dict[str, os.DirEntry[str]] | None = None
        # `**` also stands for no folder at all, so the parts after it apply here too.
        for index, part in enumerate(self._parts[number:], number):
            if any(sign in part for sign in "*?["):
                entries = _entries(folder) if entries is None else entries
                names = [name for name in fnmatch.filter(entries, part) if part[0] == "." or name[0] != "."]
                found = [_resolve(entries[name]) for name in names]
            else:
                path = os.path.realpath(os.path.join(folder, part))
                found = [(path, os.path.isdir(path))] if os.path.lexists(os.path.join(folder, part)) else []
            if index == len(self._parts) - 1:
                listing.files.extend(path for path, is_folder in found if not is_folder)
            else:
                listing.below.extend((path, index + (part != "**")) for path, is_folder in found if is_folder)
            if part != "**":
                break
        return listing


def _entries(folder: str) -> dict[str, os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return {entry.name: entry for entry in entries}
    except OSError:
        return {}


def _resolve(entry: os.DirEntry[str]) -> tuple[str, bool]:
    """Return the entry's real path, and whether it is a folder."""
    try:
        return os.path.realpath(entry.path) if entry.is_symlink() else entry.path, entry.is_dir()
    except OSError:
        return entry.path, False


def _version(folder: str) -> _Version:
    try:
        status = os.stat(folder)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns
