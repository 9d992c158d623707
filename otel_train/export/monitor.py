"""The exporter's one loop: it scans the state directory, and hands the scan to each output."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from otel_train.store.scanner import Scan, Scanner

logger = logging.getLogger("otel_train")

POLL_SECONDS = 0.1

Output = Callable[[Scan], object]


class PeriodicTask(NamedTuple):
    """Work that needs no scan, such as trying a taken port again."""

    name: str
    seconds: float
    action: Callable[[], object]


class Monitor:
    """Runs the loop. Scrapes and OTLP pushes are not among its outputs: they scan for themselves, to be current."""

    def __init__(
        self,
        scanner: Scanner,
        monotonic: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self.latest: Scan | None = None  # This is None while the directory cannot be read.
        self._scanner = scanner
        self._monotonic = monotonic
        self._sleep = sleep
        self._outputs: dict[str, Output] = {}
        self._failing: set[str] = set()
        self._directory_problem = ""

    def add_output(self, name: str, output: Output) -> None:
        """Hand every later scan to `output`. The log uses the name if it fails."""
        self._outputs[name] = output

    def run(self, scan_seconds: float, until: Callable[[], bool], tasks: Sequence[PeriodicTask] = ()) -> None:
        """Scan, and do each task, at once and then at its interval. `until` is asked often, so it must be cheap."""
        due = dict.fromkeys((*tasks, PeriodicTask("the scan", scan_seconds, self.scan)), self._monotonic())
        while not until():
            for task in due:
                if (now := self._monotonic()) >= due[task]:
                    due[task] = now + task.seconds
                    self._isolate(task.name, task.action)
            self._sleep(POLL_SECONDS)

    def scan(self) -> Scan | None:
        """Scan now, remove expired ranks, and call the outputs. Returns None if the directory cannot be read."""
        try:
            scan = self._scanner.scan(remove_expired=True)
        except OSError as error:
            if str(error) != self._directory_problem:
                logger.warning("Cannot read the state directory: %s", error)
            self.latest, self._directory_problem = None, str(error)
            return None
        self.latest, self._directory_problem = scan, ""
        for name, output in self._outputs.items():
            self._isolate(name, functools.partial(output, scan))
        return scan

    def _isolate(self, name: str, action: Callable[[], object]) -> None:
        """Keep a failure from stopping the rest. It is logged once, and again only after a success."""
        try:
            action()
        except Exception:
            if name not in self._failing:
                logger.exception("Error in %s. The exporter goes on, and will try it again.", name)
            self._failing.add(name)
        else:
            self._failing.discard(name)
