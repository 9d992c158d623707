"""Where the records are, and how their files are read and written. Any call on a `RecordFolder` may block."""

from __future__ import annotations

import errno
import os
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from otel_train import settings
from otel_train.records import format
from otel_train.records.format import CHAPTER_FILE, Head, UnreadableError

_OFF = "off"
_STATE_HOME, _OUR_FOLDER = "~/.local/state", "otel-train"
# So much of a record's id is shown, and is enough to name it.
SHORT_ID = 8


def records_path(given: str | None, *, has_default: bool = True) -> str | None:
    """Return the folder that holds the records, or None if none are kept."""
    if given:
        return None if given.lower() == _OFF else os.path.abspath(os.path.expanduser(given))
    state = settings.variable("XDG_STATE_HOME") or ""
    state = state if os.path.isabs(state) else os.path.expanduser(_STATE_HOME)
    # A user without a home is left with the tilde.
    return os.path.join(state, _OUR_FOLDER) if has_default and os.path.isabs(state) else None


def report_command(records: str, ids: Sequence[str]) -> str:
    """Return the command that prints these records, also in a shell that lacks this one's variables."""
    usual = os.path.join(os.path.expanduser(_STATE_HOME), _OUR_FOLDER)
    folder = (
        () if records == usual == records_path(settings.variable(settings.RECORDS_VARIABLE)) else ("--records", records)
    )
    return shlex.join(("otel-train", "report", *folder, *(one[:SHORT_ID] for one in ids)))


class ChapterName(NamedTuple):
    rank: int
    name: str


class RecordFolder:
    """The folder of one run."""

    def __init__(self, records: str, run_stem: str) -> None:
        self.id = run_stem
        self.path = os.path.join(records, run_stem)
        self._heads: dict[str, tuple[tuple[int, int, int], Head]] = {}

    def chapters(self) -> list[ChapterName]:
        """Return the chapters that have a head, those of the lowest ranks first."""
        try:
            found = filter(None, map(CHAPTER_FILE.fullmatch, os.listdir(self.path)))
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(ChapterName(int(one["rank"]), one["chapter"]) for one in found if one["kind"] == format.HEAD)

    def head(self, chapter: str) -> Head:
        """Read a chapter's head. Raises UnreadableError or OSError."""
        try:
            return self._read_head(chapter)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        return self._read_head(chapter)  # On NFS, another node has replaced the file while we read it.

    def _read_head(self, chapter: str) -> Head:
        # NFS shows another node's change only once the file has been opened.
        with open(self._open(chapter + format.HEAD, os.O_RDONLY), "rb") as file:
            status = os.fstat(file.fileno())
            version, known = (status.st_ino, status.st_mtime_ns, status.st_size), self._heads.get(chapter)
            if not known or known[0] != version:
                try:
                    known = self._heads[chapter] = version, format.decode_head(file.read())
                except UnreadableError as error:
                    raise UnreadableError(f"{os.path.join(self.path, chapter + format.HEAD)} {error}.") from error
        return known[1]

    def read(self, name: str) -> bytes:
        try:
            with open(self._open(name, os.O_RDONLY), "rb") as file:
                return file.read()
        except FileNotFoundError:
            return b""

    def create(self) -> None:
        os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
        os.makedirs(self.path, 0o700, exist_ok=True)

    def replace(self, chapter: str, kind: str, data: bytes) -> None:
        """Replace one of a chapter's files. Readers see the old content or the new, and never a part."""
        with open(self._open(chapter + format.DRAFT, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "wb") as file:
            file.write(data)
        os.replace(os.path.join(self.path, chapter + format.DRAFT), os.path.join(self.path, chapter + kind))

    def append(self, name: str, data: bytes, length: int) -> bool:
        """Write after the first `length` bytes, over what a failed try left. Returns False if those are gone."""
        with open(self._open(name, os.O_WRONLY | os.O_CREAT), "wb") as file:
            if os.fstat(file.fileno()).st_size < length:
                return False
            file.seek(length)
            file.write(data)
            file.truncate()
        return True

    def _open(self, name: str, flags: int) -> int:
        return os.open(os.path.join(self.path, name), flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
