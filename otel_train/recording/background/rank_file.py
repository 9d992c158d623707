"""Keeps a rank's file in the state directory, whatever happens to that directory."""

from __future__ import annotations

import time
from collections.abc import Callable

from otel_train.model.warnings import Warnings, pass_on_if_scripts_own, suppress_ours
from otel_train.recording import continuation
from otel_train.recording.process import exit_status, sigterm, stack_signal
from otel_train.store.claim import Claim, remove_ended
from otel_train.store.command import write_command
from otel_train.store.directory import StateDirectory
from otel_train.store.layout import DamagedFileError, RankKey
from otel_train.store.reader import asked_to_stop, read_rank
from otel_train.store.writer import RankWriter

_MAX_CLAIMANTS = 256
_SWEEP_SECONDS = 60.0


class RankFile:
    """Claims the rank and makes its writer. Nothing is visible until the first `refresh`."""

    def __init__(self, directory: StateDirectory, key: RankKey, warnings: Warnings, wall_time: float) -> None:
        self.directory = directory
        self._warnings = warnings
        self._claim: Claim | None = None
        self._next_sweep = 0.0
        with suppress_ours(OSError):  # `refresh` will meet the same error, and report it
            self._claim = self._claim_free_key(key)
        previous = self._claim.previous_attempt(wall_time) if self._claim else None
        self.goes_on = previous is not None and continuation.goes_on_with(previous)
        if previous and self.goes_on:
            self.writer = continuation.writer_after(previous, wall_time)
        else:
            self.writer = RankWriter(self._claim.key if self._claim else key, wall_time, previous)
        self._key = self.writer.attempt.key
        if self._claim:
            write_command(directory, self._key.stem)

    @property
    def is_claimed(self) -> bool:
        """Whether this attempt has the right to write the rank's files."""
        return self._claim is not None

    def is_intact(self) -> bool:
        """Take back the lock and the descriptors that the script has closed. Returns whether the file is in place."""
        sigterm.renew_descriptor()
        stack_signal.renew_descriptor()
        exit_status.renew_descriptor()
        with suppress_ours(OSError):
            return bool(self._claim and self._claim.renew() and self.writer.is_published(self.directory))
        return False

    def refresh(self) -> OSError | None:
        """Publish the file, for the first time or because it was deleted. Call this under the rank's lock."""
        try:
            if self._claim and not self._claim.renew():
                self._claim.release()
                self._claim = None
            self._claim = self._claim or Claim.take(self.directory, self._key)
            if self._claim:
                self._claim.publish(self.writer)
                stack_signal.watch(self.directory, self._key.stem)
                sigterm.watch(self.directory, self._key.stem)
        except OSError as error:
            pass_on_if_scripts_own(error)
            return error
        return None

    def make_room(self) -> None:
        """Remove expired ranks, which a sidecar with another UID cannot do. Call this outside the rank's lock."""
        from otel_train.store.scanner import Scanner

        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + _SWEEP_SECONDS
            with suppress_ours(OSError):
                Scanner(self.directory).scan(remove_expired=True)

    def warn_unwritable(self, error: OSError) -> None:
        self._warnings.once(
            f"Cannot write to the state directory {self.directory.path} ({error.strerror}), so metrics are "
            "missing until that changes. Training goes on. Choose another with OTEL_TRAIN_DIR.",
            "directory",
        )

    def asked_to_stop(self, wall_time: float) -> bool:
        return self._claim is not None and asked_to_stop(self.directory, self._key.stem, wall_time)

    def close(self) -> None:
        try:
            self.writer.flush()
            self.writer.withdraw()
            if self._claim:
                stack_signal.unwatch(self.directory, self._key.stem)
                sigterm.unwatch(self.directory, self._key.stem)
        finally:
            # This comes last, as the next attempt may start at once and has files of the same names.
            claim, self._claim = self._claim, None
            if claim:
                claim.release()

    def republish(self, save_evidence: Callable[[], None]) -> None:
        """After `close`, put the files in place once more as they now stand, unless the rank has started again."""
        with suppress_ours(OSError):
            if claim := Claim.take(self.directory, self._key):
                try:
                    latest = claim.previous_attempt(time.time())
                    if latest and latest.attempt == self.writer.attempt:
                        self._claim = claim
                        save_evidence()
                        claim.publish(self.writer)
                        self.writer.withdraw()
                finally:
                    self._claim = None
                    claim.release()

    def erase(self) -> None:
        """After `close`, delete the rank's files."""
        with suppress_ours(OSError, DamagedFileError):
            remove_ended(self.directory, read_rank(self.directory, self._key.stem, time.time()))

    def _claim_free_key(self, wanted: RankKey) -> Claim | None:
        for number in range(1, _MAX_CLAIMANTS + 1):
            key = wanted if number == 1 else wanted._replace(run_id=f"{wanted.run_id}~{number}")
            if claim := Claim.take(self.directory, key):
                if key != wanted:
                    self._warnings.once(
                        f"Rank {key.rank} of the run {key.run!r} with id {wanted.run_id!r} is already running, "
                        f"so this one has the id {key.run_id!r}. Pass another rank, name or run_id to Run."
                    )
                return claim
        self._warnings.once(
            f"{_MAX_CLAIMANTS} live processes are rank {wanted.rank} of the run {wanted.run!r} with id "
            f"{wanted.run_id!r}, which is the limit, so this one is not exported. Pass a rank or run_id to Run."
        )
        return None
