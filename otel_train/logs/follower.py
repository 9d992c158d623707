"""Follows the files that match some patterns."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Sequence

from otel_train.logs.allowance import Allowance, raise_descriptor_limit
from otel_train.logs.checkpoint import Checkpoint
from otel_train.logs.logbook import Logbook, LogOptions
from otel_train.logs.publisher import Publisher
from otel_train.logs.ranks import open_end
from otel_train.logs.search import Search
from otel_train.logs.stream import UNRECOGNISED, Stream
from otel_train.logs.writers import Writers
from otel_train.model.warnings import Warnings
from otel_train.store.directory import StateDirectory
from otel_train.store.scanner import OwnSample

POLL_SECONDS = 1.0
# A sweep looks for new files and at every log. The polls between sweeps look only at logs that have grown lately.
_SWEEP_SECONDS = 2.0
_LATELY_SECONDS = 60.0
# Up to this many logs, each save is a whole one.
_FEW_LOGS = 32
_PATIENCE_SECONDS = 5.0  # before saying that a file gives nothing


class Follower:
    def __init__(
        self,
        patterns: Sequence[str],
        directory: StateDirectory,
        options: LogOptions,
        retain: float,
        wall: Callable[[], float] = time.time,
        descriptors: int | None = None,
    ) -> None:
        """`descriptors` is the limit on open files. By default the process's own is raised, and used."""
        patterns = sorted(os.path.abspath(os.path.expanduser(pattern)) for pattern in patterns)
        self._searches = [Search(pattern) for pattern in patterns]
        self._allowance = Allowance.of(descriptors or raise_descriptor_limit())
        self._wall = wall
        self._retain = retain
        self._checkpoint = Checkpoint(directory, (patterns, options.name, options.run_id))
        saved = self._checkpoint.load()
        try:
            self._logbook, self._since = Logbook(options, saved), float(saved.get("since", wall()))
        except (AttributeError, LookupError, TypeError, ValueError):
            self._checkpoint.warn_unusable()
            self._logbook, self._since, saved = Logbook(options, {}), wall(), {}
        self._warnings = Warnings()
        self._publisher = Publisher(
            directory, options.gpu_memory_limit, retain, self._since, self._warnings, self._allowance.ranks
        )
        self._writers = Writers()
        self._has_looked = bool(saved)
        self._swept = 0.0
        self._lively: list[Stream] = []
        self._open: set[Stream] = set()
        self._paths: dict[str, set[str]] = {}  # by source
        # Only these jobs can change with time alone. The others wait for news in their logs.
        self._watched = {job.run_id for job in self._logbook.jobs.all()}
        self._changed_paths: set[str] = set()  # since the last whole save
        self._changed_jobs: set[str] = set()
        self._saved_removals: int | None = None
        self._unsaved = True
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._own_samples: tuple[OwnSample, ...] = ()

    def own_samples(self) -> tuple[OwnSample, ...]:
        return self._own_samples

    def start(self) -> None:
        self.poll()
        threading.Thread(target=self._keep_polling, name="otel-train-logs", daemon=True).start()

    def poll(self, *, ending: bool = False) -> bool:
        """One turn for each file. Returns whether more is waiting. `ending`: errors need not wait to be confirmed."""
        with self._lock:
            if self._stopped.is_set():
                return False
            now, logbook = self._wall(), self._logbook
            logbook.rotations.forget()
            exited: set[str] = set()
            if ending or not 0 <= now - self._swept < _SWEEP_SECONDS:
                self._search(now)
                # This comes before the reading, so that a writer's last lines are known when its exit is.
                exited = self._exited_sources(now)
                changed, loading = self._read(list(logbook.streams.values()), now)
                self._review(now)
            else:
                changed, loading = self._read(self._lively, now)
            jobs = logbook.jobs.among(self._watched | changed | loading)
            for job in jobs:
                if exited & open_end.sources_of_steps(job):
                    open_end.end_with_writers(job, exited, now)
                    changed.add(job.run_id)
                if job.run_id not in loading and job.settle(now, final=ending):
                    changed.add(job.run_id)
            chosen = self._publisher.choose(jobs, loading, now)
            in_doubt = {job.run_id for job in jobs if any(rank.life.suspicion for rank in job.ranks.values())}
            self._watched = {key.run_id for key in chosen} | in_doubt | loading
            if changed or self._unsaved:
                self._own_samples = logbook.own_samples()
            # First, so that no counter is served that a restart would take back.
            self._save(changed)
            self._publisher.publish(chosen, changed - loading, now)
            return any(stream.is_behind for stream in self._lively)

    def close(self) -> None:
        with self._lock:
            self._stopped.set()
            self._publisher.close()
            self._logbook.close()
            self._checkpoint.close()

    def _keep_polling(self) -> None:
        pause = 0.0
        while not self._stopped.wait(pause):
            try:
                pause = 0.001 if self.poll() else POLL_SECONDS
            except Exception as error:
                pause = POLL_SECONDS
                self._warnings.unexpected(error)

    def _search(self, now: float) -> None:
        self._swept, logbook = now, self._logbook
        if [search for search in self._searches if search.refresh(now)]:
            known = len(logbook.streams)
            logbook.discover(set().union(*(search.files for search in self._searches)), is_new=self._has_looked)
            if len(logbook.streams) != known or not self._paths:
                self._index_sources()
        for search in self._searches:
            if not self._has_looked and not any(map(os.path.isfile, search.files)):
                self._warnings.once(f"No file matches {search.pattern} yet.")
        self._has_looked = True

    def _index_sources(self) -> None:
        self._paths = {}
        for path, stream in self._logbook.streams.items():
            self._paths.setdefault(stream.origin.source, set()).add(path)

    def _exited_sources(self, now: float) -> set[str]:
        # A job that stops short of an end that its log would show has not finished, and is left to stall.
        jobs = filter(open_end.is_open_ended, self._logbook.jobs.among(self._watched))
        sources = {source for job in jobs for source in open_end.sources_of_steps(job)}
        return self._writers.exited({source: self._paths.get(source, ()) for source in sources}, now)

    def _read(self, streams: list[Stream], now: float) -> tuple[set[str], set[str]]:
        """Return the ids of the jobs that have news, and of those whose old lines are still being read."""
        read, lively = [], []
        for stream in streams:
            problem = stream.problem
            if stream.poll(now) or stream.problem != problem:
                read.append(stream)
            if stream.is_behind or now - stream.written < _LATELY_SECONDS:
                lively.append(stream)
            if not stream.cursor.is_open:
                self._open.discard(stream)
            elif stream in self._open or len(self._open) < self._allowance.open_logs:
                self._open.add(stream)
            else:
                stream.cursor.close()
        self._lively = lively
        changed, loading = set(), set()
        for stream in read:
            self._unsaved = True
            self._changed_paths.add(stream.path)
            self._writers.note_growth(stream.origin.source)
            if job := self._logbook.jobs.of(stream.origin):
                changed.add(job.run_id)
                loading |= {job.run_id} if stream.in_backlog else set()
        return changed, loading

    def _review(self, now: float) -> None:
        """Forget the logs that are long gone, and tell of those that give nothing."""
        gone = set()
        for path, stream in self._logbook.streams.items():
            if stream.present != now and now - max(stream.present, stream.written) > self._retain:
                gone.add(path)
            elif stream.status == UNRECOGNISED and stream.cursor.offset and now - stream.found >= _PATIENCE_SECONDS:
                stream.warn(stream.unrecognised() + " It is still followed.")
        if gone:
            self._logbook.forget(gone)
            self._index_sources()
            self._lively = [stream for stream in self._lively if stream.path not in gone]
            self._open = {stream for stream in self._open if stream.path not in gone}
            self._unsaved = True

    def _save(self, changed: set[str]) -> None:
        logbook, exists = self._logbook, self._checkpoint.exists()
        self._changed_jobs |= changed
        self._unsaved |= bool(changed) or not exists
        if not self._unsaved:
            return
        # Changes cannot tell of a removal, and they save little once they hold a good part of the logs.
        is_small = len(logbook.streams) > max(_FEW_LOGS, 8 * len(self._changed_paths))
        try:
            if exists and is_small and self._saved_removals == logbook.jobs.removals:
                changes = logbook.as_json(self._changed_paths)
                changes["jobs"].update({job.run_id: job for job in logbook.jobs.among(self._changed_jobs)})
                self._checkpoint.save_changes(changes)
            else:
                self._checkpoint.save({**logbook.as_json(logbook.streams), "since": self._since})
                self._saved_removals, self._changed_paths, self._changed_jobs = logbook.jobs.removals, set(), set()
            self._unsaved = False
        except OSError as error:
            self._warnings.once(f"Cannot save the place in the logs ({error.strerror}), so a restart may read more.")
