"""`Session`: all that can be recorded of one rank. `Run` is its public face, and the integrations use it directly."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from types import TracebackType
from typing import TYPE_CHECKING, Any

from otel_train import catalog
from otel_train.model.endings import ending_of, only_steers
from otel_train.model.text import MAX_NAME_LENGTH, as_name
from otel_train.recording.batches import Batch, Batches
from otel_train.recording.life import Life
from otel_train.recording.nan_origin.watch import OriginWatch
from otel_train.recording.options import RunOptions
from otel_train.recording.saves import Save, Saves
from otel_train.recording.series.sections import BATCHES, Mark
from otel_train.recording.series.stages import Interrupted
from otel_train.recording.series.summary import summarise
from otel_train.recording.tensors import pinned
from otel_train.store.clock import Clock

if TYPE_CHECKING:
    from otel_train.model.sources import Figure
    from otel_train.recording.series.logged import LoggedFigures

_STEP_FIGURES = ("loss", "step", "epoch", "lr", "grad_norm", "samples", "tokens")


class Session:
    """Nothing here raises into training, except NonFiniteLossError on request, and nothing waits for a device."""

    def __init__(self, options: RunOptions, clock: Clock) -> None:
        own = weakref.ref(self)
        self.life = Life(options, clock, is_dropped=lambda: own() is None)
        self.series = self.life.series
        self._monotonic = clock.monotonic
        evidence = self.life.evidence
        self.idle = self.series.steps.idle
        self.idle.on_loss_scale = lambda scale: evidence.note(loss_scale=scale)
        self.origins = OriginWatch(self.series.steps, evidence, self.life.warnings, clock)
        self.saves = Saves(evidence, options.identity.key.rank, clock.wall)
        if options.print_every:
            from otel_train.recording.series.progress_line import ProgressLine

            line = ProgressLine(options.print_every, options.identity.key.rank, self.series.steps, self.life.probes)
            self.series.steps.on_trained = line.add

    @property
    def is_open(self) -> bool:
        return self.life.is_open

    @property
    def stage(self) -> str:
        return self.series.timeline.current.name

    @property
    def has_trained(self) -> bool:
        return self.series.timeline.has_trained

    @property
    def takes_additions(self) -> bool:
        return self.life.is_open and self.series.steps.takes_additions

    @functools.cached_property
    def logged(self) -> LoggedFigures:
        from otel_train.recording.series.logged import LoggedFigures

        return LoggedFigures(self.series.writer, self.series.steps)

    def accept_additions(self) -> None:
        """Let loggers and the job's output add what the hooks lack. This is for a run that the script has not made."""
        self._safely(lambda _: self.series.steps.accept_additions())

    def refuse_additions(self) -> None:
        """Take nothing more from loggers and output, since a framework's callback tells everything."""
        self._safely(lambda _: self.series.steps.refuse_additions())

    def add_logged(self, figures: Mapping[Figure, Any]) -> None:
        """Record those of a logger's figures that the rank lacks."""
        pending = self.series.pending

        def convert() -> list[Any]:
            numbers = (pending.required_number(raw, "a logged value") for raw in figures.values())
            return [{position: number for position, number in enumerate(numbers) if number is not None}]

        self._safely(lambda now, numbers: pending.submit(self.logged.record, now, list(figures), numbers), convert)

    def after_steps(self, action: Callable[..., None], *arguments: Any) -> None:
        """Call `action` under the rank's lock, once the steps so far have arrived from their device."""
        self._safely(lambda _: self.series.pending.submit(action, *arguments))

    def step(self, figures: tuple[Any, ...], values: Any, phase: Any) -> None:
        """Record one finished step. `figures` are its loss, step, epoch, lr, grad_norm, samples and tokens."""
        life, series = self.life, self.series
        if not life.is_open:
            life.warnings.once("step() is ignored: this Run is closed, or belongs to the parent process.")
            return
        pending, timeline = series.pending, series.timeline
        try:
            if (now := self._monotonic()) >= life.next_check:
                life.run_periodic_checks(now, is_step=True)
            if pinned.cells.unsettled:
                pinned.cells.settle()
            tokens = figures[-1]
            if tokens is not None and type(tokens) is not int and isinstance(tokens, Mapping):
                numbers = [*pending.numbers(figures[:-1], _STEP_FIGURES), pending.named_numbers(tokens, "tokens")]
            else:
                numbers = pending.numbers(figures, _STEP_FIGURES)
            # Only a tensor has a graph. A number minus itself is 0 unless it is NaN or infinite.
            if (loss := numbers[0]) is not figures[0] and (type(loss) is not float or loss - loss):
                self.origins.look_at(figures[0])
            values = None if values is None else pending.named_numbers(values, "values")
            with series.lock:
                now = self._monotonic()
                life.step_calls += 1
                life.training_thread = threading.get_ident()
                own_phase = series.steps.phase(phase, timeline.current.default_phase)
                seconds, timed = timeline.step(own_phase.windows, own_phase.training, now)
                pending.submit(series.steps.record_step, own_phase, now, seconds, timed, *numbers, values)
            # This comes last, so that no failure in the timing of sections can cost the step.
            if series.sections.group is not None:
                series.sections.end_step(seconds if timed and own_phase.training else None)
        except Exception as error:
            life.warnings.unexpected(error)
        if series.steps.nonfinite.unreported:
            self._raise_if_nonfinite()

    def log(self, values: Any, phase: Any) -> None:
        series = self.series

        def record(_: float, numbers: object) -> None:
            own_phase = series.steps.phase(phase, series.timeline.current.default_phase)
            series.pending.submit(series.steps.record_values, own_phase, numbers)

        self._safely(record, lambda: [series.pending.named_numbers(values, "values")])

    def record_evaluation(self, loss: Any, values: Mapping[str, Any], phase: str = catalog.EVAL) -> None:
        """Record the result of an evaluation whose batches have been counted already."""
        pending, steps = self.series.pending, self.series.steps

        def record(now: float, *figures: object) -> None:
            pending.submit(steps.record_result, steps.phase(phase, catalog.EVAL), *figures, now)

        self._safely(record, lambda: [pending.number(loss, "loss"), pending.named_numbers(values, "values")])
        self._raise_if_nonfinite()

    def record_unfinished_step(self, loss: Any, *, is_new: bool) -> None:
        """Count the NaN loss of a step that the script left before its update.

        Unless `is_new`, the loss may be that of the last recorded step, and is skipped if that counted it already.
        """
        pending, record = self.series.pending, self.series.steps.record_if_nonfinite
        if self.life.is_open:
            self.origins.look_at(loss)
        self._safely(lambda now, one: pending.submit(record, one, is_new, now), lambda: [pending.number(loss, "loss")])

    def note_skipped_update(self, overflows: Any, loss_scale: Any = None) -> None:
        """Mark the next step as one that changed no weight, unless `overflows` is 0. Both may be tensors."""
        pending, record = self.series.pending, self.series.steps.record_skip
        if self.life.is_open:
            numbers = pending.numbers((overflows, loss_scale), ("the scaler's overflows", "the loss scale"))
            if numbers[0] != 0.0:
                with self.series.lock:
                    pending.submit(record, *numbers)

    def end_idle_steps(self, reason: str, only_if: Any = True) -> None:
        """End a streak that has turned out to be harmless. `only_if` may be a tensor."""
        pending = self.series.pending

        def end(is_harmless: float | None) -> None:
            if is_harmless:
                self.idle.end(reason)

        self._safely(lambda _, one: pending.submit(end, one), lambda: [pending.number(only_if, "gradients")])

    def record_untrained_batches(self, in_a_row: int) -> None:
        self._safely(lambda _: self.idle.show(catalog.UNTRAINED_BATCH, in_a_row))

    def begin_save(self, state: Any, target: Any, *, is_stage: bool) -> AbstractContextManager[None]:
        """Watch a save whose content and file are known. One on a thread of its own is no stage."""
        save = Save(self.saves.failures, self.stage == catalog.CHECKPOINTING, state, target)
        scope = self.enter_stage(catalog.CHECKPOINTING) if is_stage else _StageScope(self)
        scope.save = save
        return scope

    def enter_stage(self, name: Any) -> _StageScope:
        """Set the stage. Used with `with`, the stage before comes back at the end of the block."""
        scope = _StageScope(self)

        def enter(now: float) -> None:
            if valid_name := as_name(name):
                if valid_name == catalog.CHECKPOINTING:
                    scope.save = Save(self.saves.failures, self.stage == valid_name)
                scope.interrupted = self.series.stages.way_back()
                self.series.stages.enter(valid_name, scope.interrupted, now)
            else:
                self.series.drops.add("a stage", f"names are text of 1 to {MAX_NAME_LENGTH} characters")

        try:
            self._safely(enter)
        except BaseException as error:
            # A signal handler has raised, so nobody gets the scope with which to leave the stage.
            scope.__exit__(type(error), error, None)
            raise
        return scope

    def record_progress(self, completed: Any, total: Any) -> None:
        series, pending = self.series, self.series.pending

        def record(now: float, *figures: object) -> None:
            series.timeline.note_progress(now)
            pending.submit(series.progress.record, now, *figures)

        self._safely(record, lambda: [pending.required_number(completed, "completed"), pending.number(total, "total")])

    def note_activity(self) -> None:
        """Show that the rank is not stalled, although it has no step and no progress to tell."""
        self._safely(self.series.timeline.note_progress)

    def note_data_request(self) -> None:
        """End start-up, as the first step begins with the request for its batch."""
        self._safely(self.series.timeline.note_data_request)

    def record_data_wait(self, seconds: float) -> None:
        with self.series.lock:
            self.series.record_data_wait(seconds)

    def timed_batches(self, loader: Iterable[Batch]) -> Batches[Batch]:
        life, sections = self.life, self.series.sections

        def on_request() -> Mark | None:
            return sections.start() if life.is_open and threading.get_ident() == life.training_thread else None

        def on_batch(request: Mark | None, seconds: float) -> None:
            sections.stop(BATCHES, request)
            self._safely(lambda _: self.series.record_data_wait(seconds))

        return Batches(loader, self._monotonic, self.note_data_request, on_request, on_batch)

    def learn(self, *, total_steps: float | None = None, flops_per_token: float | None = None) -> None:
        """Take figures that a framework knows only once training begins."""
        self.life.learn(total_steps=total_steps, flops_per_token=flops_per_token)

    def set_training_thread(self, thread: int) -> None:
        """Name the thread whose stack shows a hang, where the steps are recorded by another."""
        self.life.training_thread = thread

    def reset_throughput(self) -> None:
        series = self.series

        def reset(now: float) -> None:
            seconds_into_step = series.timeline.seconds_into_step(series.steps.train.windows, now)
            series.pending.submit(series.steps.reset_throughput, seconds_into_step)

        self._safely(reset)

    def summary(self) -> dict[str, Any]:
        life = self.life
        # From another thread, asking after a transfer could abort a CUDA graph capture on the training thread.
        if life.is_open and threading.get_ident() == life.training_thread:
            pinned.cells.settle()
        with self.series.lock:
            now = self._monotonic() if life.is_open else None
            return summarise(self.series, life.probes, life.world_size, life.ending, now)

    def close(self, error: BaseException | None) -> None:
        """End the rank, with the exception that ends it if there is one."""
        # A generator is closed, and a task cancelled, also because of an error elsewhere that will end the process.
        is_provisional = isinstance(error, GeneratorExit) or type(error).__name__ == "CancelledError"
        # An exception that prunes a trial is no failure, unless nobody catches it.
        if only_steers(error):
            error, is_provisional = None, True
        if nonfinite := self.life.close(ending_of(error), is_provisional=is_provisional):
            raise nonfinite

    def close_for_user_run(self) -> None:
        self.life.close_for_user_run()

    def _raise_if_nonfinite(self) -> None:
        if nonfinite := self.life.take_nonfinite_error():
            raise nonfinite

    def _safely(self, record: Callable[..., None], convert: Callable[[], list[Any]] = list) -> None:
        """Call `convert` without the rank's lock. Then, holding it, call `record` with the time and those values."""
        life = self.life
        if not life.is_open:
            return
        try:
            if threading.get_ident() == life.training_thread:
                if (now := self._monotonic()) >= life.next_check:
                    life.run_periodic_checks(now)
                pinned.cells.settle()
            figures = convert()
            with self.series.lock:
                record(self._monotonic(), *figures)
                self.series.pending.apply_arrived()
        except Exception as error:
            life.warnings.unexpected(error)


class _StageScope(AbstractContextManager[None]):
    def __init__(self, session: Session) -> None:
        self._session = session
        self.interrupted: Interrupted | None = None
        self.save: Save | None = None

    def __enter__(self) -> None:
        return None

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        session, succeeded = self._session, error is None
        save, self.save = self.save, None
        if save and session.is_open:
            try:
                # This asks the file system, which may be slow, so it is done without the rank's lock.
                succeeded = session.saves.end(save, error)
            except Exception as ours:
                session.life.warnings.unexpected(ours)
        if interrupted := self.interrupted:
            session._safely(lambda now: session.series.stages.resume(interrupted, now, succeeded=succeeded))
