"""Where the state directory is, and how files in it are opened."""

from __future__ import annotations

import errno
import os
import stat

from otel_train import settings
from otel_train.model.warnings import suppress_ours

RANK_SUFFIX, LOCK_SUFFIX, SIGTERM_SUFFIX, DRAFT_SUFFIX = ".rank", ".lock", ".sigterm", ".draft"
STACK_SUFFIX, EXIT_SUFFIX, EVIDENCE_SUFFIX, WORKERS_SUFFIX = ".stack", ".exit", ".evidence", ".workers"
COMMAND_SUFFIX, PRINTED_SUFFIX = ".command", ".printed"


class StateDirectory:
    """A given directory, else `OTEL_TRAIN_DIR`, else the sidecar's, else one in memory for this user and job."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        shared = settings.variable(settings.DIRECTORY_VARIABLE) or settings.sidecars_directory()
        given = os.fspath(path) if path is not None else shared
        self.private = given is None
        self.scheduler_job = settings.scheduler_job_id()
        self.path = os.path.abspath(os.path.expanduser(given) if given else _default_path(self.scheduler_job))

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def create(self) -> None:
        if not self._exists():
            os.makedirs(self.path, 0o700, exist_ok=True)
            if not self.private:
                os.chmod(self.path, 0o755)
        self._check_owner()

    def names(self) -> list[str]:
        with suppress_ours(FileNotFoundError):
            self._check_owner()
            return os.listdir(self.path)
        return []

    def open_for_reading(self, name: str) -> int:
        return self._open(name, os.O_RDONLY)

    def open_for_writing(self, name: str, flags: int = 0, *, is_secret: bool = False) -> int:
        mode = 0o600 if self.private or is_secret else 0o644
        descriptor = self._open(name, os.O_RDWR | os.O_CREAT | flags, mode)
        # The umask must not hide a file from a sidecar with another UID. Only the owner may change the mode.
        with suppress_ours(OSError):
            os.fchmod(descriptor, mode)
        return descriptor

    def replace(self, name: str, text: str) -> None:
        """Readers see the old text or the new, and never a part."""
        with open(self.open_for_writing(name + DRAFT_SUFFIX, os.O_TRUNC), "w") as file:
            file.write(text)
        os.replace(self.file(name + DRAFT_SUFFIX), self.file(name))

    def holds(self, name: str, descriptor: int) -> bool:
        """Whether the name still leads to this open file."""
        status = self.status(name)
        return status is not None and os.path.samestat(status, os.fstat(descriptor))

    def status(self, name: str) -> os.stat_result | None:
        """The file's status, or None if there is no such file."""
        with suppress_ours(FileNotFoundError, NotADirectoryError):
            return os.lstat(self.file(name))
        return None

    def remove(self, name: str) -> None:
        with suppress_ours(FileNotFoundError):
            os.unlink(self.file(name))

    def _exists(self) -> bool:
        # os.path.isdir would swallow a signal handler's TimeoutError.
        with suppress_ours(OSError):
            return stat.S_ISDIR(os.stat(self.path).st_mode)
        return False

    def _open(self, name: str, flags: int, mode: int = 0) -> int:
        # O_NONBLOCK, or opening a FIFO would wait for ever.
        descriptor = os.open(self.file(name), flags | os.O_NOFOLLOW | os.O_NONBLOCK, mode)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise OSError(errno.EINVAL, "Not a regular file", self.file(name))
        return descriptor

    def _check_owner(self) -> None:
        # The default name can be guessed, so another user could have made it first.
        if self.private:
            status = os.lstat(self.path)
            if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
                raise PermissionError(errno.EPERM, "Not a directory of this user", self.path)


def _default_path(job: str | None) -> str:
    parent = "/dev/shm" if os.access("/dev/shm", os.W_OK) else settings.variable("TMPDIR") or "/tmp"
    name = f"otel-train-{os.geteuid()}"
    if job:
        name += "-" + job.replace(os.sep, "_")
    return os.path.join(parent, name)
