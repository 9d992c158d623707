"""deploy/Dockerfile's steps without a container engine: its paths move into a folder, and its base is this host."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.system import ROOT


class Image:
    def __init__(self, folder):
        self.folder = folder
        text = (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", "")
        text = text.replace("/tmp/source", f"{folder}/source").replace("/opt/otel-train", f"{folder}/opt")
        steps = [line.split(" ", 1) for line in text.splitlines() if line and not line.startswith("#")]
        allowed = [line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")]
        variables = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        for instruction, arguments in steps:
            if instruction == "ARG":
                variables.update([arguments.split("=")])
            elif instruction == "RUN":
                subprocess.run(arguments, shell=True, check=True, env={**os.environ, **variables}, umask=0o022)
            elif instruction == "COPY" and not arguments.startswith("--from"):
                *sources, destination = arguments.split()
                assert set(sources) <= set(allowed), "the build context lacks these"
                for source in sources:
                    _copy(ROOT / source, Path(destination))
        shutil.rmtree(folder / "source")
        last = dict(steps)
        self.uid = int(last["USER"].partition(":")[0])
        self.entry_point = json.loads(last["ENTRYPOINT"])
        self.arguments = json.loads(last["CMD"])


def _copy(source, destination):
    if source.is_dir():
        shutil.copytree(source, destination, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        destination.mkdir(exist_ok=True)
        shutil.copy(source, destination)
