"""The exporter that a rank starts when nobody serves. It lives until a minute after the last rank."""

from __future__ import annotations

import contextlib
import logging
import os
import time

from otel_train import catalog, settings
from otel_train.export.endpoint import Endpoint
from otel_train.export.exporter import Exporter, StopSignals, log_to_stderr
from otel_train.export.otlp import OtlpSetupError
from otel_train.listening import ListenError
from otel_train.store import locks, presence
from otel_train.store.directory import StateDirectory

logger = logging.getLogger("otel_train")

IDLE_SECONDS = 60.0
_TICK_SECONDS = 0.5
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
        self._exporter = Exporter(directory, settings.DEFAULT_RETAIN)
        self._problems: list[str] = []
        self._status: presence.ExporterStatus | None = None

    def run(self, signals: StopSignals, idle_seconds: float = IDLE_SECONDS) -> None:
        try:
            self._exporter.start_otlp()
        except OtlpSetupError as error:
            self._note_problem(error)
        last_running = next_scan = time.monotonic()
        while not self._is_superseded() and time.monotonic() - last_running < idle_seconds:
            self._keep_listening()
            if time.monotonic() >= next_scan:
                next_scan = time.monotonic() + _SCAN_SECONDS
                scan = self._exporter.tidy()
                for rank in scan.ranks if scan else ():
                    # By its heartbeat too, since a short job may come and go between two scans.
                    ago = 0.0 if rank.state == catalog.RUNNING else max(time.time() - rank.heartbeat, 0.0)
                    last_running = max(last_running, time.monotonic() - ago)
            if signals.wait(_TICK_SECONDS):
                self._exporter.linger(settings.DEFAULT_LINGER, signals)
                break
        self._exporter.close()

    def _is_superseded(self) -> bool:
        """The directory was deleted, so ranks will start another; or `otel-train serve` wants our port."""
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
