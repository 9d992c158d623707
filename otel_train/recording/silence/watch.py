"""Samples a rank that makes no progress, on the heartbeat's thread, and decides which sample outlives the rank."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from otel_train import catalog, settings
from otel_train.model.causes import CONSEQUENCES
from otel_train.model.endings import Ending
from otel_train.model.places import Frame
from otel_train.model.text import as_label
from otel_train.probes.collective_waits import SILENCE_SECONDS, CollectiveWaits
from otel_train.recording import notebook
from otel_train.recording.background.rank_file import RankFile
from otel_train.recording.identity import launchers
from otel_train.recording.process import registry, threads
from otel_train.recording.silence import activity, loops
from otel_train.recording.silence.handling import handled_error
from otel_train.recording.silence.workers import WorkerStacks
from otel_train.store import stacks
from otel_train.store.evidence import Silence, Stack
from otel_train.store.layout import CLOCK_OFFSET, HEARTBEAT

if TYPE_CHECKING:
    from otel_train.recording.life import Life

# After a timeout or a SIGTERM, a rank is taken to be shutting down for this long, unless it takes another step.
_TEARDOWN_SECONDS = 120.0
_MAX_THREADS = 8
_LOADERS = ("/torch/utils/data/dataloader.py", "/otel_train/recording/batches.py", "/stateful_dataloader.py")


class SilenceWatch:
    def __init__(self, life: Life, rank_file: RankFile, waits: CollectiveWaits) -> None:
        self._life = life
        self._directory, self._stem = rank_file.directory, rank_file.writer.attempt.key.stem
        self._waits = waits
        self._workers = WorkerStacks(self._directory, self._stem)
        self._local_ranks = launchers.local_ranks(life.requested_key.rank, life.world_size)
        self._activity: activity.Activity | None = None
        self._progress = 0.0  # the monotonic time at which the sampled silence began
        self._step_calls = 0
        # These two outlast a change of stage, which an exception also causes on its way out.
        self._latest: Silence | None = None
        self._latest_wait: Silence | None = None

    def update(self) -> Silence | None:
        """Return the sample that the evidence should hold now."""
        life, slots = self._life, self._life.series.writer.slots
        now, progress = slots[HEARTBEAT] + slots[CLOCK_OFFSET], life.series.timeline.last_progress
        if self._step_calls != life.step_calls:
            self._step_calls, self._latest, self._latest_wait = life.step_calls, None, None
        wait = self._latest_wait
        if wait and now - wait.sampled > SILENCE_SECONDS and not threads.exception_of(life.training_thread):
            self._latest_wait = None  # That wait has ended well.
        if self._was_silent_at_sigterm(now):
            return self._latest
        if self._activity and progress != self._progress:
            self.stop()
        notebook.rest_if_quiet(life, slots[HEARTBEAT] - progress)
        if life.series.timeline.silence(slots[HEARTBEAT]) < SILENCE_SECONDS:
            return None
        is_new, self._progress = self._activity is None, progress
        earlier = Silence(progress + slots[CLOCK_OFFSET], now) if is_new or not self._latest else self._latest
        sample = self._sample(earlier, now)
        if sample.handling and sample.handling.reason in CONSEQUENCES and (wait := self._recent_wait(now)):
            # The wait has failed. This rank's clean-up must not make it look like the one that is waited for.
            sample = sample._replace(stack=wait.stack, collective=wait.collective, last_activity=wait.last_activity)
            self._latest_wait = sample
        elif sample.collective and not threads.exception_of(life.training_thread):
            self._latest_wait = sample
        self._latest = sample
        return sample

    def final_sample(self, ending: Ending, now: float) -> Silence | None:
        """Return the sample that stays after the rank's end: that of the hang, and not of the shutdown after it."""
        latest = self._latest
        if ending.reason in CONSEQUENCES and (wait := self._recent_wait(now)):
            return wait._replace(handling=None)
        was_interrupted = latest and ending.state == catalog.TERMINATED and stacks.was_taken_at(latest, now)
        if was_interrupted or self._was_silent_at_sigterm(now):
            return latest
        return latest if self._progress == self._life.series.timeline.last_progress else None

    def stop(self) -> None:
        """Take back what only a silence needs."""
        if self._activity:
            self._activity = None
            activity.stop_listening()
        self._workers.stop_asking()

    def close(self) -> None:
        self._workers.close()

    def _recent_wait(self, now: float) -> Silence | None:
        wait = self._latest_wait
        return wait if wait and now - wait.sampled < _TEARDOWN_SECONDS else None

    def _was_silent_at_sigterm(self, now: float) -> bool:
        """This also notes the time of the SIGTERM, since another would change the time of its file."""
        evidence, time = self._life.evidence, stacks.sigterm_time(self._directory, self._stem)
        if time is None:
            return False
        first = evidence.current.sigterm_time
        if first is None or time - first > stacks.SIGTERM_GRACE_SECONDS:
            first = time
            evidence.note(sigterm_time=first)
        return bool(self._latest and stacks.was_taken_at(self._latest, first) and now - first < _TEARDOWN_SECONDS)

    def _sample(self, earlier: Silence, now: float) -> Silence:
        life, main = self._life, threading.main_thread().ident or 0
        thread = life.training_thread if threads.frame_of(life.training_thread) else main
        stack = threads.stack_of(thread)
        has_ended = thread == main and threads.has_script_ended()
        lingering = _lingering_threads() if has_ended else {}
        is_loading = any(frame.file.endswith(_LOADERS) for frame in stack)
        if not is_loading:
            self._workers.stop_asking()
        workers = self._workers.ask(now) if is_loading else ()
        stacks_by_thread: dict[int, tuple[Frame, ...]] = {ident: one.frames for ident, one in lingering.items()}
        self._activity = self._activity or activity.Activity(life.series.batches_loaded)
        is_busy = self._activity.is_shown({thread: stack, **stacks_by_thread}, workers, life.series.batches_loaded)
        handling = handled_error(thread, life.step_place, earlier.handling, now)
        can_tell_waits, collective = self._waits.latest()
        # A receive that was posted in advance stays open however well the other ranks do.
        if collective and collective.operation == "recv" and is_loading and not collective.holds_thread:
            collective = None
        return Silence(
            began=earlier.began,
            sampled=now,
            stack=stack,
            last_activity=now if is_busy else earlier.last_activity,
            can_tell_waits=can_tell_waits,
            collective=collective,
            handling=handling,
            is_loading=is_loading,
            workers=workers,
            has_left_loop=not (handling or is_loading) and (has_ended or self._has_left_loop(thread)),
            is_exiting=bool(lingering),
            threads=tuple(lingering.values()),
            local_ranks=self._local_ranks,
            is_launched=settings.is_instrumented() and registry.is_applied(registry.TORCH),
        )

    def _has_left_loop(self, thread: int) -> bool:
        life, step = self._life, self._life.step_place
        if step.thread != thread or not life.series.timeline.has_trained:
            return False
        present = loops.calls_of(threads.frame_of(thread))
        return loops.has_left_loop(step.calls, present, is_last_step=step.number == life.step_calls)


def _lingering_threads() -> dict[int, Stack]:
    others = [one for one in threading.enumerate() if not one.daemon and one is not threading.main_thread()]
    return {
        one.ident: Stack(as_label(one.name), threads.stack_of(one.ident)) for one in others[:_MAX_THREADS] if one.ident
    }
