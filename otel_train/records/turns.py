"""When a chapter is written, and by whom. A launcher and an exporter may watch one run, and one of them is enough."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time

from otel_train.digests import digest
from otel_train.records.chapter import Chapter
from otel_train.records.folder import RecordFolder
from otel_train.records.format import Heard, UnreadableError
from otel_train.records.nodes import find_peers, may_have_peers
from otel_train.records.peers import write_peers
from otel_train.records.writing import ChapterFiles
from otel_train.store import locks
from otel_train.store.directory import StateDirectory

_HEAD_SECONDS, _SHARED_HEAD_SECONDS, _PEERS_SECONDS = 5.0, 1.5, 1.0
_TAIL_SECONDS, _SKIP_SECONDS, _RETRY_SECONDS = 15.0, 30.0, 5.0


class Turns:
    """Writes one chapter, while this process holds the run's lock in the state directory: its "turn"."""

    def __init__(
        self, chapter: Chapter, guard: threading.Lock, directory: StateDirectory, records: str, run_stem: str
    ) -> None:
        """Other threads change the chapter, so it is read only while `guard` is held."""
        self.chapter = chapter
        self.is_closed = False
        self._guard = guard
        self._directory = directory
        self._folder = RecordFolder(records, run_stem)
        self._files = ChapterFiles(self._folder, chapter.name)
        self._turn_file = f"{run_stem}.{digest(os.fsencode(records), 4)}.recording"
        self._turn: locks.Lock | None = None
        self._due = dict.fromkeys(("head", "tail", "peers", "skip", "retry"), -math.inf)
        self._written_news: int | None = None
        self._has_peers = False
        self._heard: Heard | None = None

    def advance(self) -> None:
        chapter = self.chapter
        is_at_rest = not chapter.is_running and not self._has_peers
        if is_at_rest and (chapter.news == self._written_news or self._was_recorded()):
            self._give_up_turn()
        elif not self._take_turn():
            if self._is_due("skip", _SKIP_SECONDS):
                with self._guard:
                    self._files.skip(chapter)
        else:
            try:
                self._write_if_due()
            finally:
                if may_have_peers(chapter.head) and self._is_due("peers", _PEERS_SECONDS):
                    self._look_for_peers()

    def close(self, *, has_gone: bool) -> None:
        """Write the chapter for the last time. `has_gone` means that its ranks have left the state directory.

        A launcher writes even out of turn, since it knows the command, and an exporter may end with it.
        """
        try:
            if has_gone:
                self.chapter.withdraw_logged_ranks()
            is_needed = self._written_news is not None or (not self._was_recorded() and self._take_turn())
            if is_needed or (self.chapter.head.command and not has_gone):
                self._write(with_points=True, is_closed=True)
            self.is_closed = True
        finally:
            self._give_up_turn()

    def _look_for_peers(self) -> None:
        peers = find_peers(self._folder, self.chapter.head, time.time())
        if peers and peers.has_leader:
            # A new leader needs a moment to hear us, and until then the word of the last one holds.
            self._heard = peers.heard_by_leader or self._heard
            peers = peers._replace(heard_by_leader=self._heard)
        # Another process of this node may have a folder that the other nodes do share.
        if peers or self._has_peers:
            write_peers(self._directory, self._folder.id, peers)
        self._has_peers = bool(peers)

    def _write_if_due(self) -> None:
        has_news = self.chapter.news != self._written_news
        if time.monotonic() < self._due["retry"]:
            return
        if self._is_due("head", _SHARED_HEAD_SECONDS if self._has_peers else _HEAD_SECONDS) or has_news:
            self._due["retry"] = time.monotonic() + _RETRY_SECONDS
            is_young = self.chapter.head.written - self.chapter.head.began < 4 * _TAIL_SECONDS
            has_points = self.chapter.is_running and (is_young or self._is_due("tail", _TAIL_SECONDS))
            self._write(with_points=has_points or has_news)
            self._due["retry"] = -math.inf

    def _write(self, *, with_points: bool, is_closed: bool = False) -> None:
        if self._written_news is None:
            self._learn_beginning()
        with self._guard:
            head, news, is_running = self.chapter.head, self.chapter.news, self.chapter.is_running
            points = self._files.collect(self.chapter) if with_points else None
        if not may_have_peers(head):  # Only a leading node has use for the steps in a view.
            head = head._replace(ranks=tuple(rank._replace(journal=None) for rank in head.ranks))
        self._files.write(head._replace(is_closed=is_closed), points)
        self._written_news = news
        if not is_running:
            with contextlib.suppress(OSError):
                self._directory.replace(self._turn_file + ".end", head.signature)

    def _learn_beginning(self) -> None:
        for chapter in self._folder.chapters()[:64]:
            with contextlib.suppress(OSError, UnreadableError):
                self.chapter.spans.run_began = min(self.chapter.spans.run_began, self._folder.head(chapter.name).began)

    def _was_recorded(self) -> bool:
        """Whether another process has written the run's end, so that we have nothing to add."""
        with contextlib.suppress(OSError), open(self._directory.open_for_reading(self._turn_file + ".end")) as file:
            return self._written_news is None and file.read(64) == self.chapter.head.signature
        return False

    def _take_turn(self) -> bool:
        if self._turn and not self._turn.in_place():
            self._give_up_turn()
        # Thousands of followed logs must not take a descriptor each, and as a rule only their follower sees them.
        if all(rank.from_log for rank in self.chapter.head.ranks):
            return True
        try:
            self._turn = self._turn or locks.acquire(self._directory, self._turn_file, 0)
        except OSError:
            return True  # A sidecar may only have read access.
        return self._turn is not None

    def _give_up_turn(self) -> None:
        if self._turn:
            self._turn.release()
            self._turn = None

    def _is_due(self, task: str, seconds: float) -> bool:
        if is_due := time.monotonic() >= self._due[task]:
            self._due[task] = time.monotonic() + seconds
        return is_due
