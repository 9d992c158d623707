"""The place in each log and all that was read up to there, saved as one so that a restart counts nothing twice.

Among many logs, those that have changed go to a second file, so that one live log does not rewrite thousands of others.
That file names the whole save that it amends, and counts only with it.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
from typing import Any

from otel_train.digests import digest
from otel_train.logs.record import LogError
from otel_train.store import locks
from otel_train.store.directory import StateDirectory

logger = logging.getLogger("otel_train")

VERSION = 1


class Checkpoint:
    def __init__(self, directory: StateDirectory, subject: object) -> None:
        """Followers of one `subject` continue one another, and exclude one another."""
        self._directory = directory
        stem = "logs-" + digest(ascii(subject).encode(), 8)
        self._name, self._changes = f"{stem}.json", f"{stem}.changes"
        self._save_id = ""
        try:
            directory.create()
            lock = locks.acquire(directory, f"{stem}.lock", 0)
        except OSError as error:
            raise LogError(
                f"Following needs to write to {directory.path} ({error.strerror}). Choose another --dir."
            ) from error
        if lock is None:
            raise LogError(f"Another exporter follows these logs in {directory.path}.")
        self._lock = lock

    def load(self) -> dict[str, Any]:
        try:
            saved = self._read(self._name)
            if saved["version"] == VERSION:
                self._amend(saved)
                return saved
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, LookupError, TypeError):
            pass
        self.warn_unusable()
        return {}

    def exists(self) -> bool:
        return os.path.exists(self._directory.file(self._name))

    def warn_unusable(self) -> None:
        logger.warning("Cannot use %s, so the logs are read from their start.", self._directory.file(self._name))

    def save(self, state: dict[str, Any]) -> None:
        self._directory.create()
        save_id = os.urandom(8).hex()
        self._directory.replace(self._name, json.dumps({"version": VERSION, "id": save_id, **state}, default=vars))
        self._save_id = save_id
        self._directory.remove(self._changes)

    def save_changes(self, state: dict[str, Any]) -> None:
        """Save all that has changed since the last `save`. Each of the state's values is a table."""
        self._directory.replace(self._changes, json.dumps({"id": self._save_id, "tables": state}, default=vars))

    def close(self) -> None:
        self._lock.release()

    def _read(self, name: str) -> dict[str, Any]:
        with open(self._directory.open_for_reading(name)) as file:
            saved: dict[str, Any] = json.load(file)
        return saved

    def _amend(self, saved: dict[str, Any]) -> None:
        with contextlib.suppress(FileNotFoundError):
            changes = self._read(self._changes)
            if changes["id"] == saved.get("id"):
                for name in changes["tables"]:
                    saved[name] = {**saved[name], **changes["tables"][name]}
