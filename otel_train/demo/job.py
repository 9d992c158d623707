"""Starts the demo's training job."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import IO

from otel_train import settings
from otel_train.demo.memory_limit import limited_memory
from otel_train.store.directory import StateDirectory

RANKS = 2
FAULTS = ("nan", "kill", "hang", "leak", "straggler")
FAULTY_RANK = 1


@contextlib.contextmanager
def training_job(
    run_id: str, directory: StateDirectory, output: IO[bytes], **arguments: object
) -> Iterator[subprocess.Popen[bytes]]:
    """Run `train.py` under torchrun, with `arguments` as its options. The job does not outlive the block."""
    torchrun = [sys.executable, "-m", "otel_train.demo.torchrun", f"--nproc-per-node={RANKS}"]
    options = [f"--{name.replace('_', '-')}={value}" for name, value in arguments.items() if value is not None]
    environment = {**os.environ, settings.RUN_ID_VARIABLE: run_id, "OTEL_TRAIN_SERVE": "0"}
    if not directory.private:
        environment[settings.DIRECTORY_VARIABLE] = directory.path
    with contextlib.ExitStack() as stack:
        prefix = stack.enter_context(limited_memory()) if arguments.get("fault") == "leak" else []
        command = [*prefix, *torchrun, "-m", "otel_train.demo.train", *options]
        with subprocess.Popen(command, env=environment, stdout=output, stderr=output) as job:
            try:
                yield job
            finally:
                job.terminate()
