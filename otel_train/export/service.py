"""The exporter that someone asked for, as a sidecar, a node service or part of a command."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Sequence

from otel_train.export.address import publish_address, published_address, withdraw_address
from otel_train.export.endpoint import Endpoint
from otel_train.export.exporter import Exporter
from otel_train.export.monitor import POLL_SECONDS, PeriodicTask
from otel_train.export.otlp import OtlpSetupError
from otel_train.export.telling import NotifyError
from otel_train.listening import ListenError
from otel_train.store import locks, presence
from otel_train.store.directory import StateDirectory

logger = logging.getLogger("otel_train")

# An exporter that a rank started gives up the port within a second of seeing our lock.
_HANDOVER_SECONDS = 3.0
_ANNOUNCE_SECONDS = 0.5
_PORT_RETRY_SECONDS = 5.0


class Service(Exporter):
    def __init__(
        self,
        directory: StateDirectory,
        endpoint: Endpoint,
        retain: float,
        *,
        stay_up: bool = False,
        notify: Sequence[str] = (),
        records: str | None = None,
    ) -> None:
        """With `stay_up`, what cannot be set up is logged and not raised."""
        super().__init__(directory, retain, records)
        self._directory = directory
        self._endpoint = endpoint
        self._lock: locks.Lock | None = None
        self.tasks += [
            PeriodicTask("the directory's lock", _ANNOUNCE_SECONDS, self._announce),
            PeriodicTask("the retry of the port", _PORT_RETRY_SECONDS, self._retry_port),
        ]
        try:
            self.teller.add_notifications(notify)
        except NotifyError as error:
            if not stay_up:
                raise
            logger.error("Going on without notifications. %s", error)
        self._announce()
        # OTLP comes first, so that bad OTLP settings leave no target file behind.
        try:
            self.start_otlp()
        except OtlpSetupError as error:
            if not stay_up:
                raise
            self.otlp_failed = True
            logger.error("Going on without OTLP. %s", error)
        try:
            self._take_port()
        except ListenError as error:
            if not stay_up:
                raise
            logger.error("Trying again every few seconds. %s", error)
        self._announce()

    def close(self) -> None:
        if self.url and published_address(self._directory) == self.url:
            withdraw_address(self._directory)
        super().close()
        self._release()

    def _retry_port(self) -> None:
        if not self.url:
            with contextlib.suppress(ListenError):
                self.listen(self._endpoint)

    def _announce(self) -> None:
        """Tell ranks and launchers that the directory is served and where, and again if it was deleted."""
        # With read access alone we can still serve.
        with contextlib.suppress(OSError):
            if not self._lock or not self._lock.in_place():
                self._release()
                self._directory.create()
                if not published_address(self._directory):
                    withdraw_address(self._directory)  # Our lock would make a killed exporter's address look valid.
                self._lock = locks.acquire(self._directory, presence.SERVE_LOCK, self._endpoint.port)
            if self._lock and self.url and not published_address(self._directory):
                publish_address(self._directory, self._endpoint.port, self.url)

    def _release(self) -> None:
        if self._lock:
            self._lock.release()
            self._lock = None

    def _take_port(self) -> None:
        status = presence.read_status(self._directory)
        held_by_detached = status and status.url and status.url.endswith(f":{self._endpoint.port}")
        deadline = time.monotonic() + (_HANDOVER_SECONDS if held_by_detached else 0.0)
        while not self.url:
            try:
                self.listen(self._endpoint)
            except ListenError:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(POLL_SECONDS)
