"""The operations behind a loss, and what each has saved for the backward pass."""

from __future__ import annotations

import functools
import re
from typing import Any

from otel_train.recording.nan_origin.values import Values
from otel_train.recording.tensors.saved import may_unpack

_RAW = "_raw_saved_"
# These are by-products, such as a norm's statistics, and masks. Neither was computed by an earlier operation.
_NOT_OPERANDS = r"result\d*|output|logsumexp|total_weight|running_(mean|var)|attn_(mask|bias)"
# These nodes pass their tensors on unchanged.
_IDENTITIES = ("_DDPSinkBackward", "BackwardHookFunctionBackward", "torch::autograd::CopyBackwards")

Output = tuple["Operation", int]


class FreedGraphError(Exception):
    """A backward pass or an update has been made, so the graph no longer shows what the forward pass saw."""


class Operation:
    """One node of autograd's graph."""

    def __init__(self, node: Any) -> None:
        self.node = node
        self.order: int = node._sequence_nr()
        self.leaf = node.variable if type(node).__name__ == "AccumulateGrad" else None
        name = "CloneBackward0" if node.name() in _IDENTITIES else node.name()
        built_in = re.fullmatch(r"(\w+)Backward\d+", name) or re.fullmatch(r"torch::autograd::(CopySlices)", name)
        self.kind = built_in[1] if built_in else ""  # such as Addmm
        # What a function of Python's or a compiled graph does inside is unknown.
        self.is_opaque = not built_in and self.leaf is None
        self.inputs: list[Output] = []
        self.has_outside_operand = False  # one that needs no gradient, such as the batch or a constant
        self.saved_outside_operands: list[Any] = []

    @property
    def name(self) -> str:
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", self.kind).lower().removeprefix("native_")


class Graph:
    def __init__(self, loss: Any, values: Values) -> None:
        self._operations: dict[Any, Operation] = {}
        self._unvisited: list[Operation] = []
        self.saved: dict[Output, Any] = {}
        self.root = self._operation(loss.grad_fn)
        while self._unvisited:
            values.check_time()
            self._visit(self._unvisited.pop())
        self.operations = sorted(self._operations.values(), key=lambda one: one.order)

    def _operation(self, node: Any) -> Operation:
        if node not in self._operations:
            self._operations[node] = Operation(node)
            self._unvisited.append(self._operations[node])
        return self._operations[node]

    def _visit(self, operation: Operation) -> None:
        edges = operation.node.next_functions
        operation.inputs = [(self._operation(node), number) for node, number in edges if node is not None]
        operation.has_outside_operand = len(operation.inputs) < len(edges)
        for name in _saved_names(operation.node.__class__):
            for tensor in self._read(operation, name):
                if (producer := tensor.grad_fn) is not None:
                    self.saved[self._operation(producer), tensor.output_nr] = tensor
                elif not tensor.requires_grad and not operation.is_opaque and not re.fullmatch(_NOT_OPERANDS, name):
                    operation.saved_outside_operands.append(tensor)

    def _read(self, operation: Operation, name: str) -> list[Any]:
        node = operation.node
        try:
            packed = _as_list(getattr(node, _RAW + name))
            # Unpacking these would run the script's hook, which may compute a whole block again.
            if not all(may_unpack(node, one) for one in packed):
                operation.is_opaque = True
                return []
            if name == "tensors":
                # A function of Python's may drop its tensors once they have been asked for in the usual way.
                return _as_list([getattr(one, "data", None) for one in packed])
            return _as_list(getattr(node, f"_saved_{name}"))
        except RuntimeError as error:
            if re.search("already been freed|modified by an inplace", str(error)):
                raise FreedGraphError from None
            raise


@functools.lru_cache(maxsize=1000)
def _saved_names(kind: Any) -> list[str]:
    return [name.removeprefix(_RAW) for name in dir(kind) if name.startswith(_RAW)]


def _as_list(found: Any) -> list[Any]:
    return [one for one in (found if isinstance(found, (tuple, list)) else [found]) if one is not None]
