"""What an exception says about how a rank ended."""

import re
import signal
import sys
from collections.abc import Iterator
from typing import NamedTuple

from otel_train import catalog
from otel_train.model.messages import safe_message
from otel_train.model.places import Frame, is_own_file, printed_frames, stack_of_traceback, tidy_stack
from otel_train.model.text import as_label, shorten_middle
from otel_train.model.warnings import came_from_signal_handler

# These bound the search for a reason. A group can hold thousands of exceptions, and a message megabytes.
_MAX_EXCEPTIONS = 200
_LONGEST_SEARCHED = 20_000


class NonFiniteLossError(FloatingPointError):
    """The loss was NaN or infinite, and the run has `on_nonfinite="raise"`."""


class Ending(NamedTuple):
    state: str
    reason: str = ""
    type: str = ""
    message: str = ""
    exit_request: bool = False
    cause: str = ""  # the whole text of the exception that gave the reason; never store it, as it is not masked
    stack: tuple[Frame, ...] = ()  # where it was raised
    may_obey_sigterm: bool = False  # whether this is no failure if a SIGTERM came before it


COMPLETED = Ending(catalog.COMPLETE)
TERMINATED = Ending(catalog.TERMINATED)

# A shell reports these for a process that was asked to stop, and scripts that stop in good order imitate them.
STOPPED_STATUSES = tuple(128 + number for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM))

# Any other reason explains a failure better. A broken connection often only follows from another error.
VAGUE_REASONS = ("exception", "network")

# Each is matched against "TypeName: message" of the exception, and then of those behind it.
_REASONS = {
    "oom": r"^\w*MemoryError(:|$)|^ResourceExhaustedError:|out of (host |device )?memory|\bOOM\b|bad_alloc"
    r"|(can't|cannot|failed to|unable to) allocate memory|_ALLOC_FAILED|memory (is not|isn't|not) enough",
    "nonfinite": r"^NonFiniteLossError:|(\b|_)loss(\b|_).{0,80}\b(nan|inf|infinite|not finite|non-?finite)\b"
    r"|\b(nan|inf|non-?finite)\b.{0,80}(\b|_)loss\b|returned nan values|found (nan|inf) in local grad"
    r"|total norm .{0,80}non-finite",
    "hardware": r"uncorrectable (ecc|nvlink) error|cudaError(ECC|Nvlink)Uncorrectable|fallen off the bus|\bgpu is lost",
    # The death of the rank at the other end of a connection gives these errors too.
    "network": r"ncclRemoteError|remote process exited or there was a network error|\bNET/(IB|Socket)\b.{0,200}error"
    r"|\bsocket(Start|Poll)Connect\b|\b(nccl|gloo)\b.{0,200}connection (closed|reset) by (remote )?peer",
    "collective_timeout": r"collective operation timeout|timed out waiting \d+ ?ms for (send|recv)"
    r"|\b(nccl|gloo|hccl|monitoredBarrier)\b.{0,200}(timed out|timeout)|failed to pass monitoredBarrier"
    r"|timed out after \d+ seconds waiting for clients|^DistStoreError: .{0,200}wait timeout",
}
# Sweeps and early stopping raise classes of these names, such as Optuna's TrialPruned, to end training on purpose.
_STEERING = (
    r"\w*(Pruned|PruneTrial|EarlyStop|Stop(Training|Trial|Iteration)|(Training|Trial)(Stopped|Finished))\w*"
    r"|_TunerExitException"
)
# torchrun and schedulers signal a rank's data workers too, and torch raises this in a rank that outlives the signal.
# It cannot name the signal of a forkserver's worker, which is not the rank's child.
_WORKER_TERMINATED = r"DataLoader worker \(pid.*\) (is killed by signal: Terminated|exited unexpectedly$)"
_TRACEBACK = "Traceback (most recent call last):"


def ending_of(error: BaseException | None, *, is_uncaught: bool = False) -> Ending:
    """Return how a rank ended if this exception ended it. `is_uncaught` means that it ends the process too."""
    # Ctrl-C arrives there as a KeyboardInterrupt. A cancellation that gets so far is a crash, with status 1.
    is_stray = is_uncaught and _is_cancellation(error)
    error = _deciding_exception(error)
    if error is None or _is_success(error):
        return COMPLETED
    if _is_interruption(error) and not is_stray:
        return TERMINATED
    reason, source = _find_reason(error)
    cause = _root_cause(error) if source is None or source is error else source
    message = _message(error)
    # A process pool gives an error its own traceback as its cause, which would only repeat it.
    if cause is error or (message and f"\n{_text(error)}\n" in _message(cause)):
        message = safe_message(message)
    else:
        message = safe_message(message, type(cause).__name__, _message(cause))
    stack = _telling_stack(error, cause if source is not None else None)
    kind, source_text = as_label(type(error).__name__), "" if source is None else _text(source)
    is_exit = isinstance(error, SystemExit)
    lost_a_worker = reason == "exception" and _sigterm_may_have_ended_a_worker(error)
    may_obey = is_stray or lost_a_worker or (is_exit and came_from_signal_handler(error.__traceback__))
    return Ending(catalog.FAILED, reason, kind, message, is_exit, source_text, stack, may_obey)


def printed_failure(kind: str, message: str, reason: str | None = None) -> Ending:
    """Return the ending for an error that is known only as text. Unless given, the reason follows from that text."""
    reason = reason or reason_in(f"{kind}: {message}") or "exception"
    state = catalog.KILLED if reason == catalog.KILLED else catalog.FAILED
    return Ending(state, reason, kind, safe_message(message))


def reason_in(text: str) -> str | None:
    text, flags = shorten_middle(text, _LONGEST_SEARCHED), re.IGNORECASE | re.MULTILINE
    return next((reason for reason, pattern in _REASONS.items() if re.search(pattern, text, flags)), None)


