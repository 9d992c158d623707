"""Stores steps and named values, once they are plain floats."""

from collections.abc import Callable
from math import inf, isfinite
from typing import NamedTuple

from otel_train import catalog
from otel_train.model import roles
from otel_train.model.limits import MAX_PHASES, MAX_STREAMS, MAX_VALUES
from otel_train.model.nonfinite import extend_streak
from otel_train.model.text import MAX_NAME_LENGTH, as_name
from otel_train.recording.series.drops import LIMIT, Drops
from otel_train.recording.series.histogram import Histogram
from otel_train.recording.series.idle import IdleSteps
from otel_train.recording.series.nonfinite import NonFiniteLosses
from otel_train.recording.series.phase import Phase
from otel_train.recording.series.throughput import Totals
from otel_train.store import journal
from otel_train.store.layout import BUSY, SLOT_SIZE, UNSET
from otel_train.store.writer import RankWriter

# A stride this many times longer than the one before may be a resume, and is believed only if it repeats.
_LEAP = 3.0

_JOURNAL_COUNT, _JOURNAL_ROWS = journal.PLACE.slot, journal.PLACE.rows
_FIRST_ROW, _ROW_BYTES, _write_row = (_JOURNAL_COUNT + 1) * SLOT_SIZE, journal.ROW.size, journal.ROW.pack_into
_STEPS_FOR_A_PEAK = journal.STEPS_FOR_A_PEAK
_COLUMNS = {roles.LOSS: "loss", roles.LEARNING_RATE: "learning_rate", roles.GRADIENT_NORM: "gradient_norm"}


class StepOptions(NamedTuple):
    total_steps: int | None
    warmup_steps: int
    model_parallel_size: int
    flops_per_token: float | None
    peak_flops: float | None
    tokens_per_step: int | None = None


class TrainedStep(NamedTuple):
    number: float
    advance: float
    seconds: float | None
    loss: float | None


