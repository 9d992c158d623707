"""What the script's own frames tell: where a call came from, and the loss that a variable holds."""

from __future__ import annotations

from collections.abc import Iterator
from types import FrameType
from typing import Any

from otel_train.model.places import first_outside_frame

LOSS_VARIABLES = ("loss_value", "loss", "total_loss")

_MAX_SITES = 64
_CO_OPTIMIZED = 0x01  # `inspect` has this flag too, but is slow to import.


class Sites:
    """The places from which the script is known to train. A place is a whole stack, as helpers have many callers."""

    def __init__(self) -> None:
        self._known: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._known)

    def __contains__(self, site: int | None) -> bool:
        return site in self._known

    def add(self, site: int) -> None:
        if len(self._known) >= _MAX_SITES:
            self._known.clear()
        self._known.add(site)


def calling_site(subject: object = None) -> int:
    """Return a number for the stack of the present call, and for the object that it concerns."""
    return hash((id(subject), *((id(frame.f_code), frame.f_lineno) for frame in _callers())))


def loss_made_since(torch: Any, node_number: int) -> Any:
    """Return a loss in the callers' variables whose graph is no older than this node of autograd, or None."""
    for frame in _callers():
        for value in _loss_variables(frame):
            node = value.grad_fn if isinstance(value, torch.Tensor) and not value.ndim else None
            if node is not None and node._sequence_nr() >= node_number:
                return value
    return None


def _callers() -> Iterator[FrameType]:
    frame = first_outside_frame()
    while frame:
        yield frame
        frame = frame.f_back


def _loss_variables(frame: FrameType) -> list[Any]:
    code = frame.f_code
    if not code.co_flags & _CO_OPTIMIZED:
        return [frame.f_locals.get(name) for name in LOSS_VARIABLES]
    names = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    # Before Python 3.13, reading a function's variables copies them into the dictionary that locals() returns.
    if names.isdisjoint(LOSS_VARIABLES) or "locals" in code.co_names or "vars" in code.co_names:
        return []
    variables = frame.f_locals
    values = [variables.get(name) for name in LOSS_VARIABLES]
    # That copy would keep the step's tensors alive. A debugger writes it back, so under one it must stay whole.
    for name in names if type(variables) is dict and not frame.f_trace else ():
        variables.pop(name, None)
    return values
