"""Whether a rank runs, and how its attempts ended."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from otel_train import catalog
from otel_train.model.endings import VAGUE_REASONS, Ending
from otel_train.model.messages import safe_message
from otel_train.model.places import Frame

# Another file's lines may be read after an end, and still be from before it.
_SAME_MOMENT_SECONDS = 5.0
_FRAMES_THAT_CLEAR = 3
# Under `python -m`, up to 8 KiB of buffered lines reach the log after the traceback that has ended the process.
_BUFFERED_LINES = 400
# For this long after an end, errors and other ranks' silence are taken to be part of it.
AFTERMATH_SECONDS = 60.0


@dataclass
class Life:
    state: str = catalog.RUNNING
    started: float | None = None
    ended: float | None = None
    ended_by: str = ""  # the file that said so
    restarts: int = 0
    failures: dict[str, int] = field(default_factory=dict)  # by reason
    failed_at: dict[str, float] = field(default_factory=dict)
    last_failure: dict[str, str] = field(default_factory=dict)  # labels
    failure_stack: Sequence[Frame] = ()  # Once it has been saved and restored, each frame is a list.
    # An error that counts as a failure unless training goes on: scripts also print those that they outlive.
    suspicion: dict[str, Any] | None = None

    @classmethod
    def restore(cls, **saved: Any) -> Life:
        life = cls(**saved)
        # Release 1 saved messages unmasked.
        for failure in (life.last_failure, life.suspicion):
            if failure:
                failure["message"] = safe_message(failure["message"])
        return life

    @property
    def is_untroubled(self) -> bool:
        return self.state == catalog.RUNNING and not self.suspicion

    @property
    def has_failed(self) -> bool:
        return self.state in (catalog.FAILED, catalog.KILLED)

    def ended_long_before(self, time: float | None) -> bool:
        return time is not None and self.ended is not None and time > self.ended + AFTERMATH_SECONDS

    def suspect(self, ending: Ending, **circumstances: Any) -> None:
        """Note an error. Of the many that one failure prints, the first with a clear reason stays, or else the last."""
        # This is saved, so it leaves out the ending's cause, which is not masked.
        account = {name: getattr(ending, name) for name in ("state", "reason", "type", "message", "stack")}
        earlier = self.suspicion
        if earlier is None:
            self.suspicion = {**account, **circumstances, "doubts": 0}
            return
        if ending.reason not in VAGUE_REASONS:
            says_more = earlier["reason"] in VAGUE_REASONS
        elif ending.reason == "network":
            # A rank's peers print this after its own exception.
            says_more = earlier["reason"] == "exception" and not earlier["type"]
        else:
            says_more = earlier["reason"] == "exception" and bool(ending.type)
        # A process that aborts after an exception is also reported as killed.
        is_aftermath = ending.state == catalog.KILLED and earlier["type"]
        if says_more and not is_aftermath:
            earlier.update(account, step=circumstances["step"])
            if circumstances["named"] is not None:
                earlier["named"] = circumstances["named"]

    def doubt_suspicion(self, *, weakly: bool) -> None:
        assert self.suspicion
        self.suspicion["doubts"] += 1
        stack = self.suspicion.get("stack")
        # A traceback that was caught never reaches this frame.
        was_uncaught = stack and stack[-1][2] == "_run_module_as_main" and not self.suspicion["hearsay"]
        if self.suspicion["doubts"] >= (_BUFFERED_LINES if was_uncaught else _FRAMES_THAT_CLEAR if weakly else 1):
            self.suspicion = None

    def confirm_suspicion(self) -> dict[str, Any]:
        assert self.suspicion
        suspicion, self.suspicion = self.suspicion, None
        reason = suspicion["reason"]
        self.state, self.ended, self.ended_by = suspicion["state"], suspicion["time"], suspicion["source"]
        self.failures[reason] = self.failures.get(reason, 0) + 1
        if self.ended is not None:
            self.failed_at[reason] = self.ended
        self.last_failure = {name: suspicion[name] for name in ("reason", "type", "message")}
        self.failure_stack = suspicion.get("stack", ())
        return suspicion

    def end(self, state: str, time: float | None, source: str) -> None:
        # At Ctrl-C, asyncio prints the cancellation of its task before the KeyboardInterrupt.
        if state == catalog.TERMINATED and self.suspicion and self.suspicion["type"] == "CancelledError":
            self.suspicion = None
        if self.is_untroubled:
            self.state, self.ended, self.ended_by = state, time, source

    def is_after_end(self, time: float | None, source: str) -> bool:
        ended, ended_by = (
            (self.suspicion["time"], self.suspicion["source"]) if self.suspicion else (self.ended, self.ended_by)
        )
        return source == ended_by or (time is not None and ended is not None and time > ended + _SAME_MOMENT_SECONDS)

    def resume(self) -> None:
        self.state, self.ended = catalog.RUNNING, None

    def restart(self, time: float | None) -> None:
        self.resume()
        self.started = time
        self.restarts += 1

    def date_latest(self, time: float) -> None:
        self.started = self.started or time
        if self.suspicion and self.suspicion["time"] is None:
            self.suspicion["time"] = time
        if self.state != catalog.RUNNING and self.ended is None:
            self.ended = time
