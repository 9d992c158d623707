"""What the callbacks for Trainer, Lightning and Keras share. Their run begins with training, when the rank is known."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from otel_train import catalog
from otel_train.integrations import deepspeed
from otel_train.integrations.adapter import Harmless, check_run
from otel_train.integrations.ambient import ambient
from otel_train.integrations.pytorch import hooks
from otel_train.integrations.pytorch.stages import leave_stage
from otel_train.integrations.pytorch.updates import end_harmless_zero_rate
from otel_train.recording.process import registry
from otel_train.recording.process.wrapping import wrap
from otel_train.recording.run import Run, session_of

if TYPE_CHECKING:
    from typing_extensions import Self

# What a script does after training is unknown, so it gets a stage, and a stall limit, of its own.
FINISHING = "finishing"


class LoopAdapter(Harmless):
    def __init__(self, run: Run | None = None, **options: Any) -> None:
        """Records into `run`, which the caller ends, or else into one with `Run`'s `options`."""
        Harmless.__init__(self)
        check_run(run, options)
        self.run = run
        self._is_automatic = False
        self._options = options if run is None else None
        self._owns_run = False
        self._aside: AbstractContextManager[None] | None = None
        self._has_trained = False

    @classmethod
    def unless_among(cls, callbacks: Iterable[object]) -> Self | None:
        """Make the launcher's callback, unless the script has its own. It records only into the launcher's run."""
        if any(isinstance(known, cls) for known in callbacks):
            return None
        callback = cls()
        callback._is_automatic = True
        return callback

    @property
    def _open_run(self) -> Run | None:
        return self.run if self.run and session_of(self.run).is_open else None

    def _begin(self, total_steps: float | None, model: Any = None, *, with_hooks: bool) -> None:
        if self._options is not None and not (self._owns_run and self._open_run):
            earlier, self.run = self.run, None if self._options else self._launchers_run(model if with_hooks else None)
            self._has_trained &= self.run is earlier or self._owns_run
            self._owns_run = not self.run and not self._is_automatic
            if self._owns_run:
                self.run = Run(**{**self._options, **({"run_id": earlier.summary()["run_id"]} if earlier else {})})
        if run := self._open_run:
            session_of(run).refuse_additions()
            if total_steps is not None and 0 < total_steps < float("inf"):
                session_of(run).learn(total_steps=total_steps)
            if self._has_trained or session_of(run).stage == FINISHING:
                run.stage(catalog.TRAINING)
            self._has_trained = True
            if with_hooks:
                self._take_over_hooks(run)

    def _launchers_run(self, model: Any) -> Run | None:
        """Return the launcher's run. Each trial or fold has a new torch model, and so a run of its own."""
        with self._harmless():
            if model is not None:
                return hooks.observer().run_for(model.parameters())
        return ambient.start()

    def _take_over_hooks(self, run: Run) -> None:
        """Have the hooks in torch gather figures for this callback, and count no steps themselves."""
        with self._harmless():
            registry.undo_with_last_run(registry.TORCH)
            hooks.install()
            deepspeed.take_figures()  # An earlier training may have left some.
            hooks.observer().drive(run)

    def _end(self, error: BaseException | None, *, with_hooks: bool) -> None:
        self._leave()
        with self._harmless():
            if with_hooks and hooks.observer().driven is self.run:
                if error:
                    deepspeed.count_unfinished_step()
                    hooks.observer().before_end(None)
                hooks.observer().release()
        if run := self._open_run:
            if self._owns_run:
                run.__exit__(type(error) if error else None, error, None)
            elif not error and self._options is not None:
                run.stage(FINISHING)

    def _enter(self, stage: str) -> None:
        if (run := self._open_run) and session_of(run).stage != stage:
            self._leave()
            self._aside = run.stage(stage)

    def _leave(self) -> None:
        aside, self._aside = self._aside, None
        if aside:
            aside.__exit__(None, None, None)

    def _examine_rates(self, optimizers: Iterable[Any]) -> None:
        """End a streak of rates of 0 if some optimizer trains after all. The hooks that do so may be disabled."""
        if (run := self._open_run) and session_of(run).idle.began:
            for optimizer in optimizers:
                end_harmless_zero_rate(session_of(run), optimizer)

    def _record_evaluation(
        self, figures: Mapping[str, Any], prefixes: tuple[str, ...], phase: str = catalog.EVAL
    ) -> None:
        named = {_without(prefixes, name): figure for name, figure in figures.items() if is_number(figure)}
        if named and (run := self._open_run):
            session_of(run).record_evaluation(named.pop("loss", None), named, phase)


def listen_to_saves(patch: str, trainer: Any, method: str) -> None:
    """Make the trainer's method a stage, since no callback hears that a checkpoint has raised."""

    def before_saving(*_: Any) -> AbstractContextManager[None] | None:
        run = hooks.observer().driven
        return run.stage(catalog.CHECKPOINTING) if run else None

    if owner := next((kind for kind in reversed(type(trainer).__mro__) if method in vars(kind)), None):
        registry.undo_with_last_run(patch)
        wrap(patch, owner, method, before_saving, leave_stage)


def is_number(figure: Any) -> bool:
    return isinstance(figure, (int, float)) or getattr(figure, "shape", None) in ((), (1,))


def _without(prefixes: tuple[str, ...], name: str) -> str:
    return next((name.removeprefix(prefix) for prefix in prefixes if name.startswith(prefix)), name)
