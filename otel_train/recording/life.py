"""A rank from its start to its end: its file, what runs beside it, and how it ended."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from otel_train import catalog, settings
from otel_train.model.endings import COMPLETED, TERMINATED, Ending, NonFiniteLossError, ending_of
from otel_train.model.warnings import Warnings
from otel_train.probes.collective_waits import CollectiveWaits
from otel_train.probes.collectives import Collectives
from otel_train.probes.host_memory import HostMemory
from otel_train.recording import continuation, notebook
from otel_train.recording.background.autostart import Autostart
from otel_train.recording.background.evidence_file import EvidenceFile
from otel_train.recording.background.gpu_watch import GpuWatch
from otel_train.recording.background.heartbeat import Heartbeat
from otel_train.recording.background.probe_runner import ProbeRunner
from otel_train.recording.background.rank_file import RankFile
from otel_train.recording.identity import launchers
from otel_train.recording.options import RunOptions
from otel_train.recording.process import exit_status, exits, registry, sigterm, sync_watch, threads
from otel_train.recording.series.rank_series import RankSeries
from otel_train.recording.silence import workers
from otel_train.recording.silence.loops import StepPlace
from otel_train.recording.silence.watch import SilenceWatch
from otel_train.recording.tensors import pinned
from otel_train.store.clock import Clock
from otel_train.store.writer import RankWriter

# How long the end waits for values still on the device. After a failure the device may never answer.
DRAIN_SECONDS = 30.0
DRAIN_SECONDS_AFTER_FAILURE = 2.0
# How long a failed rank waits for the probes to be read once more.
_LAST_ROUND_SECONDS = 0.5
# How long an abrupt end waits for another thread to finish storing a value, which takes microseconds.
_LOCK_PATIENCE_SECONDS = 0.05
# This bounds the cost of reading the allocator for very short steps.
_CHECKS_PER_SECOND = 100
# The place of a step is noted for this many first steps, and then at most this often.
_FIRST_PLACES, _PLACE_SECONDS = 100, 0.25


class Life:
    def __init__(self, options: RunOptions, clock: Clock, is_dropped: Callable[[], bool]) -> None:
        """`is_dropped` tells whether the script has let go of the run, so that nothing more can be recorded."""
        identity, directory = options.identity, options.directory
        self.requested_key = key = identity.key
        self.world_size = identity.world_size
        self.is_dropped = is_dropped
        self.is_open = True
        self.ending: Ending | None = None
        self.warnings = Warnings()
        self.step_calls = 0
        self.training_thread = threading.get_ident()
        self.step_place = StepPlace.here(0)._replace(calls=[])
        self.next_check = 0.0  # when `run_periodic_checks` is due
        self._options = options
        self.clock = clock
        self._possible_ending: tuple[Ending, bool, int] | None = None
        self._shown_failure: Ending | None = None
        self._was_asked_to_stop = False
        self._next_second = self._next_place = 0.0
        self._checks_left = 0

        if launchers.is_helper_process() or exits.belongs_to_parent(key):
            directory = None
        self._in_helper = directory is None
        self.rank_file: RankFile | None = None
        if directory and not settings.sdk_disabled():
            self.rank_file = RankFile(directory, key, self.warnings, clock.wall())
        writer = self.rank_file.writer if self.rank_file else RankWriter(key, clock.wall())
        self.series = RankSeries(
            writer, {**options.labels, **identity.info_labels}, options.steps, self.warnings, clock
        )
        self._goes_on = bool(self.rank_file and self.rank_file.goes_on)
        if self._goes_on:
            continuation.take_up_step(self.series.steps)
        self.evidence = EvidenceFile(self.rank_file, writer.attempt)
        self.probes = ProbeRunner(writer, self.series.lock, self.warnings, clock.monotonic)
        self.heartbeat: Heartbeat | None = None
        self._gpus: GpuWatch | None = None
        self._silence: SilenceWatch | None = None
        if self.rank_file:
            exits.add(self)
            try:
                self._start_background(self.rank_file)
            except Exception as error:
                self.warnings.unexpected(error)
            exit_status.announce(self.rank_file.directory, writer.attempt)

    def _start_background(self, rank_file: RankFile) -> None:
        monotonic, timeline, warn = self.clock.monotonic, self.series.timeline, self.warnings.once
        autostart = None
        if self._options.serve:
            autostart = Autostart(rank_file.directory, self.requested_key.run_id, self.warnings)
        waits = CollectiveWaits(
            lambda: timeline.silence(monotonic()),
            sync_watch,
            lambda: threads.frame_of(self.training_thread),
            self.clock,
        )
        self._silence = SilenceWatch(self, rank_file, waits)
        self.heartbeat = Heartbeat(
            self.series,
            rank_file,
            self.evidence,
            self._silence,
            self.probes,
            autostart,
            self.warnings,
            lambda: self.training_thread,
        )
        is_sole_rank = self.world_size == 1
        self._gpus = GpuWatch(self.probes, is_sole_rank, monotonic, lambda peak: self.learn(peak_flops=peak), warn)
        self.probes.run(self.probes.add(HostMemory()))
        self.probes.add(Collectives(warn, waits))
        self.heartbeat.start()
        notebook.watch()
        self.run_periodic_checks(monotonic())

    def run_periodic_checks(self, now: float, *, is_step: bool = False) -> None:
        """Do what only the training thread may do. Call this without the lock, once `next_check` has come."""
        if now >= self._next_second:
            self._next_second = now + 1.0
            self._checks_left = _CHECKS_PER_SECOND if self._gpus else 0
            sigterm.rearm_if_lost()
            if self.heartbeat and self._may_be_distributed():
                sync_watch.watch(self.series.sections, self.training_thread)
            if self.heartbeat and not registry.is_applied(registry.WORKERS):
                workers.prepare()
            if self._in_helper and self.step_calls:
                self.warnings.once("These steps are not exported. Create Run in the process and function that train.")
        if is_step and (now >= self._next_place or self.step_calls < _FIRST_PLACES):
            self.step_place, self._next_place = StepPlace.here(self.step_calls + 1), now + _PLACE_SECONDS
        if self._gpus and self._checks_left:
            self._checks_left -= 1
            sigterm.rearm_if_replaced()
            self._gpus.sample()
        self.next_check = now if self._checks_left else self._next_second

    def _may_be_distributed(self) -> bool:
        distributed: Any = sys.modules.get("torch.distributed")
        is_initialized = getattr(distributed, "is_initialized", None)
        return is_initialized is not None and ((self.world_size or 1) > 1 or is_initialized())

    def learn(self, **figures: float | None) -> None:
        with self.series.lock:
            self.series.steps.learn(**figures)

    def take_nonfinite_error(self) -> NonFiniteLossError | None:
        """The error for a NaN that the script has asked to hear of, and has not yet."""
        nonfinite = self.series.steps.nonfinite
        problem = nonfinite.unreported
        if problem is None or not self._options.raises_on_nonfinite:
            return None
        nonfinite.unreported = None
        return NonFiniteLossError(f"{problem} on rank {self.requested_key.rank}.")

    def note_possible_ending(self, ending: Ending, *, is_exit: bool) -> None:
        """Remember what the calling thread has met. It is the rank's ending unless another step follows."""
        if threading.current_thread() is threading.main_thread() or threading.get_ident() == self.training_thread:
            self._possible_ending = (ending, is_exit, self.step_calls)

    def end_with_process(self, ending: Ending, *, has_returned: bool = False) -> None:
        """End a rank that is still open as the process ends. `has_returned` proves that every exit was caught."""
        possible, is_exit, step_calls = self._possible_ending or (COMPLETED, False, 0)
        was_caught = has_returned and is_exit
        says_more = possible != COMPLETED and step_calls == self.step_calls and not was_caught
        if says_more and (ending == COMPLETED or ending.exit_request):
            ending = possible
        if self.is_open:
            self.close(ending)
        elif ending.state == catalog.FAILED and not (ending.may_obey_sigterm and self._was_asked_to_stop):
            self._amend(ending)

    def end_at_once(self, ending: Ending, look_back: Callable[[], None]) -> None:
        """End the rank without waiting for anything: not for the device, its allocator or a thread that is stuck."""
        self._gpus = None
        if self.is_open and self.series.lock.acquire(timeout=_LOCK_PATIENCE_SECONDS):
            try:
                look_back()
                self.is_open = False
                self.series.pending.give_up()
                self._record_end(ending)
            finally:
                self.series.lock.release()

    def show_exec(self, *, is_under_way: bool) -> None:
        """Show that the process is being replaced by another program, or take that back."""
        self.evidence.note(was_replaced=is_under_way)
        self._show(TERMINATED if is_under_way else Ending(catalog.RUNNING))

    def show_crash(self, ending: Ending) -> None:
        """Show the failure at once, since the process may end before the rank can be closed."""
        if not self.is_open:
            self.end_with_process(ending)
        elif ending.state == catalog.FAILED and not ending.may_obey_sigterm:
            self._shown_failure = ending
            self.evidence.note_ending(ending)
            self._show(ending)

    def _show(self, ending: Ending) -> None:
        if self.is_open and self.series.lock.acquire(timeout=_LOCK_PATIENCE_SECONDS):
            try:
                self.series.pending.apply_arrived()
                self.evidence.save()
                self.series.vitals.end(ending)
            finally:
                self.series.lock.release()

    def close(self, ending: Ending, *, is_provisional: bool = False) -> NonFiniteLossError | None:
        """End the rank. Returns the error for a NaN that only now arrived from the device.

        A provisional ending gives way to a failure of the process, until another run starts.
        """
        with self.series.lock:
            if not self.is_open:
                return None
            self.is_open = False
        late_error = None
        try:
            self._drain(DRAIN_SECONDS if ending == COMPLETED else DRAIN_SECONDS_AFTER_FAILURE)
            if ending == COMPLETED and (late_error := self.take_nonfinite_error()):
                ending = ending_of(late_error)
            self._read_gpus_once_more(ending)
        except Exception as error:
            self.warnings.unexpected(error)
        finally:
            self._record_end(ending)
            # Under the launcher the process's exit status would fail this rank anyway, but without the reason.
            is_provisional |= self.ending == COMPLETED and exits.is_last_under_launcher(self)
            if not is_provisional:
                exits.remove(self)
            if self.heartbeat:
                self.heartbeat.join()
        return late_error

    def close_for_user_run(self) -> None:
        """Close the launcher's run, as the script makes its own. If ours has recorded nothing, it leaves no trace."""
        if self.is_open:
            self.close(COMPLETED)
            has_a_past = self._goes_on or self.series.writer.attempt.number
            if self.rank_file and not self.series.steps.num_steps and not has_a_past:
                self.rank_file.erase()

    def leave_to_parent(self) -> None:
        """Stop recording in a forked child. The rank is the parent's, and a thread that is gone may hold the lock."""
        self.series.lock = threading.RLock()
        self.is_open = False
        sync_watch.unwatch(self.series.sections)
        self.series.writer.withdraw()

    def _drain(self, seconds: float) -> None:
        deadline, pending = time.monotonic() + seconds, self.series.pending
        while True:
            pinned.cells.settle()
            with self.series.lock:
                pending.apply_arrived()
                if time.monotonic() >= deadline:
                    pending.give_up()
            if not pending.waiting:
                return
            time.sleep(0.001)

    def _read_gpus_once_more(self, ending: Ending) -> None:
        if not self._gpus:
            return
        self._gpus.sample()
        if ending.reason == "oom":
            self._gpus.explain_oom(ending.cause)
        if ending.state == catalog.FAILED:
            # The GPU fault that ends a rank has usually come since the probes' last round.
            self.probes.run_last_round(_LAST_ROUND_SECONDS)

    def _record_end(self, ending: Ending) -> None:
        series = self.series
        sync_watch.unwatch(series.sections)
        try:
            ending = self._shown_failure or ending
            self._was_asked_to_stop = bool(self.rank_file and self.rank_file.asked_to_stop(self.clock.wall()))
            # A handler for SIGTERM saves a checkpoint, and then exits or lets the script come to its end.
            if self._was_asked_to_stop and (ending == COMPLETED or ending.may_obey_sigterm):
                ending = TERMINATED
            with series.lock:
                self.ending = ending
                self._save_last_evidence(ending)
                now = series.vitals.beat()
                series.timeline.count_time(now)
                if ending == COMPLETED:
                    series.stages.finish_current(now)
                series.vitals.end(ending)
                if self.heartbeat:
                    self.heartbeat.stop()
                if self.rank_file:
                    self.rank_file.close()
        except Exception as error:
            self.warnings.unexpected(error)

    def _save_last_evidence(self, ending: Ending) -> None:
        try:
            self.evidence.note_ending(ending)
            if self._silence:
                self.evidence.note(silence=self._silence.final_sample(ending, self.clock.wall()))
            self.evidence.save(_LOCK_PATIENCE_SECONDS)
        except Exception as error:
            self.warnings.unexpected(error)  # The ending itself must still be recorded.

    def _amend(self, failure: Ending) -> None:
        """Replace a provisional ending, and publish the file again."""
        exits.remove(self)
        with self.series.lock:
            self.ending = failure
            self.series.vitals.end(failure)
            self.evidence.note_ending(failure)
            if self.rank_file:
                self.rank_file.republish(self.evidence.save)
