"""What every exporter process does, whoever started it: serve, push, monitor, and stop in good order."""

from __future__ import annotations

import contextlib
import gc
import logging
import signal
import time
from collections.abc import Callable
from types import FrameType

from otel_train.diagnosis.finding import Finding
from otel_train.export.access import Access
from otel_train.export.endpoint import Endpoint
from otel_train.export.file_sd import TargetFile
from otel_train.export.http import MetricsServer
from otel_train.export.judge import Judge
from otel_train.export.lingering import Lingering
from otel_train.export.monitor import POLL_SECONDS, Monitor, PeriodicTask
from otel_train.export.otlp import OtlpPush, otlp_wanted
from otel_train.export.prometheus import PrometheusReader
from otel_train.export.resource import exporter_resource
from otel_train.export.scrapers import Scrapers
from otel_train.export.telling.teller import Teller
from otel_train.listening import ListenError, listen
from otel_train.records.keeper import Keeper
from otel_train.store.directory import StateDirectory
from otel_train.store.scanner import Scan, Scanner, request_stacks
from otel_train.store.view import RankView
from otel_train.store.viewing import views_of

logger = logging.getLogger("otel_train")

_TARGET_FILE_SECONDS = 2.0
_SECOND_LOOK_SECONDS = 0.5
# Other nodes may be waiting for the findings in the record.
_RECORD_JUDGING_SECONDS = 1.5


class StopSignals:
    """Counts SIGTERM and SIGINT. As PID 1, a process without these handlers would ignore them."""

    def __init__(self, *, keep_ignored_sigterm: bool = False) -> None:
        self.count = 0
        self.wants_quick_exit = False
        signal.signal(signal.SIGINT, self._note)
        # A job's script may have ruled that the scheduler's SIGTERM is not for us.
        if not keep_ignored_sigterm or signal.getsignal(signal.SIGTERM) != signal.SIG_IGN:
            signal.signal(signal.SIGTERM, self._note)
        # `serve` blocks SIGTERM while it starts, and an exporter inherits the launcher's mask, which blocks them all.
        signal.pthread_sigmask(signal.SIG_SETMASK, [])

    def _note(self, number: int, frame: FrameType | None) -> None:
        # Only Ctrl-C cuts the lingering short, since a scheduler and a job's script may each send SIGTERM.
        self.wants_quick_exit |= self.count > 0 and number == signal.SIGINT
        self.count += 1


def collect_garbage_rarely() -> None:
    """Raise the collector's threshold. A scrape makes many objects and no cycles, so searching them wastes time."""
    gc.set_threshold(100_000)


class Exporter:
    def __init__(self, directory: StateDirectory, retain: float, records: str | None) -> None:
        collect_garbage_rarely()
        self.scanner = Scanner(directory, retain)
        self._resource = exporter_resource(directory)
        self.keeper = Keeper(directory, records)
        self._server: MetricsServer | None = None
        self._push: OtlpPush | None = None
        self._target_file: TargetFile | None = None
        self.url: str | None = None
        self.otlp_failed = False
        self.monitor = Monitor(self.scanner)
        self.judge = Judge(directory)
        # The outputs that come after this one find the scan's findings in `judge.findings`.
        self.monitor.add_output("the diagnosis", self._diagnose)
        self.teller = Teller(directory)
        self.is_to_be_told: Callable[[Finding], bool] = lambda finding: True
        self._is_closing = False
        self._views: list[RankView] = []
        self._judged_at = self._next_curves_check = 0.0
        self.monitor.add_output("the telling of findings", self._tell)
        self.monitor.add_output("the record", self._record)
        self.monitor.add_output(
            "the requests for stacks", lambda scan: request_stacks(directory, scan.ranks, scan.time)
        )
        self.tasks = [
            PeriodicTask("the target file", _TARGET_FILE_SECONDS, self._restore_target_file),
            PeriodicTask("the second look at a new finding", _SECOND_LOOK_SECONDS, self._look_again),
            PeriodicTask("the curves", POLL_SECONDS, self._extend_curves),
        ]

    def listen(self, endpoint: Endpoint) -> None:
        access, listener = Access(endpoint), listen(endpoint.host, endpoint.port)
        reader, scrapers = PrometheusReader(self._resource), Scrapers(self.scanner.directory)
        server = MetricsServer(listener, access, self.scanner, reader, self.keeper, scrapers, self.judge)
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
        self.teller.add_log_events(self._resource)

    def run(self, scan_seconds: float, until: Callable[[], bool]) -> None:
        """Run the monitor loop with this exporter's tasks."""
        self.monitor.run(scan_seconds, until, self.tasks)

    def linger(self, seconds: float, signals: StopSignals) -> None:
        """Serve on for the last scrapes, unless Ctrl-C follows the signal."""
        if not seconds or not self._server:
            return
        lingering = Lingering(seconds, self.scanner.directory, self._server.scrapers)

        def is_over() -> bool:
            return lingering.is_over(self.monitor.latest, has_findings=bool(self.judge.findings))

        self.monitor.scan()
        if not is_over():
            logger.info("Serving for up to %g s more, until the final state has been scraped.", seconds)
            # The tasks are left out, as they would bring back a directory that the job's script is clearing away.
            self.monitor.run(POLL_SECONDS, until=lambda: signals.wants_quick_exit or is_over())

    def close(self) -> None:
        if self._target_file:
            self._target_file.remove()
        if self._server:
            self._server.close()
        closing = time.monotonic()
        self.last_scan()
        self.keeper.close()
        if self._push:
            self._push.close()
        self.teller.wait_for_receivers(closing)

    def last_scan(self) -> Scan | None:
        """Judge once more, and tell all that was held back."""
        self.judge.wait_for_peers(self.monitor.scan)
        self._is_closing = True
        return self.monitor.scan()

    def _diagnose(self, scan: Scan) -> None:
        self._views, self._judged_at = views_of(scan), time.monotonic()
        self.judge.update(self._views, scan.time, is_last=self._is_closing)

    def _record(self, scan: Scan) -> None:
        self.keeper.note(scan.ranks, self._views, scan.time, self.judge.verdicts(self.teller.held_back()))

    def _extend_curves(self) -> None:
        if not self.monitor.latest or time.monotonic() < self._next_curves_check:
            return
        # Asking the keeper takes a pass over every run, so its answer is trusted for a moment.
        if (seconds := self.keeper.seconds_to_next_scan(time.time())) > 0:
            self._next_curves_check = time.monotonic() + min(seconds, _SECOND_LOOK_SECONDS)
            return
        with self.keeper.extra_scan():
            if self.keeper.records and time.monotonic() - self._judged_at >= _RECORD_JUDGING_SECONDS:
                self.monitor.scan()
            else:
                with contextlib.suppress(OSError):  # The monitor reports that.
                    scan = self.scanner.scan()
                    self.keeper.note(scan.ranks, views_of(scan), scan.time, {})

    def _tell(self, scan: Scan) -> None:
        self.teller.tell(list(filter(self.is_to_be_told, self.judge.findings)), scan.time, is_last=self._is_closing)

    def _look_again(self) -> None:
        if self.teller.wants_scan(time.time()):
            self.monitor.scan()

    def _restore_target_file(self) -> None:
        if self._target_file:
            self._target_file.restore()


def log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logger.setLevel(logging.INFO)
