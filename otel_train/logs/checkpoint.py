"""The place in each log and all that was read up to there, saved as one so that a restart counts nothing twice."""

from __future__ import annotations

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
        self._name = f"{stem}.json"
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
            with open(self._directory.open_for_reading(self._name)) as file:
                saved: dict[str, Any] = json.load(file)
            if saved["version"] == VERSION:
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
        self._directory.replace(self._name, json.dumps({"version": VERSION, **state}, default=vars))

    def close(self) -> None:
        self._lock.release()
