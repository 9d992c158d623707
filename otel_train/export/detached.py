"""The exporter that a rank starts when nobody serves. It lives until a minute after the last rank."""

from __future__ import annotations

import contextlib
import logging
import os
import time

from otel_train import catalog, settings
from otel_train.diagnosis.finding import Finding
from otel_train.export.endpoint import Endpoint
from otel_train.export.exporter import Exporter, StopSignals, log_to_stderr
from otel_train.export.monitor import PeriodicTask
from otel_train.export.otlp import OtlpSetupError
from otel_train.export.telling import NotifyError
from otel_train.listening import ListenError
from otel_train.records.folder import records_path
from otel_train.records.format import Head
from otel_train.store import locks, presence
from otel_train.store.command import wants_same_records
from otel_train.store.directory import StateDirectory
from otel_train.store.scanner import Scan

logger = logging.getLogger("otel_train")

IDLE_SECONDS = 60.0
_PORT_SECONDS = 0.5
_SCAN_SECONDS = 2.0
# An exporter that we replace needs a moment to give up the port.
_HANDOVER_SECONDS = 2.0


class DetachedExporter:
    def __init__(self, directory: StateDirectory, endpoint: Endpoint, lock: int, started_by: str) -> None:
        self._directory = directory
        self._endpoint = endpoint
        self._lock = lock
        self._started_by = started_by
        self._port_due = time.monotonic() + _HANDOVER_SECONDS
        self._exporter = Exporter(
            directory, settings.DEFAULT_RETAIN, records_path(settings.variable(settings.RECORDS_VARIABLE))
        )
        self._problems: list[str] = []
        self._status: presence.ExporterStatus | None = None
        self._last_running = time.monotonic()
        self._superseded = False
        self._began = time.time()
        # The receivers that this job has named should not hear of jobs that had ended before it.
        self._exporter.is_to_be_told = self._is_of_current_run
        self._exporter.keeper.is_wanted = self._is_for_our_records
        self._exporter.monitor.add_output("the check for running ranks", self._note_running_ranks)
        self._exporter.tasks.append(PeriodicTask("the upkeep of the port", _PORT_SECONDS, self._listen_or_give_way))

    def run(self, signals: StopSignals, idle_seconds: float = IDLE_SECONDS) -> None:
        try:
            self._exporter.start_otlp()
        except OtlpSetupError as error:
            self._note_problem(error)
        try:
            self._exporter.teller.add_notifications(settings.notify_urls())
        except NotifyError as error:
            self._note_problem(error)

        def is_over() -> bool:
            return signals.count > 0 or self._superseded or time.monotonic() - self._last_running >= idle_seconds

        self._exporter.run(_SCAN_SECONDS, until=is_over)
        if signals.count and not self._superseded:
            self._exporter.linger(settings.DEFAULT_LINGER, signals)
        self._exporter.close()

    def _note_running_ranks(self, scan: Scan) -> None:
        for rank in scan.ranks:
            # An ended rank counts until its last heartbeat, since a short job may come and go between two scans.
            ago = 0.0 if rank.state == catalog.RUNNING else max(scan.time - rank.heartbeat, 0.0)
            self._last_running = max(self._last_running, time.monotonic() - ago)

    def _is_of_current_run(self, finding: Finding) -> bool:
        scan = self._exporter.monitor.latest
        return finding.run_id == self._started_by or any(
            rank.attempt.key[:2] == (finding.run, finding.run_id)
            and (rank.state == catalog.RUNNING or rank.heartbeat >= self._began or finding.since >= self._began)
            for rank in (scan.ranks if scan else ())
        )

    def _is_for_our_records(self, head: Head) -> bool:
        """Whether to record this run. Another job that we serve may have asked for another folder, or for no record."""
        return head.run_id == self._started_by or any(
            rank.heartbeat >= self._began and wants_same_records(self._directory, rank.key.stem) for rank in head.ranks
        )

    def _listen_or_give_way(self) -> None:
        self._superseded = self._is_superseded()
        if not self._superseded:
            self._keep_listening()

    def _is_superseded(self) -> bool:
        """Whether `otel-train serve` wants our port, or the directory was deleted and ranks will start another."""
        try:
            return not self._directory.holds(presence.EXPORTER_LOCK, self._lock) or locks.is_locked(
                self._directory, presence.SERVE_LOCK, self._endpoint.port
            )
        except OSError:
            return False

    def _keep_listening(self) -> None:
        # A port that is taken now may come free, and OTLP works without it.
        if not self._exporter.url:
            try:
                self._exporter.listen(self._endpoint)
                logger.info("Serving %s at %s/metrics", self._directory.path, self._exporter.url)
            except ListenError as error:
                if time.monotonic() < self._port_due:
                    return
                self._note_problem(error)
        status = presence.ExporterStatus(
            os.getpid(), self._exporter.url, list(self._problems), self._started_by, settings.exporter_fingerprint()
        )
        if status != self._status:
            with contextlib.suppress(OSError):
                presence.write_status(self._directory, status)
                self._status = status

    def _note_problem(self, error: Exception) -> None:
        if str(error) not in self._problems:
            self._problems.append(str(error))
            logger.warning("%s", error)


def main(path: str, host: str, port: str, lock: str, started_by: str) -> None:
    signals = StopSignals()
    log_to_stderr()
    default = StateDirectory()
    directory = default if default.path == path else StateDirectory(path)
    DetachedExporter(directory, Endpoint.from_environment(host, int(port)), int(lock), started_by).run(signals)
