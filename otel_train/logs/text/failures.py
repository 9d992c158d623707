"""Lines that say that a job has ended badly."""

from __future__ import annotations

import re
from typing import Any

from otel_train import catalog
from otel_train.logs.record import Record
from otel_train.logs.text import introductions
from otel_train.model.endings import TERMINATED, VAGUE_REASONS, printed_failure, reason_in
from otel_train.model.places import MAX_FRAMES, Frame, printed_frames, tidy_stack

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
_SURVIVED = re.compile(r"Exception ignored|Exception in thread|--- Logging error ---")
_WARNING = re.compile(r"\bWARN(ING)?\b|\bW\d{4} ")
_OF_AN_ERROR = re.compile(r"(?i)\b(retrying|ignor|skipping|caught|exception|error|failed|could not)|:\s*$")
_GOING_ON = r"(?i:retry|skip|(?<!try )reducing|continuing|recover|fall(ing)? back)"
_LAUNCHERS_OWN = ("ChildFailedError", "CalledProcessError")

# Ends with no Python exception. The reason follows from the text, unless one is given here.
_FATAL = {
    r"Watchdog caught collective operation timeout|Out of memory error on GPU|^\W{0,9}CUDA out of memory": "",
    r"terminate called after throwing|^ *what\(\): |Program terminated with an unrecoverable error": "",
    r"watchdog thread terminated with exception|found async exception when checking for NCCL errors": "",
    r"NCCL communicator (was aborted|encountered error)": "",
    # These speak of a timeout whatever the cause was.
    r"Some NCCL operations have failed|we are taking the entire process down": "exception",
    r"(\(either an error or timeout\)|failure) detected by watchdog": "exception",
    r"^F\d{4} |\bCheck failed: |\b[Ll]oss is (?i:nan|inf), stopping": "",
    r"Detected \S{1,9} oom[-_]kill event|srun: error: .{0,80}Out Of Memory": "oom",
    r"(^|\d )Killed( {2,}\S.*|\s*)$|srun: error: .{0,80}: Killed": "killed",
    r"Segmentation fault|Bus error|Illegal instruction|Fatal Python error|\bAborted +\(core dumped\)": "killed",
    r"(^|\d )(Aborted|Floating point exception|Killed: 9)( {2,}\S| ?\(core dumped|\s*$)": "killed",
    r"^zsh: (killed|abort) |Memory access fault by GPU": "killed",
    r"APPLICATION TERMINATED WITH THE EXIT STRING: (?!Terminated|Hangup|Interrupt)": "killed",
    r"mpi(run|exec) detected that one or more processes exited|^thread 'main' panicked at": "exception",
    r"exits with return code = -(?!15\b)|\bexited on signal (?!15\b)": "killed",
    r"PID \d{1,9} terminated with code -(?!15\b)": "killed",
    r"exits with return code = \d|srun: error: .{0,80}: Exited with exit code": "exception",
    r"watchdog got stuck for|Heartbeat monitor timed out": "collective_timeout",
    r"Model diverged with loss|Invalid loss, terminating training": "nonfinite",
    r"^- Memory not enough|^out of memory$|^TERM_MEMLIMIT: |PBS: job killed: v?mem ": "oom",
    rf"\b(ERROR|CRITICAL|FATAL|Error|error(?=:))\b(?!.*{_GOING_ON}).{{0,200}}(?i:out of memory)": "oom",
    r"^\[CUDA ERROR\] |\bError: Aborted from ": "",
}
_STOPPED = r"\*\*\* (JOB|STEP) .{0,120} CANCELLED AT|Received (Signals\.SIG(TERM|INT)|\S{1,2}) death signal"
_STOPPED += r"|(^|\d )Terminated( {2,}\S.*|\s*)$|`Termination signal` is detected"
_STOPPED += r"|^TERM_(RUNLIMIT|OWNER|ADMIN|PREEMPT): |PBS: job killed: walltime|terminated with signal SIGTERM"
_FATAL_PATTERNS = {re.compile(text): reason for text, reason in _FATAL.items()}
_STOPPED_PATTERN = re.compile(_STOPPED)
_ROOT_CAUSE = re.compile(r"Root Cause \(first observed failure\)|^ +(rank|exitcode) +: (-?\d{1,7})\b")
_STATED_RANK = re.compile(
    # In any other process group than the first, a rank is counted within that group.
    r"(?:^|\[|\[PG (?:ID )?0 [^\]]{0,60}?)(?i:rank):? ?(\d{1,7})[:\]]|noticed that process rank (\d{1,7})"
)
_SRUNS_TASK = re.compile(r"srun: error: \S{1,80} tasks? (\d{1,7})[:,-]")
# torch.multiprocessing.spawn says this before a process's traceback, or in an exception of its own if it has none.
_SPAWNED = re.compile(r"(?:^-- P|ProcessExitedException: p)rocess (\d{1,7}) terminated with (signal )?")
# Cheap enough for every shape. No line is looked at more closely without one of these, or a traceback under way.
HINT = re.compile(
    r"Exception|Interrupt|Traceback|rror|emory|Watchdog|terminate|what\(|^F\d|failed|stopping|oom|Killed|fault"
    r"|Illegal|Aborted|return code|on signal|diverged|Invalid loss|Terminat|watchdog"
    r"|NCCL|process down|Heartbeat|CANCELLED|death signal|Root Cause|^ +(rank|exitcode) +:|CUDA ERROR|^TERM_|PBS: "
    r"|point exception|^zsh: |EXIT STRING|processes exited|panicked"
)


