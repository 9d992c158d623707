"""Extends one rank's curves from each of its snapshots."""

from __future__ import annotations

import math

from otel_train import catalog
from otel_train.records import format
from otel_train.records.format import Point
from otel_train.records.thinning import Curve, Spans
from otel_train.store.journal import PLACE
from otel_train.store.snapshot import Snapshot
from otel_train.store.view import RankView

LATEST_STEPS, _LATEST_READINGS = 256, 16
MAX_VALUES = 32
_OF_EACH_STEP = (format.LOSS, format.LEARNING_RATE, format.GRADIENT_NORM)
_RATES = (format.TOKEN_RATE, format.SAMPLE_RATE, format.STEP_RATE)
# The lines break where a step takes this long, and this many times as long as the one before.
_PAUSE_SECONDS, _PAUSE_STEPS = 4.0, 10
_MEMORY_SECONDS = 1.0


class RankCurves:
    def __init__(self, spans: Spans) -> None:
        self.curves: dict[str, Curve] = {}
        self.journal_seconds = math.inf  # how long a step stays in the rank's journal, at the present pace
        self.printed_revision = 0
        self._spans = spans
        self._last: RankView | None = None
        self._rows_read = self._evaluations_read = 0
        self._nonfinite_read = 0.0
        self._last_step_time: float | None = None
        self._last_step_seconds = math.inf
        self._last_memory_time = -math.inf

    def extend(self, snapshot: Snapshot, rank: RankView, values: dict[str, int]) -> None:
        """Add what is new in the snapshot. `values` says which of the node's ranks keeps each named value."""
        last = self._last
        if last and (last.restarts, last.counting_since) != (rank.restarts, rank.counting_since):
            self.keep_latest()
            for curve in self.curves.values():
                curve.interrupt()
            self._rows_read = self._evaluations_read = 0
            last = self._last_step_time = None
        has_stepped = self._read_logged_step(rank, last) if rank.from_log else self._read_steps(snapshot, rank, last)
        step, stepped_at = rank.progress.step, self._last_step_time
        if has_stepped and stepped_at:
            rates = rank.last_rates
            for name, rate in zip(_RATES, (rates.tokens, rates.samples, rates.steps), strict=True):
                self._add(name, stepped_at, step, rate)
        now = rank.read_at if rank.state == catalog.RUNNING else rank.heartbeat
        evaluated = self._read_evaluations(snapshot, rank, now)
        self._read_values(snapshot, values, Point(stepped_at or now, step, None), evaluated)
        self._add_if_changed(format.NONFINITE_LOSSES, now, step, rank.nonfinite.losses)
        if now - self._last_memory_time >= _MEMORY_SECONDS:
            self._last_memory_time = now
            allocated = [gpu.allocated for gpu in rank.gpus if gpu.allocated is not None]
            self._add(format.GPU_MEMORY, now, step, max(allocated, default=None))
            self._add(format.HOST_MEMORY, now, step, rank.host_memory.resident)
        self._last, self.printed_revision = rank, snapshot.printed_revision

    def keep_latest(self) -> None:
        for curve in self.curves.values():
            curve.keep_latest()

    def _read_steps(self, snapshot: Snapshot, rank: RankView, last: RankView | None) -> bool:
        rows = snapshot.journal(self._rows_read)
        has_missed_some = snapshot.journal_length - self._rows_read > len(rows)
        self._rows_read = snapshot.journal_length
        if rows and has_missed_some:
            for peak in snapshot.peaks():
                if (self._last_step_time or 0.0) < peak.time < rows[0].time:
                    self._add(format.LOSS, peak.time, peak.step, peak.loss)
        nonfinite = snapshot.value(catalog.NONFINITE_LOSSES, phase=catalog.TRAIN) or 0.0
        unseen, self._nonfinite_read = nonfinite - self._nonfinite_read, nonfinite
        for row in rows:
            unseen -= row.loss is not None and not math.isfinite(row.loss)
            self._add_step(row.time, row.step, row.loss, row.learning_rate, row.gradient_norm)
        # A NaN has no row if the journal has wrapped, or if the script left the step before its update.
        if unseen > 0 and (time := rank.nonfinite.last_time) and time >= (rank.started or 0.0):
            self._add(format.LOSS, time, rank.nonfinite.last_step, math.nan)
        if len(rows) > 1:
            self.journal_seconds = (rows[-1].time - rows[0].time) / (len(rows) - 1) * PLACE.rows
        elif not last or rank.read_at - (self._last_step_time or 0.0) > 1.0:
            self.journal_seconds = math.inf
        return bool(rows)

    def _read_logged_step(self, rank: RankView, last: RankView | None) -> bool:
        """Add the latest step of a log, which has no journal of earlier ones. Returns whether the step is new."""
        time, step = rank.progress.last_time, rank.progress.step
        if not time or step is None or (last and last.progress.step == step):
            return False
        if last and (rank.nonfinite.losses or 0) > (last.nonfinite.losses or 0) and rank.nonfinite.last_step != step:
            self._add(format.LOSS, min(rank.nonfinite.last_time or time, time), rank.nonfinite.last_step, math.nan)
        # The largest recent loss shows the height of a spike between two looks, but not its step.
        highest, before = rank.loss.maximum, last.loss.maximum if last else None
        if highest is not None and before is not None and before < highest != rank.loss.last:
            self._add(format.LOSS, time - 0.001, None, highest)
        self._add_step(time, step, rank.loss.last, rank.learning_rate, rank.gradient_norm)
        return True

    def _add_step(self, time: float, step: float, loss: float | None, rate: float | None, norm: float | None) -> None:
        if self._last_step_time is not None:
            seconds = time - self._last_step_time
            if seconds > _PAUSE_SECONDS and seconds > _PAUSE_STEPS * self._last_step_seconds:
                self._note_pause(time, seconds)
            self._last_step_seconds = seconds
        self._last_step_time = time
        if loss is not None and not math.isfinite(loss):
            self._keep_lead_up()
        self._add(format.LOSS, time, step, loss)
        self._add(format.LEARNING_RATE, time, step, rate)
        self._add(format.GRADIENT_NORM, time, step, norm)

    def _note_pause(self, time: float, seconds: float) -> None:
        for name in (*_OF_EACH_STEP, *_RATES):
            # A pause that is much shorter than a span would not show in a chart of the run.
            if (curve := self.curves.get(name)) is not None and seconds > self._spans.at(time) / 10:
                curve.interrupt()

    def _keep_lead_up(self) -> None:
        """Keep the steps before a first NaN in full. Quick ones would be gone by the time of its finding."""
        curve = self.curves.get(format.LOSS)
        if curve is not None and math.isfinite(curve.latest[-1].value or 0.0):
            self.keep_latest()

    def _read_evaluations(self, snapshot: Snapshot, rank: RankView, now: float) -> Point | None:
        """Return when the latest evaluation was, or None while it is under way and its figures still change."""
        is_under_way = rank.state == catalog.RUNNING and rank.stage == catalog.EVALUATING
        latest = Point(now, rank.progress.step, None)
        rows = snapshot.evaluations()
        if rank.from_log:
            self._add_if_changed(format.EVAL_LOSS, now, latest.step, rank.eval_loss.last)
        elif rows:
            unread = rows[max(len(rows) - (snapshot.evaluation_count - self._evaluations_read), 0) :]
            for row in unread[: len(unread) - is_under_way]:
                self._add_if_changed(format.EVAL_LOSS, row.time, row.step, row.loss, is_new_at_each_step=True)
            self._evaluations_read = snapshot.evaluation_count - 1
            latest = Point(rows[-1].time, rows[-1].step, None)
        return None if is_under_way else latest

    def _read_values(
        self, snapshot: Snapshot, keepers: dict[str, int], stepped: Point, evaluated: Point | None
    ) -> None:
        for (metric, labels), value in snapshot.samples.items():
            if metric == catalog.VALUE.name and isinstance(value, float):
                phase = dict(labels).get("phase", "")
                name = f"{format.VALUE_PREFIX}{phase}:{dict(labels).get('name', '')}"
                number, moment = snapshot.attempt.key.rank, evaluated if phase == catalog.EVAL else stepped
                has_room = name in keepers or len(keepers) < MAX_VALUES
                if moment and has_room and keepers.setdefault(name, number) == number:
                    self._add_if_changed(name, moment.time, moment.step, value)

    def _add_if_changed(
        self, name: str, time: float, step: float | None, value: float | None, *, is_new_at_each_step: bool = False
    ) -> None:
        curve = self.curves.get(name)
        last = curve.latest[-1] if curve is not None else None
        # `repr` makes one NaN equal to another.
        if not last or repr(last.value) != repr(value) or (is_new_at_each_step and last.step != step):
            self._add(name, time, step, value)

    def _add(self, name: str, time: float, step: float | None, value: float | None) -> None:
        if value is None:
            return
        curve = self.curves.get(name)
        if curve is None:
            latest = LATEST_STEPS if name in _OF_EACH_STEP else _LATEST_READINGS
            has_spikes = name in (format.LOSS, format.GRADIENT_NORM)
            curve = self.curves[name] = Curve(self._spans, latest, has_spikes=has_spikes)
        curve.add(Point(time, step, value))
