"""`Run`: the recording interface of one rank."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, SupportsFloat

from otel_train import settings
from otel_train.recording import options
from otel_train.recording.batches import Batch, Batches
from otel_train.recording.identity.identify import identify
from otel_train.recording.options import RunOptions
from otel_train.recording.process import exits
from otel_train.recording.series.steps import StepOptions
from otel_train.recording.session import Session
from otel_train.store.clock import SYSTEM_CLOCK
from otel_train.store.directory import StateDirectory

if TYPE_CHECKING:
    from typing_extensions import Self

Number = SupportsFloat


class Run:
    """Records one rank of a training job.

    A bad argument raises ValueError here. From then on nothing raises into training, except
    NonFiniteLossError on request, and nothing waits for a device except `close()`.

    Args:
        name: A name for people. By default `OTEL_TRAIN_RUN`, else the job's name, else the script's.
        run_id: Keeps two jobs of one name apart. By default `OTEL_TRAIN_RUN_ID`, else the job's id.
        rank: By default the launcher's.
        total_steps: The number of the last step, for progress and ETA. By default `OTEL_TRAIN_TOTAL_STEPS`.
        rate_warmup_steps: How many training steps at the start are left out of rates.
        print_every: Log a progress line every so many steps. 0 logs none.
        on_nonfinite: With "raise", a NaN or infinite loss is recorded and then raised.
        labels: More labels for `training_rank_info`.
        directory: The state directory. By default `OTEL_TRAIN_DIR`, else one in memory.
        serve: Whether to start an exporter if nobody serves. By default yes, unless `OTEL_TRAIN_SERVE=0`.
        model_parallel_size: How many ranks see the same batch. Tokens and samples are divided by it.
        flops_per_token: FLOPs of the whole model for one token, forward and backward.
        peak_flops: Peak FLOPs per second of this rank's device, for MFU. By default from a table of GPUs.
    """

    _clock = SYSTEM_CLOCK

    def __init__(
        self,
        name: str | None = None,
        *,
        run_id: str | None = None,
        rank: int | None = None,
        total_steps: int | None = None,
        rate_warmup_steps: int = 2,
        print_every: int = 0,
        on_nonfinite: Literal["record", "raise"] = "record",
        labels: Mapping[str, str | float] | None = None,
        directory: str | os.PathLike[str] | None = None,
        serve: bool | None = None,
        model_parallel_size: int = 1,
        flops_per_token: float | None = None,
        peak_flops: float | None = None,
    ) -> None:
        identity = identify(
            options.optional_text("name", name),
            options.optional_text("run_id", run_id),
            options.optional_integer("rank", rank, 0),
        )
        step_options = StepOptions(
            options.optional_integer("total_steps", total_steps, 1)
            or options.count_in_variable(settings.TOTAL_STEPS_VARIABLE),
            options.integer("rate_warmup_steps", rate_warmup_steps, 0),
            options.integer("model_parallel_size", model_parallel_size, 1),
            options.amount_or_variable("flops_per_token", flops_per_token, settings.FLOPS_VARIABLE),
            options.amount_or_variable("peak_flops", peak_flops, settings.PEAK_VARIABLE),
            options.count_in_variable(settings.TOKENS_PER_STEP_VARIABLE),
        )
        checked = RunOptions(
            identity,
            step_options,
            options.labels(labels),
            StateDirectory(options.optional_path("directory", directory)),
            settings.serving_wanted() if options.optional_flag("serve", serve) is None else bool(serve),
            options.integer("print_every", print_every, 0),
            options.raises_on_nonfinite(on_nonfinite),
        )
        exits.prepare_for_new_run()
        self._handling_at_start = id(sys.exc_info()[1])
        self._session = Session(checked, self._clock)

    def step(
        self,
        loss: Number | None = None,
        *,
        step: Number | None = None,
        epoch: Number | None = None,
        lr: Number | None = None,
        tokens: Number | Mapping[str, Number] | None = None,
        samples: Number | None = None,
        grad_norm: Number | None = None,
        values: Mapping[str, Number] | None = None,
        phase: str | None = None,
    ) -> None:
        """Record one finished step. Values are numbers or one-element tensors.

        `step` defaults to the last one plus 1. `tokens` and `samples` count this step alone. `phase` defaults
        to "eval" in the stage "evaluating", else "train"; only "train" moves step, epoch, lr and grad_norm.
        """
        self._session.step((loss, step, epoch, lr, grad_norm, samples, tokens), values, phase)

    def log(self, values: Mapping[str, Number], *, phase: str | None = None) -> None:
        """Record named numbers without counting a step."""
        self._session.log(values, phase)

    def stage(self, name: str) -> AbstractContextManager[None]:
        """Set the stage. Used with `with`, the stage before comes back at the end of the block."""
        return self._session.enter_stage(name)

    def progress(self, completed: Number, total: Number | None) -> None:
        """Report how far the current stage is. Without a total there is a rate, but no ratio or ETA."""
        self._session.record_progress(completed, total)

    def batches(self, loader: Iterable[Batch]) -> Batches[Batch]:
        """The loader's batches, with the wait for each one timed."""
        return self._session.timed_batches(loader)

    def summary(self) -> dict[str, Any]:
        """The run so far, for `json.dumps`. Steps whose values are still on a device are not in it yet."""
        return self._session.summary()

    def reset_throughput(self) -> None:
        """Measure the summary's rates from now on. The exported rates are not affected."""
        self._session.reset_throughput()

    def close(self) -> None:
        """End the run. In a `finally` or `except` block, the exception at hand counts as its cause."""
        error = sys.exc_info()[1]
        unrelated = id(error) == self._handling_at_start or isinstance(error, StopIteration)
        self._session.close(None if unrelated else error)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._session.close(error)

    def __deepcopy__(self, memo: object) -> Self:
        """A model that holds its Run can still be copied."""
        return self

    def __reduce__(self) -> tuple[Callable[[str], Run], tuple[str]]:
        """A model that holds its Run can also be saved or sent to a worker. What arrives there exports nothing."""
        return _unexported_run, (self._session.life.requested_key.run,)


def session_of(run: Run) -> Session:
    """The interface for our own integrations, which can tell more than `Run` offers."""
    return run._session


def _unexported_run(name: str) -> Run:
    """Users' pickles name this function, so it must keep its name and its module."""
    run = Run.__new__(Run)
    run._handling_at_start = id(None)
    run._session = Session(RunOptions(identify(name, None, None), StepOptions(None, 0, 1, None, None), {}), Run._clock)
    return run
