"""Reads the job's output: whole while that is the only source, and within a budget once the job has ranks."""

from __future__ import annotations

import time

from otel_train.launcher.backlog import KEPT_WHOLE, Backlog, Budget, Piece
from otel_train.launcher.output import Output
from otel_train.launcher.parser import ERRORS, OutputParser
from otel_train.launcher.ranks import LaunchedRanks
from otel_train.launcher.relay import CHUNK, TICK_SECONDS
from otel_train.launcher.supplement import Supplement
from otel_train.launcher.transcript import Transcript
from otel_train.logs.formats.custom import CustomFormat
from otel_train.logs.record import Record


class Reading:
    def __init__(
        self, output: Output, ranks: LaunchedRanks, transcript: Transcript | None, formats: tuple[CustomFormat, ...]
    ) -> None:
        self.transcript = transcript
        self._output = output
        self._ranks = ranks
        self._parser = OutputParser(formats, self._add)
        self._supplement = Supplement(ranks)
        self._budget = Budget()
        self._backlog = Backlog(self._budget)
        self._caught_up_at = time.time()
        self._written = (self._caught_up_at, self._caught_up_at)
        self._after_gap: set[int] = set()

    def read(self) -> None:
        """Read the next pieces, or wait a moment for them."""
        if not self.transcript and self._budget.left() <= 0:
            self._after_gap.update(self._output.skip_all_but(KEPT_WHOLE - CHUNK))
        began = time.time()
        pieces = self._output.read()
        written = self._caught_up_at, time.time()
        if not self._output.is_behind:
            self._caught_up_at = began
        if self.transcript:
            for stream, data in pieces:
                self._parse(Piece(stream, data, written))
            if ERRORS not in dict(pieces) and not self._output.is_behind:
                self.transcript.release_errors()
        else:
            for stream, data in pieces:
                self._backlog.add(Piece(stream, data, written, stream in self._after_gap))
                self._after_gap.discard(stream)
            for piece in self._backlog.take():
                self._parse(piece)
        if self._ranks.are_known and (self.transcript or self._budget.left() > 0):
            self._supplement.publish()
        if pieces and not self.transcript and not self._output.is_behind and not self._output.is_finishing:
            # Without this, each line that the job prints would wake us.
            time.sleep(TICK_SECONDS)

    def finish(self) -> None:
        """Take in all that is left, since a job often prints its result last."""
        for piece in self._backlog.take(everything=True):
            self._parse(piece)
        self._supplement.publish(is_last=True)

    def _parse(self, piece: Piece) -> None:
        self._written = piece.written
        if piece.follows_gap:
            self._parser.drop_unfinished_line(piece.stream)
        self._parser.feed(piece.stream, piece.data)
        self._supplement.add_heading(self._parser.heading, piece.written)

    def _add(self, stream: int, record: Record) -> None:
        self._supplement.add(record, self._written, self._parser.heading)
        if self.transcript:
            self.transcript.add(stream, record)
