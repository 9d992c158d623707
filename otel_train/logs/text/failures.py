"""Lines that say that a job has ended badly."""

from __future__ import annotations

import re
from typing import Any

from otel_train import catalog
from otel_train.logs.record import Record
from otel_train.recording.endings import MAX_MESSAGE_LENGTH, TERMINATED, Ending, reason_in
from otel_train.recording.text import as_label, shorten

_EXCEPTION = re.compile(
    r"(?:[\w.-]{1,80}: |.{0,120}?\b(?:ERROR|CRITICAL)\b.{0,120}?[\]:|-] )??"
    r"(?:\w{1,80}\.){0,12}(?P<type>[A-Z_]\w{0,80}(?:Error|Exception|Interrupt)|Exception)"
    r"(?:\(\w{1,80}\))?(?::\s*(?P<message>.*)|\s*$)"
)
# At the end of a traceback, any class will do.
_ANY_CLASS = re.compile(r"(?:\w{1,80}\.){0,12}(?P<type>[A-Z_]\w{0,80})(?::\s*(?P<message>.*)|\s*$)")
_BEHIND_PREFIX = re.compile(r"[\]|-] (?:\w{1,80}\.){0,12}(?P<type>[A-Z]\w{0,80}(?:Error|Exception)): (?P<message>.*)")
_TRACEBACK = "Traceback (most recent call last)"
# What comes before a traceback that the program outlives.
_SURVIVED = re.compile(r"Exception ignored|Exception in thread|--- Logging error ---|\bWARN(ING)?\b|\bW\d{4} ")
_LAUNCHERS_OWN = ("ChildFailedError", "ProcessExitedException", "CalledProcessError")

# Ends with no Python exception. The reason follows from the text, unless one is given here.
_FATAL = {
    r"Watchdog caught collective operation timeout|Out of memory error on GPU|^\W{0,9}CUDA out of memory": "",
    r"terminate called after throwing|^ *what\(\): |Program terminated with an unrecoverable error": "",
    r"^F\d{4} |\bCheck failed: |\b[Ll]oss is (?i:nan|inf), stopping": "",
    r"Detected \S{1,9} oom[-_]kill event|srun: error: .{0,80}Out Of Memory": "oom",
    r"(^|\d )Killed( {2,}\S.*|\s*)$|srun: error: .{0,80}: Killed": "killed",
    r"Segmentation fault|Bus error|Fatal Python error": "killed",
}
_STOPPED = r"\*\*\* (JOB|STEP) .{0,120} CANCELLED AT|Received (Signals\.SIG(TERM|INT)|\S{1,2}) death signal"
_FATAL_PATTERNS = {re.compile(text): reason for text, reason in _FATAL.items()}
_STOPPED_PATTERN = re.compile(_STOPPED)
_ROOT_CAUSE = re.compile(r"Root Cause \(first observed failure\)|^ +(rank|exitcode) +: (-?\d{1,7})\b")
_STATED_RANK = re.compile(r"(?:^|\[)Rank (\d{1,7})[:\]]")

# Cheap enough for every shape. No line is looked at more closely without one of these, or a traceback under way.
HINT = re.compile(
    r"Exception|Interrupt|Traceback|rror|emory|Watchdog|terminate|what\(|^F\d|failed|stopping|oom|Killed|fault"
    r"|CANCELLED|death signal|Root Cause|^ +(rank|exitcode) +:"
)


def is_warning(text: str) -> bool:
    return bool(_SURVIVED.search(text, 0, 200))


class Failures:
    def __init__(self, state: dict[str, Any]) -> None:
        # For each speaker that is amid a traceback, whether the program will outlive it.
        self._tracebacks: dict[str, bool] = state.setdefault("tracebacks", {})
        self._root_cause: dict[str, int] = state.setdefault("root_cause", {})

    def in_traceback(self, speaker: str) -> bool:
        return speaker in self._tracebacks

    def give_up(self, speaker: str) -> None:
        self._tracebacks.pop(speaker, None)

    def read(self, text: str, speaker: str, after_warning: bool) -> Record | None:
        text = text[:2000]
        if _TRACEBACK in text:
            self._tracebacks[speaker] = after_warning or is_warning(text)
            return None
        if speaker in self._tracebacks:
            if raised := _EXCEPTION.match(text) or _ANY_CLASS.match(text) or _BEHIND_PREFIX.search(text):
                return None if self._tracebacks.pop(speaker) else _from_exception(raised)
            if text[:1].isspace():
                return None
        if summary := _ROOT_CAUSE.search(text):
            return self._from_summary(summary)
        if _STOPPED_PATTERN.search(text):
            return Record(ending=TERMINATED)
        if is_warning(text):
            return None
        if raised := _EXCEPTION.match(text):
            return _from_exception(raised)
        for fatal, reason in _FATAL_PATTERNS.items():
            if found := fatal.search(text):
                record = _failure("", text[found.start() :].strip(), reason or reason_in(text) or "exception")
                record.rank = _rank_in(text)
                return record
        return None

    def _from_summary(self, line: re.Match[str]) -> Record | None:
        """torchrun ends by naming the first rank to fail, and its exit code."""
        cause = self._root_cause
        if not line[1]:
            cause["rank"] = 0
        elif cause and line[1] == "rank":
            cause["rank"] = abs(int(line[2]))
        elif cause:
            code = int(line[2])
            message, reason = (f"Signal {-code}", catalog.KILLED) if code < 0 else (f"Exit code {code}", "exception")
            ending = TERMINATED if code == -15 else _failure("", message, reason).ending
            return Record(rank=cause.pop("rank"), ending=ending, from_launcher=True)
        return None


def _from_exception(raised: re.Match[str]) -> Record:
    kind, message = raised["type"], raised["message"] or ""
    if kind in ("KeyboardInterrupt", "SignalException"):
        return Record(ending=TERMINATED)
    record = _failure(kind, message, reason_in(f"{kind}: {message}") or "exception")
    record.rank, record.from_launcher = _rank_in(message), kind in _LAUNCHERS_OWN
    if step := re.search(r"\b(?:step|iteration):? (\d{1,15})\b", message):
        record.numbers["step"] = float(step[1])
    return record


def _failure(kind: str, message: str, reason: str) -> Record:
    state = catalog.KILLED if reason == catalog.KILLED else catalog.FAILED
    return Record(ending=Ending(state, reason, kind, as_label(shorten(message.strip(), MAX_MESSAGE_LENGTH))))


def _rank_in(text: str) -> int | None:
    stated = _STATED_RANK.search(text)
    return int(stated[1]) if stated else None