class StepRecorder:
    def __init__(self, writer: RankWriter, drops: Drops, options: StepOptions) -> None:
        self._writer = writer
        self._drops = drops
        self._options = options
        self._sharers, self._warmup_steps = options.model_parallel_size, options.warmup_steps
        self.train = Phase(writer, catalog.TRAIN)
        self.phases = {catalog.TRAIN: self.train, catalog.EVAL: Phase(writer, catalog.EVAL)}
        self.step_slot = writer.series(catalog.STEP)
        self.epoch_slot = writer.series(catalog.EPOCH)
        self.learning_rate_slot = writer.series(catalog.LEARNING_RATE)
        self.gradient_norm_slot = writer.series(catalog.GRADIENT_NORM)
        self._nonfinite_gradients = writer.series(catalog.NONFINITE_GRADIENTS)
        self._gradient_streak = writer.series(catalog.NONFINITE_GRADIENT_STREAK)
        self.nonfinite = NonFiniteLosses(writer)
        self.idle = IdleSteps(writer)
        self._durations = Histogram(writer, catalog.STEP_DURATION)
        self._peak_seconds = self.train.windows.add_window()
        self._total_steps: int | None = None  # its slot
        self._is_total_known = False
        self._guess_ends = inf  # the step that proves a guessed total wrong
        self._tokens_per_step = options.tokens_per_step
        self.takes_additions = self._is_automatic = False
        self._additions: int | None = None  # the slot that tells readers so
        self._seconds_per_token_at_peak = 0.0
        self._flops: tuple[float, float] = (0.0, 0.0)  # for each token, and the peak per second
        self._has_mfu = False
        self.learn(total_steps=options.total_steps)

        self.on_trained: Callable[[TrainedStep], None] | None = None
        self.num_steps = 0
        self.loss_sum = 0.0
        self.loss_count = 0
        self._peak_loss = 0.0
        self._evaluated_step: float | None = None
        self.step = self.seconds = self.steps = 0.0
        self._last_stride = self._last_advance = 1.0
        self._last_seconds = 0.0
        self.warmed_up = self.throughput_start = self.totals()

    def phase(self, given: object, default: str) -> Phase:
        if given is None:
            return self.phases[default]
        name = as_name(given)
        if name is None:
            self._drops.add("phase", f"names are text of 1 to {MAX_NAME_LENGTH} characters")
            name = default
        if name not in self.phases:
            if len(self.phases) >= MAX_PHASES:
                self._drops.add("phase", f"a rank has at most {MAX_PHASES}, so further ones count as eval", LIMIT)
                return self.phases[catalog.EVAL]
            self.phases[name] = Phase(self._writer, name)
        return self.phases[name]

    def record_step(
        self,
        phase: Phase,
        now: float,
        seconds: float,
        timed: bool,
        loss: float | None,
        step: float | None,
        epoch: float | None,
        learning_rate: float | None,
        gradient_norm: float | None,
        samples: float | None,
        tokens: float | dict[str, float] | None,
        values: dict[str, float] | None,
    ) -> None:
        """This runs for every step, so it spares itself calls where that costs no clarity."""
        slots, windows = self._writer.slots, phase.windows
        slots[BUSY] = 1.0
        if now >= windows.rolls_at:
            windows.roll(now)
        advance, rated = 1.0, timed
        if phase.training:
            advance = self._move_on(step, seconds, timed)
            rated = timed and self.num_steps > self._warmup_steps
            if epoch is not None and (0.0 <= epoch < inf or self._drop(epoch, "epoch")):
                slots[self.epoch_slot] = epoch
            if self._tokens_per_step and (tokens is None or self._is_automatic):
                tokens = self._tokens_per_step * advance * self._sharers
            if learning_rate is not None:
                slots[self.learning_rate_slot] = learning_rate
            if gradient_norm is not None:
                slots[self.gradient_norm_slot] = gradient_norm
                if isfinite(gradient_norm):
                    slots[self._gradient_streak] = 0.0
                else:
                    self._count_nonfinite_gradients(advance)
            if learning_rate == 0.0 or loss == 0.0 or self.idle.began:
                self.idle.record(self.steps, loss, learning_rate, gradient_norm)
        if loss is not None:
            # An evaluation that comes first, as after a resume, knows the step better than we do.
            at_step = step if not self.num_steps and step is not None and isfinite(step) else self.step
            self._record_loss(phase, loss, at_step, now)
        slots[phase.steps.counter] += 1.0
        if rated:
            slots[phase.steps.window] += advance
            slots[windows.seconds] += seconds
            slots[windows.updates] += 1.0
        own_samples = own_tokens = UNSET
        if samples is not None and (0.0 <= samples < inf or self._drop(samples, "samples")):
            # Ranks that split one model all see the same batch, which a sum over ranks must count once.
            amount, own_samples = phase.samples or phase.add_samples(), samples / self._sharers
            slots[amount.counter] += own_samples
            if rated:
                slots[amount.window] += own_samples
        if isinstance(tokens, float):
            own_tokens = self._record_tokens(phase, "", tokens, rated)
        elif tokens:
            shares = [self._record_tokens(phase, stream, count, rated) for stream, count in tokens.items()]
            own_tokens = sum(share for share in shares if share != UNSET) if set(shares) != {UNSET} else UNSET
        if values:
            self.record_values(phase, values)
        if phase.training:
            _write_row(
                slots,
                _FIRST_ROW + (self.num_steps - 1) % _JOURNAL_ROWS * _ROW_BYTES,
                now,
                self.step,
                seconds if timed else UNSET,
                UNSET if loss is None else loss,
                UNSET if learning_rate is None else learning_rate,
                UNSET if gradient_norm is None else gradient_norm,
                own_samples,
                own_tokens,
            )
            slots[_JOURNAL_COUNT] = self.num_steps
        slots[BUSY] = 0.0

        if phase.training:
            if self.num_steps <= self._warmup_steps:
                self.warmed_up = self.throughput_start = self.totals()
            if self.on_trained:
                self.on_trained(TrainedStep(self.step, advance, seconds if timed else None, loss))

    def record_if_nonfinite(self, loss: float | None, is_new: bool, now: float) -> None:
        """Count the NaN loss of a step that never ended, unless it may be the one that the last step counted."""
        last = self.stored(self.train.loss)
        if loss is not None and not isfinite(loss) and (is_new or last is None or isfinite(last)):
            self._record_loss(self.train, loss, self.step + 1, now)

    def count_gradient_norm(self, norm: float) -> None:
        """Count a norm that has come apart from its step."""
        if isfinite(norm):
            self._writer.slots[self._gradient_streak] = 0.0
        else:
            self._count_nonfinite_gradients(self._last_advance)

    def complete_last_row(self, role: str, number: float) -> None:
        journal.complete_last_row(self._writer.slots, _COLUMNS[role], number)

    def accept_additions(self) -> None:
        self.takes_additions = self._is_automatic = True
        self._additions = self._writer.allocate()
        self._writer.invite_additions(self._additions)

    def refuse_additions(self) -> None:
        if self.takes_additions and self._additions is not None:
            self.guess_total(None)
            self.takes_additions, self._writer.slots[self._additions] = False, 0.0

    def guess_total(self, last_step: float | None, slack: float = 0.0) -> None:
        """Take a total that a progress bar implies, or withdraw it. It also goes once the steps pass it by `slack`."""
        if self.takes_additions and not self._is_total_known and (last_step or self._total_steps is not None):
            self._guess_ends = last_step + slack if last_step else inf
            self._set_total(last_step or UNSET)

    def record_skip(self, overflows: float | None, loss_scale: float | None) -> None:
        self.idle.note_skip(self.steps, overflows, loss_scale)

    def record_result(self, phase: Phase, loss: float | None, values: dict[str, float], now: float) -> None:
        """Record the result of an evaluation whose batches have been counted already."""
        if now >= phase.windows.rolls_at:
            phase.windows.roll(now)
        if loss is not None:
            self._record_loss(phase, loss, self.step, now)
        self.record_values(phase, values)

    def record_values(self, phase: Phase, values: dict[str, float]) -> None:
        for name, value in values.items():
            slot = phase.values.get(name)
            if slot is None:
                if sum(len(known.values) for known in self.phases.values()) >= MAX_VALUES:
                    self._drops.add("a new value", f"a rank has at most {MAX_VALUES} named values", LIMIT)
                    continue
                slot = phase.add_value(name)
            self._writer.slots[slot] = value

    def reset_throughput(self, seconds_into_step: float) -> None:
        self.throughput_start = self.totals()._replace(seconds=self.seconds + seconds_into_step)

    def totals(self) -> Totals:
        train = self.train
        tokens = {name: train.counted(amount) for name, amount in train.streams.items()}
        return Totals(self.seconds, self.steps, train.counted(train.samples), tokens)

    def stored(self, slot: int) -> float | None:
        value = self._writer.slots[slot]
        return None if value == UNSET else value

    def learn(
        self, *, total_steps: float | None = None, flops_per_token: float | None = None, peak_flops: float | None = None
    ) -> None:
        """Take figures that a framework or the device tells later. The user's own figures come first."""
        given = self._options
        flops_per_token, peak_flops = given.flops_per_token or flops_per_token, given.peak_flops or peak_flops
        if peak_flops == inf and self._has_mfu:
            peak_flops = None  # a series cannot be withdrawn, and would fall to 0
        self._flops = flops_per_token or self._flops[0], peak_flops or self._flops[1]
        self._seconds_per_token_at_peak = self._flops[0] / self._flops[1] if self._flops[1] else 0.0
        if total_steps:
            self._is_total_known, self._guess_ends = True, inf
            self._set_total(given.total_steps or total_steps)

    def _set_total(self, total: float) -> None:
        writer = self._writer
        if self._total_steps is None:
            self._total_steps = writer.allocate(initial=total)
            ends = (self.step_slot, self._total_steps)
            writer.derive(catalog.PROGRESS, None, "ratio", *ends)
            writer.derive(catalog.ETA, None, "eta", *ends, *self.train.windows.rate_slots(self.train.steps.window))
        writer.slots[self._total_steps] = float(total)

    def _move_on(self, step: float | None, seconds: float, timed: bool) -> float:
        """Set the step number. Returns how many steps' work this call stands for."""
        if step is None or not (0.0 <= step < inf or self._drop(step, "step")):
            step = self.step + 1.0
        stride = step - self.step
        leapt = stride > _LEAP * self._last_stride
        if not self.num_steps or stride < 0:
            # The first step may be a resume, and step numbers go back after a rollback or with each epoch.
            advance = self._last_advance
        elif leapt and self._last_seconds:
            # As much as the pace so far explains, which leaves the rate as it was.
            advance = min(stride, self._last_advance * max(seconds / self._last_seconds, 1.0))
        else:
            advance = self._last_advance if leapt else stride
        if stride > 0:
            self._last_stride, self._last_advance, self._last_seconds = stride, advance, seconds
        self._writer.slots[self.step_slot] = self.step = step
        if step > self._guess_ends:
            self.guess_total(None)
        if timed and not (leapt and self.num_steps):
            self._durations.observe(seconds / advance if advance > 1.0 else seconds)
        self.num_steps += 1
        self.seconds += seconds
        self.steps += advance
        return advance

    def _count_nonfinite_gradients(self, advance: float) -> None:
        slots = self._writer.slots
        slots[self._nonfinite_gradients] += 1.0
        slots[self._gradient_streak] = extend_streak(slots[self._gradient_streak], advance)

    def _record_loss(self, phase: Phase, loss: float, step: float, now: float) -> None:
        slots = self._writer.slots
        slots[phase.loss] = loss
        if not phase.training and phase.name == catalog.EVAL:
            journal.write_loss(slots, journal.EVALUATIONS, step != self._evaluated_step, now, step, loss)
            self._evaluated_step = step
        if isfinite(loss):
            slots[phase.loss_sum] += loss
            slots[phase.loss_count] += 1.0
            if loss > slots[phase.loss_max]:
                slots[phase.loss_max] = loss
            if phase.training:
                is_new = not self.loss_count % _STEPS_FOR_A_PEAK
                if is_new or loss > self._peak_loss:
                    journal.write_loss(slots, journal.PEAKS, is_new, now, step, loss)
                    self._peak_loss = loss
                self.loss_sum += loss
                self.loss_count += 1
        else:
            self.nonfinite.record(phase.name, loss, step, self.loss_count, now)
            slots[phase.nonfinite_losses] += 1.0

    def _record_tokens(self, phase: Phase, stream: str, count: float, rated: bool) -> float:
        """Returns this rank's share of the tokens, or UNSET if they had to be dropped."""
        if not (0.0 <= count < inf or self._drop(count, "tokens")):
            return UNSET
        amount = phase.streams.get(stream)
        if amount is None:
            if sum(len(known.streams) for known in self.phases.values()) >= MAX_STREAMS:
                self._drops.add("a new stream", f"a rank has at most {MAX_STREAMS} token streams", LIMIT)
                return UNSET
            amount = phase.add_stream(stream)
        slots, share = self._writer.slots, count / self._sharers
        slots[amount.counter] += share
        if rated:
            slots[amount.window] += share
            if self._seconds_per_token_at_peak and phase.training:
                slots[self._peak_seconds] += share * self._seconds_per_token_at_peak
                if not self._has_mfu:
                    self._has_mfu = True
                    self._writer.derive(catalog.MFU, None, "rate", *phase.windows.rate_slots(self._peak_seconds))
        return share

    def _drop(self, number: float, what: str) -> bool:
        self._drops.add(what, f"{number} is not a count")
        return False
