"""What every exporter process does, whoever started it: serve, push, tidy up, and stop in good order."""

from __future__ import annotations

import gc
import logging
import signal
import time
from types import FrameType

from otel_train.export.access import Access
from otel_train.export.endpoint import Endpoint
from otel_train.export.file_sd import TargetFile
from otel_train.export.history import History
from otel_train.export.http import MetricsServer
from otel_train.export.otlp import OtlpPush, otlp_wanted
from otel_train.export.prometheus import PrometheusReader
from otel_train.export.resource import exporter_resource
from otel_train.export.scrapers import Scrapers
from otel_train.listening import ListenError, listen
from otel_train.store.directory import StateDirectory
from otel_train.store.scanner import Scan, Scanner, request_stacks

logger = logging.getLogger("otel_train")

POLL_SECONDS = 0.1


class StopSignals:
    """Counts SIGTERM and SIGINT. As PID 1, a process without these handlers would ignore them."""

    def __init__(self, *, heed_ignoring: bool = False) -> None:
        self.count = 0
        self.impatient = False
        signal.signal(signal.SIGINT, self._note)
        # A job's script may have ruled that the scheduler's SIGTERM is not for us.
        if not heed_ignoring or signal.getsignal(signal.SIGTERM) != signal.SIG_IGN:
            signal.signal(signal.SIGTERM, self._note)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def _note(self, number: int, frame: FrameType | None) -> None:
        # Only a person's Ctrl-C: a scheduler and a job's script may each send SIGTERM.
        self.impatient |= self.count > 0 and number == signal.SIGINT
        self.count += 1

    def wait(self, seconds: float) -> bool:
        """Whether a signal has come by the end of the wait, which it cuts short."""
        deadline = time.monotonic() + seconds
        while not self.count and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        return self.count > 0


def collect_garbage_rarely() -> None:
    """A scrape makes many objects and no cycles. By default they would be searched again and again as they grow."""
    gc.set_threshold(100_000)


class Exporter:
    def __init__(self, directory: StateDirectory, retain: float) -> None:
        collect_garbage_rarely()
        self.scanner = Scanner(directory, retain)
        self._resource = exporter_resource(directory)
        self._history = History()
        self._server: MetricsServer | None = None
        self._push: OtlpPush | None = None
        self._target_file: TargetFile | None = None
        self._scrapers = Scrapers(directory)
        self._problem = ""
        self.url: str | None = None
        self.otlp_failed = False

    def listen(self, endpoint: Endpoint) -> None:
        access, listener = Access(endpoint), listen(endpoint.host, endpoint.port)
        reader = PrometheusReader(self._resource)
        server = MetricsServer(listener, access, self.scanner, reader, self._history, self._scrapers)
        server.otlp_failed = self.otlp_failed
        address = server.address(endpoint.advertise_host)
        try:
            self._target_file = TargetFile(endpoint.file_sd, address, access.scheme) if endpoint.file_sd else None
        except ListenError:
            server.close()
            raise
        self._server, self.url = server, f"{access.scheme}://{address}"

    def start_otlp(self) -> None:
        if otlp_wanted():
            self._push = OtlpPush(self.scanner, self._resource)

    def tidy(self) -> Scan | None:
        """Remove expired ranks and extend the others' curves. Returns None if the directory cannot be read."""
        if self._target_file:
            self._target_file.restore()
        try:
            scan = self.scanner.scan(remove_expired=True)
        except OSError as error:
            if str(error) != self._problem:
                logger.warning("Cannot read the state directory: %s", error)
            self._problem = str(error)
            return None
        self._problem = ""
        self._history.record(scan)
        request_stacks(self.scanner.directory, scan.ranks, scan.time)
        return scan

    def linger(self, seconds: float, signals: StopSignals) -> None:
        """Serve on until every rank's end has been scraped, or the time is up, or Ctrl-C follows the signal."""
        deadline = time.monotonic() + seconds
        if seconds > 0 and not self._is_finished():
            logger.info("Serving for up to %g s more, until the final state has been scraped.", seconds)
            while time.monotonic() < deadline and not signals.impatient and not self._is_finished():
                time.sleep(POLL_SECONDS)

    def close(self) -> None:
        if self._target_file:
            self._target_file.remove()
        if self._server:
            self._server.close()
        if self._push:
            self._push.close()

    def _is_finished(self) -> bool:
        scan = self.tidy() if self._server else None
        return scan is None or self._scrapers.have_seen_the_end(scan)


def log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logger.setLevel(logging.INFO)
