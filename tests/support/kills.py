"""Kills writers and their exporter at random moments, under constant scraping, and notes all that goes wrong."""

import math
import mmap
import os
import random
import signal
import sys
import threading
import time
from http.client import HTTPException

from otel_train import Run
from tests.support.metrics import Metrics
from tests.support.system import ROOT, wait_for

RANKS = 3  # and one more that is killed only at the end
# No byte of one is in the same place in the other, so a torn value is neither.
LOSSES = (1.2345678901234567, -98765.43210987654)
_COUNTERS = ("_total", "_count", "_sum", "_bucket")


def _train(rank, nans):
    run = Run("job", run_id="a", rank=rank)
    for step in range(1, sys.maxsize):
        is_nan = step % 50 == 0
        run.step(math.nan if is_nan else LOSSES[step % 2], tokens=3, values={"figure": LOSSES[step % 2]})
        nans[rank] += is_nan
        if step % 500 == 0:
            with run.stage("evaluating"):
                run.log({f"name {step % 100_000}": LOSSES[0]})
            time.sleep(0.001)


def _supervise():
    """In a process without threads, which can fork a writer in a millisecond. Each line names a rank to kill."""
    nans, pids = memoryview(mmap.mmap(-1, 8 * (RANKS + 1))).cast("q"), {}

    def start(rank):
        if not (pid := os.fork()):
            try:
                _train(rank, nans)
            finally:
                sys.excepthook(*sys.exc_info())
                os._exit(1)
        pids[rank] = pid

    for rank in range(RANKS + 1):
        start(rank)
    for line in sys.stdin:
        rank, again = map(int, line.split())
        os.kill(pids[rank], signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(pids[rank], 0)[1])
        print(status, nans[rank], flush=True)
        if again:
            start(rank)


class Kills:
    def __init__(self, processes, env):
        self.faults, self.scrapes, self.of_exporter = [], 0, 0
        self._processes, self._env = processes, env
        self._exporter = processes.serve(env=env)
        self._url = self._exporter.url
        self._writers = processes.start(sys.executable, "-m", __name__, env={**env, "PYTHONPATH": ROOT})
        self._kills, self._known_nans = [0] * (RANKS + 1), [0] * (RANKS + 1)
        self._counters, self._is_over = {}, False

    def run(self, count, seed=0):
        chance, scraper = random.Random(seed), threading.Thread(target=self._keep_scraping)
        wait_for(lambda: len(Metrics.fetch(self._url).select("training_step")) > RANKS)
        scraper.start()
        try:
            for _ in range(count):
                # Short waits hit a rank as it claims its file and takes the last attempt's counters over.
                time.sleep(chance.choice([0.005, 0.05, 0.2]) * chance.random())
                self._kill_exporter() if chance.random() < 0.2 else self._kill_writer(chance.randrange(RANKS))
            for rank in range(RANKS + 1):
                self._kill_writer(rank, again=False)
        finally:
            self._is_over = True
            scraper.join()
        self._check_end()

    def _kill_exporter(self):
        self._note_if(self._exporter.stop() != -signal.SIGKILL, "the exporter had died by itself")
        self._note_if(self._exporter.log.splitlines()[1:], f"the exporter said: {self._exporter.log}")
        self._exporter = self._processes.serve(env=self._env, port=self._url.rpartition(":")[2])
        self.of_exporter += 1

    def _kill_writer(self, rank, again=True):
        print(rank, int(again), file=self._writers.stdin, flush=True)
        status, self._known_nans[rank] = map(int, self._writers.line().split())
        self._kills[rank] += 1
        self._note_if(status != -signal.SIGKILL, f"rank {rank} had ended by itself, with {status}")

    def _keep_scraping(self):
        while not self._is_over:
            known_nans = list(self._known_nans)
            try:
                self._check(Metrics.fetch(self._url), known_nans)
                self.scrapes += 1
            except (ConnectionError, HTTPException):
                time.sleep(0.01)
            except Exception as error:
                self._note_if(not isinstance(getattr(error, "reason", None), ConnectionError), repr(error))
                time.sleep(0.01)

    def _check(self, metrics, known_nans):
        for name, labels, value, *_ in metrics.samples:
            series = (name, *labels.values())
            if name.startswith("training_") and name.endswith(_COUNTERS):
                self._note_if(not value >= self._counters.get(series, 0), f"{series} went back to {value}")
                self._counters[series] = value
            elif name in ("training_loss", "training_value"):
                self._note_if(value not in LOSSES and not math.isnan(value), f"{series} is torn: {value}")
        counted = metrics.by("rank", "training_nonfinite_losses_total", phase="train")
        for rank, known in enumerate(known_nans):
            self._note_if(not counted.get(str(rank), -1) >= known, f"rank {rank} or one of its NaNs is missing")
        self._note_if(any(metrics.by("reason", "otel_train_files_skipped").values()), "a file was skipped")

    def _check_end(self):
        metrics = Metrics.fetch(self._url)
        self._check(metrics, self._known_nans)
        for rank, (known, kills) in enumerate(zip(self._known_nans, self._kills, strict=True)):
            # A kill can come between our count and the script's.
            invented = metrics.value("training_nonfinite_losses_total", rank=rank, phase="train") > known + kills
            self._note_if(invented, f"rank {rank} has too many NaNs")
            deaths, restarts = metrics.summary(f"failures_total rank={rank}", f"restarts_total rank={rank}").values()
            self._note_if(not kills >= deaths == restarts + 1, f"rank {rank}: {deaths} deaths, {restarts} restarts")
        self._note_if(self._writers.log, f"a writer said: {self._writers.log}")

    def _note_if(self, is_wrong, fault):
        if is_wrong:
            self.faults.append(fault)


if __name__ == "__main__":
    _supervise()
