"""Wraps torch's functions so that nothing of ours raises into them, and torch.compile sees none of it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from otel_train.recording.endings import NonFiniteLossError
from otel_train.recording.problems import Warnings

FAILED: Any = object()  # the result of a call that raised

_warnings = Warnings()


def shield(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, except that it does nothing while being traced, is never compiled, and only warns of its errors."""
    torch = sys.modules.get("torch")
    is_compiling = _find(torch, "compiler.is_compiling") or bool
    set_eval_frame = _find(torch, "_C._dynamo.eval_frame.set_eval_frame") or _nothing

    def shielded(*arguments: Any) -> Any:
        if is_compiling():
            return None
        # Called from a compiled region after a graph break, our frames would be compiled too.
        compiler = set_eval_frame(None)
        try:
            return function(*arguments)
        except NonFiniteLossError:
            raise
        except Exception as error:
            _warnings.unexpected(error)
            return None
        finally:
            if compiler is not None:
                set_eval_frame(compiler)

    _never_compile(shielded)
    return shielded


def wrap(
    owner: Any, path: str, before: Callable[..., Any] | None = None, after: Callable[..., Any] | None = None
) -> None:
    """Calls `before(arguments, keywords)` and `after(what before returned, result)`. A missing function is skipped."""
    parent, _, name = path.rpartition(".")
    owner = _find(owner, parent) if parent else owner
    original = getattr(owner, name, None)
    if owner is None or original is None:
        return
    first, last = before and shield(before), after and shield(after)

    @functools.wraps(original)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        token = first(arguments, keywords) if first else arguments
        result = FAILED
        try:
            result = original(*arguments, **keywords)
            return result
        finally:
            if last and token is not None:
                last(token, result)

    _never_compile(wrapper)
    setattr(owner, name, wrapper)


def argument(arguments: tuple[Any, ...], keywords: dict[str, Any], position: int, name: str) -> Any:
    return arguments[position] if len(arguments) > position else keywords.get(name)


def is_in_backward() -> bool:
    task = getattr(sys.modules["torch"]._C, "_current_graph_task_id", None)
    return task is not None and task() != -1


def _never_compile(function: Callable[..., Any]) -> None:
    """Importing torch._dynamo for its `disable` would take seconds, and that is a graph break."""
    frames = _find(sys.modules.get("torch"), "_C._dynamo.eval_frame")
    if hasattr(frames, "set_code_exec_strategy"):
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    elif hasattr(frames, "skip_code"):
        frames.skip_code(function.__code__)


def _find(owner: Any, path: str) -> Any:
    for name in path.split("."):
        owner = getattr(owner, name, None)
    return owner


def _nothing(*arguments: Any) -> None:
    pass