def _sigterm_may_have_ended_a_worker(error: BaseException) -> bool:
    losses = [text for one in _with_those_behind(error) if (text := _message(one)).startswith("DataLoader worker (pid")]
    return bool(losses) and all(re.match(_WORKER_TERMINATED, text) for text in losses)


def _deciding_exception(error: BaseException | None) -> BaseException | None:
    """Look through exits that only pass on another exception, and through groups that hold nothing but exits."""
    for _ in range(10):  # a chain can be a cycle
        if error is None or _is_success(error):
            break
        if isinstance(error, SystemExit):
            # Hydra and torch.multiprocessing catch the real exception and exit with 1.
            handled = error.__context__
            if handled is None or isinstance(_exit_in_group(handled) or handled, (SystemExit, GeneratorExit)):
                break
            error = handled
        elif (member := _exit_in_group(error)) is not None:
            error = member
        else:
            break
    return error


def _exit_in_group(error: BaseException) -> BaseException | None:
    """Return the gravest member of a group that holds only exits and interruptions, and None for anything else."""
    waiting, exits = _members(error), []
    for _ in range(_MAX_EXCEPTIONS):
        if not waiting:
            break
        member = waiting.pop(0)
        if inner := _members(member):
            waiting += inner
        elif isinstance(member, (SystemExit, GeneratorExit)) or _is_interruption(member):
            exits.append(member)
        else:
            return None
    # Members that were not looked at may be failures.
    return None if waiting else min(exits, key=lambda one: (_is_success(one), _is_interruption(one)), default=None)


def _is_success(error: BaseException) -> bool:
    return isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and error.code in (None, 0))


def only_steers(error: BaseException | None) -> bool:
    """Whether the exception ends a trial or a loop on purpose. One that stands in for an OOM or a NaN does not."""
    if error is None or not any(re.fullmatch(_STEERING, kind.__name__) for kind in type(error).__mro__):
        return False
    return all(reason_in(_text(one)) is None for one in _with_those_behind(error) if one is not error)


def _telling_stack(error: BaseException, explanation: BaseException | None) -> tuple[Frame, ...]:
    """Return the stack, of all in the exception's chain, that best shows the user's line."""
    # An exception that was merely being handled says less than one that was named with `raise ... from`.
    named = [error]
    while (cause := named[0].__cause__) is not None and len(named) < _MAX_EXCEPTIONS:
        named.insert(0, cause)
    candidates = [*([] if explanation is None else [explanation]), *_members(error)[:1], *named]
    stacks = (_stack(one) for one in (*candidates, *_with_those_behind(error)))
    return next((stack for stack in stacks if any(is_own_file(frame.file) for frame in stack)), _stack(error))


def _stack(error: BaseException) -> tuple[Frame, ...]:
    """A data worker's or a process pool's error has its own traceback in its message, and those frames come first."""
    _, has_traceback, printed = _message(error)[-_LONGEST_SEARCHED:].rpartition(_TRACEBACK)
    remote = printed_frames(printed)[::-1] if has_traceback else []
    return tidy_stack([*remote, *stack_of_traceback(error.__traceback__)])


def _is_interruption(error: BaseException) -> bool:
    is_stop = isinstance(error, SystemExit) and isinstance(error.code, int) and error.code in STOPPED_STATUSES
    return is_stop or isinstance(error, KeyboardInterrupt) or _is_cancellation(error)


def _is_cancellation(error: BaseException | None) -> bool:
    # asyncio turns Ctrl-C into a cancellation. It is slow to import, and cannot have raised one unless it is loaded.
    return isinstance(error, getattr(sys.modules.get("asyncio.exceptions"), "CancelledError", ()))


def _find_reason(error: BaseException) -> tuple[str, BaseException | None]:
    """Return the reason, and the exception that gave it."""
    fallback: tuple[str, BaseException | None] = ("exception", None)
    for one in _with_those_behind(error):
        reason = reason_in(_text(one))
        if reason and reason not in VAGUE_REASONS:
            return reason, one
        if reason and fallback[1] is None:
            fallback = reason, one
    return fallback


def _with_those_behind(error: BaseException) -> Iterator[BaseException]:
    """Yield the exception, and then its members and causes, the nearest first and each once."""
    found = [error]
    seen = {id(error)}
    for one in found:
        yield one
        for other in _behind(one):
            if id(other) not in seen and len(found) < _MAX_EXCEPTIONS:
                seen.add(id(other))
                found.append(other)


def _root_cause(error: BaseException) -> BaseException:
    """Follow causes, and the first error of each group, to their end. An exit or an interruption explains nothing."""
    seen = {id(error)}
    while len(seen) < _MAX_EXCEPTIONS:
        causes = [
            one for one in _behind(error) if id(one) not in seen and (isinstance(one, Exception) or _members(one))
        ]
        if not causes:
            break
        error = causes[0]
        seen.add(id(error))
    return error


def _behind(error: BaseException) -> list[BaseException]:
    cause = error.__cause__
    if cause is None and not error.__suppress_context__:
        cause = error.__context__
    return _members(error) if cause is None else [*_members(error), cause]


def _members(error: BaseException) -> list[BaseException]:
    """Return a group's exceptions. Python 3.10 has no class for groups, so they are known by their attribute."""
    try:
        members = getattr(error, "exceptions", ())
    except Exception:
        return []
    if not isinstance(members, (tuple, list)):
        return []
    # One more than is ever looked at, so that the caller can tell that there are too many.
    return [member for member in members[: _MAX_EXCEPTIONS + 1] if isinstance(member, BaseException)]


def _text(error: BaseException) -> str:
    return f"{type(error).__name__}: {_message(error)}"


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""
