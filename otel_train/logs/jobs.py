"""Which job each file's records go to."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterable
from typing import Any

from otel_train.digests import digest
from otel_train.logs.origins import Origin
from otel_train.logs.ranks.job import Job
from otel_train.logs.record import Record


class Jobs:
    def __init__(self, name: str | None, run_id: str | None, saved: dict[str, Any]) -> None:
        """With a `run_id`, all files are of one job."""
        self.removals = 0
        self._name = name
        self._run_id = run_id
        self._by_id = {key: Job.restore(job) for key, job in saved.get("jobs", {}).items()}
        self._ids: dict[str, str] = saved.get("ids", {})  # by group
        self._fingerprints: dict[str, str] = saved.get("fingerprints", {})  # the group that had each first

    def all(self) -> list[Job]:
        return list(self._by_id.values())

    def among(self, run_ids: Iterable[str]) -> list[Job]:
        return [self._by_id[run_id] for run_id in sorted(run_ids) if run_id in self._by_id]

    def of(self, origin: Origin) -> Job | None:
        return self._by_id.get(self._ids.get(origin.group, ""))

    def add(self, record: Record, origin: Origin, now: float) -> Job:
        job = self.of(origin) or self._new_job(origin)
        if record.fingerprint:
            twin = self._by_id[self._ids[self._fingerprints.setdefault(record.fingerprint, origin.group)]]
            job = job if twin is job else self._merge(job, twin)
        job.add(record, origin, now)
        return job

    def keep_only(self, groups: set[str]) -> None:
        self.removals += 1
        self._ids = {group: run_id for group, run_id in self._ids.items() if group in groups}
        self._by_id = {run_id: self._by_id[run_id] for run_id in self._ids.values()}
        self._fingerprints = {text: group for text, group in self._fingerprints.items() if group in self._ids}

    def as_json(self, origins: Iterable[Origin]) -> dict[str, Any]:
        """Return the state of these files' jobs, for `json.dumps` with `default=vars`."""
        ids = {origin.group: self._ids[origin.group] for origin in origins if origin.group in self._ids}
        return {
            "jobs": {run_id: self._by_id[run_id] for run_id in ids.values()},
            "ids": ids,
            "fingerprints": {text: group for text, group in self._fingerprints.items() if group in ids},
        }

    def _new_job(self, origin: Origin) -> Job:
        # With the host, since containers all have their logs at the same path.
        place = os.fsencode(f"{socket.gethostname()}:{origin.group}")
        run_id = self._ids[origin.group] = self._run_id or digest(place, 6)
        return self._by_id.setdefault(run_id, Job(self._name or origin.name, run_id))

    def _merge(self, job: Job, twin: Job) -> Job:
        """Join two jobs whose files hold the same line, as a trainer's console and its own log do."""
        twin.ranks = {**job.ranks, **twin.ranks}
        del self._by_id[job.run_id]
        self.removals += 1
        self._ids = {group: twin.run_id if known == job.run_id else known for group, known in self._ids.items()}
        return twin