def excuses_a_traceback(text: str) -> bool:
    return bool(_SURVIVED.search(text, 0, 200) or (_WARNING.search(text, 0, 200) and _OF_AN_ERROR.search(text[:400])))


def keep_tracebacks_apart(state: dict[str, Any]) -> None:
    """Let the next reader that shares this state have tracebacks of its own, which other streams cannot cut short."""
    state.update(tracebacks={}, frames={})


class Failures:
    def __init__(self, state: dict[str, Any]) -> None:
        # For each speaker that is amid a traceback, whether the program will outlive it.
        self._tracebacks: dict[str, bool] = state.setdefault("tracebacks", {})
        self._frames: dict[str, list[Frame]] = state.setdefault("frames", {})  # of those tracebacks so far
        self._root_cause: dict[str, int] = state.setdefault("root_cause", {})
        self._spawned: dict[str, int] = state.setdefault("spawned", {})  # whose traceback each speaker passes on
        self._named: dict[str, int | None] = state.setdefault("named", {})  # the rank of each speaker's last traceback

    def in_traceback(self, speaker: str) -> bool:
        return speaker in self._tracebacks

    def introduced_rank(self, text: str, speaker: str) -> int | None:
        """Return the rank that a traceback belongs to if it comes right after this line."""
        return self._named.get(speaker) if introductions.CHAIN.search(text) else introductions.rank_with_error(text)

    def give_up(self, speaker: str) -> None:
        self._spawned.pop(speaker, None)
        if self._tracebacks.pop(speaker, None) is not None:
            self._frames.pop(speaker, None)

    def read(self, line: str, speaker: str, excused: bool, introduced: int | None) -> Record | None:
        """Return the ending that a line shows, if any.

        `excused` says that the line before excuses a traceback, and `introduced` is the rank that it names.
        """
        # An error is recognised by the line's start. Its message is taken whole, so that no secret is cut in two.
        text = line[:2000]
        if _TRACEBACK in text:
            self._tracebacks[speaker] = excused or excuses_a_traceback(text)
            self._frames[speaker] = []
            own = introductions.rank_with_error(text)
            self._named[speaker] = introduced if own is None else own
            return None
        if _STOPPED_PATTERN.search(text):
            self.give_up(speaker)
            return Record(ending=TERMINATED)
        if spawned := _SPAWNED.search(text):
            return self._from_spawn(spawned, speaker)
        if speaker in self._tracebacks:
            if frames := printed_frames(text):
                self._frames[speaker] = [*frames, *self._frames.get(speaker, ())][:MAX_FRAMES]
                return None
            if raised := _EXCEPTION.match(text) or _ANY_CLASS.match(text) or _BEHIND_PREFIX.search(text):
                stack = tidy_stack(self._frames.pop(speaker, ()))
                record, survived = _from_exception(raised, line, stack), self._tracebacks.pop(speaker)
                if raised["type"] == "ProcessRaisedException":
                    return None  # The process's own traceback follows.
                record.rank, record.named_rank = self._spawned.get(speaker, record.rank), self._named.get(speaker)
                return None if survived and record.ending and record.ending.reason in VAGUE_REASONS else record
            if text[:1].isspace():
                return None
        if summary := _ROOT_CAUSE.search(text):
            return self._from_summary(summary)
        if _WARNING.search(text, 0, 200):
            return None
        if raised := _EXCEPTION.match(text):
            record = _from_exception(raised, line)
            # Libraries print such lines while they load.
            record.aside = bool(record.ending and record.ending.reason in VAGUE_REASONS)
            return record
        for fatal, reason in _FATAL_PATTERNS.items():
            if found := fatal.search(text):
                ending = printed_failure("", line[found.start() :].strip(), reason or reason_in(text))
                task = _SRUNS_TASK.search(text)
                return Record(rank=int(task[1]) if task else _rank_in(text), ending=ending, from_launcher=bool(task))
        return None

    def _from_spawn(self, line: re.Match[str], speaker: str) -> Record | None:
        self.give_up(speaker)
        if line[0].startswith("--"):
            self._spawned[speaker] = int(line[1])
            return None
        message = line.string[line.start(1) - len("process ") :].strip()
        ending = printed_failure("", message, catalog.KILLED if line[2] else "exception")
        return Record(rank=int(line[1]), ending=ending, from_launcher=True)

    def _from_summary(self, line: re.Match[str]) -> Record | None:
        """Read a line of torchrun's summary, which names the first rank to fail and its exit code."""
        cause = self._root_cause
        if not line[1]:
            cause["rank"] = 0
        elif cause and line[1] == "rank":
            cause["rank"] = abs(int(line[2]))
        elif cause:
            code = int(line[2])
            message, reason = (f"Signal {-code}", catalog.KILLED) if code < 0 else (f"Exit code {code}", "exception")
            ending = TERMINATED if code == -15 else printed_failure("", message, reason)
            return Record(rank=cause.pop("rank"), ending=ending, from_launcher=True)
        return None


def _from_exception(raised: re.Match[str], line: str, stack: tuple[Frame, ...] = ()) -> Record:
    kind, message = raised["type"], line[raised.start("message") :].strip() if raised["message"] else ""
    if kind in ("KeyboardInterrupt", "SignalException"):
        return Record(ending=TERMINATED)
    record = Record(ending=printed_failure(kind, message)._replace(stack=stack))
    record.rank, record.from_launcher = _rank_in(message), kind in _LAUNCHERS_OWN
    if step := re.search(r"\b(?:step|iteration):? (\d{1,15})\b", message):
        record.numbers["step"] = float(step[1])
    return record


def _rank_in(text: str) -> int | None:
    stated = _STATED_RANK.search(text)
    return int(stated[1] or stated[2]) if stated else None
