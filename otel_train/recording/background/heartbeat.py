"""The thread that shows that the process is alive, and looks after the rank's file, exporter and probes."""

from __future__ import annotations

import errno
import os
import threading
from collections.abc import Callable

from otel_train.model.warnings import Warnings
from otel_train.recording.background.autostart import Autostart
from otel_train.recording.background.evidence_file import EvidenceFile
from otel_train.recording.background.probe_runner import ProbeRunner
from otel_train.recording.background.rank_file import RankFile
from otel_train.recording.background.stack_saver import StackSaver
from otel_train.recording.process import threads
from otel_train.recording.series.rank_series import RankSeries
from otel_train.recording.silence.watch import SilenceWatch
from otel_train.store.layout import HEARTBEAT

HEARTBEAT_SECONDS = 1.0
# How long the end waits for each thread. They need a millisecond, unless a driver or a file system hangs.
_JOIN_SECONDS = 1.0


class Heartbeat:
    def __init__(
        self,
        series: RankSeries,
        rank_file: RankFile,
        evidence: EvidenceFile,
        silence: SilenceWatch,
        probes: ProbeRunner,
        autostart: Autostart | None,
        warnings: Warnings,
        training_thread: Callable[[], int],
    ) -> None:
        self._series = series
        self._rank_file = rank_file
        self._evidence = evidence
        self._silence = silence
        self._probes = probes
        self._autostart = autostart
        self._warnings = warnings
        self._training_thread = training_thread
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        self.beat()
        self._thread = threads.start("heartbeat", self._keep_beating)

    def stop(self) -> None:
        self._stopped.set()
        self._probes.stop()
        self._silence.close()

    def join(self) -> None:
        """Wait for the stopped threads to end. Call this without the rank's lock.

        If the interpreter exits while one of them is inside torch's C++ code, the process aborts.
        """
        threads.join(self._thread, _JOIN_SECONDS)
        self._probes.join(_JOIN_SECONDS)

    def beat(self) -> None:
        # Only stores happen under the lock, as a rule: the training thread may be waiting for it.
        intact = self._rank_file.is_intact()
        writer = self._rank_file.writer
        with self._series.lock:
            if self._stopped.is_set():
                return
            self._series.timeline.count_time(self._series.vitals.beat())
            self._series.pending.apply_arrived()
            error = None if intact else self._rank_file.refresh()
            if not error and not writer.flush():
                error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if error:
            self._rank_file.warn_unwritable(error)
            if error.errno == errno.ENOSPC:
                self._rank_file.make_room()
        elif self._autostart:
            self._autostart.keep_running()
        if writer.full:
            self._warnings.once("The rank file is full, so further series are not exported.")
        self._evidence.save()
        self._probes.supervise()

    def sample(self) -> None:
        """Bring the evidence of a silence up to date."""
        sample = self._silence.update()
        with self._series.lock:
            # The rank's end chooses the sample that stays.
            if not self._stopped.is_set():
                self._evidence.note(silence=sample)
        self._evidence.save()

    def _keep_beating(self) -> None:
        saver = StackSaver(self._rank_file.directory, self._rank_file.writer.attempt.key.stem)
        while not self._stopped.wait(HEARTBEAT_SECONDS):
            try:
                self.beat()
                if not self._stopped.is_set():
                    now = self._series.writer.slots[HEARTBEAT]
                    saver.update(self._training_thread(), self._series.timeline.silence(now), now)
                    self.sample()
            except Exception as error:
                self._warnings.unexpected(error)
        saver.close()
        self._silence.stop()
