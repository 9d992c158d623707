"""What a file's path says about its job and rank."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from otel_train.model.text import MAX_NAME_LENGTH, as_label, shorten
from otel_train.model.vocabulary import PHASES

_RANK_IN_NAME = re.compile(r"(?:^|[._-])(?:worker_|workerlog\.|rank[_.-]?)(\d{1,7})(?=$|[._-])", re.IGNORECASE)
_RANK_FOLDER = re.compile(r"(?:rank_?|worker_|device_?|train_parallel)(\d{1,7})")
_TORCHRUN_FOLDERS = re.compile(r"(.*)/attempt_\d+/(\d{1,7})")
_EXTENSION = re.compile(r"(\.(log|txt|out|err|stdout|stderr|csv|tsv|jsonl?))+$", re.IGNORECASE)
# Names that say nothing about the job, so that the folder's is taken.
_GENERIC = re.compile(
    r"|\d+|train(ing)?|logs?|out(put)?|std(out|err)|console|nohup|metrics|progress|version_\d+|(lightning|csv)_logs|csv"
    r"|tensorboard|tb|runs",
    re.IGNORECASE,
)


class Origin(NamedTuple):
    group: str  # equal for the files of one job
    source: str  # equal for files that continue one another
    name: str
    rank: int | None


def origin_of(path: str) -> Origin:
    folder, file = os.path.split(path)
    source, rank = path, None
    if "tfevents" in file:
        source, file = folder, ""
        while os.path.basename(folder).lower() in (*PHASES, "tensorboard"):
            folder = os.path.dirname(folder)
    elif file == "progress.json":
        file = ""
    if attempt := _TORCHRUN_FOLDERS.fullmatch(folder):
        folder, rank, source = attempt[1], int(attempt[2]), f"{attempt[1]}/{attempt[2]}/{file}"
    elif ranked := _RANK_FOLDER.fullmatch(os.path.basename(folder)):
        folder, rank = os.path.dirname(folder), int(ranked[1])
    if named := _RANK_IN_NAME.search(file):
        file, rank = file[: named.start()] + file[named.end() :], int(named[1])
    stem = _EXTENSION.sub("", file).strip("._-")
    stem = "" if stem in ("stdout", "stderr") else stem
    name = next((part for part in (stem, *reversed(folder.split("/"))) if not _GENERIC.fullmatch(part)), "log")
    return Origin(f"{folder}/{stem}", source, as_label(shorten(name, MAX_NAME_LENGTH)), rank)
