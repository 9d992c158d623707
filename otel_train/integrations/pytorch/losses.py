"""The sum of the unscaled losses that were backpropagated since the last step, and the norm that was clipped."""

from __future__ import annotations

import math
import operator
import sys
import weakref
from types import FrameType
from typing import Any

from otel_train.integrations.pytorch.callers import LOSS_VARIABLES
from otel_train.integrations.pytorch.tracing import is_placeholder
from otel_train.recording.tensors.scalars import NotANumberError, read_scalar
from otel_train.recording.tensors.sums import Sum, times
from otel_train.recording.tensors.transfers import Computed

# These scale the loss themselves, by a factor that we cannot see.
_SCALING_PACKAGES = ("deepspeed", "apex", "fairseq", "megatron", "colossalai")
# Keras does so only for some optimizers.
_KERAS = "keras"
_MAX_SCALINGS = 64


class Losses:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._modules_seen, self._may_be_scaled = 0, False
        self.clear()

    def clear(self) -> None:
        self.backwards = 0
        self._sum = Sum()
        self._norms: list[Any] = []
        self._scaler: Any = None
        # For each result of the scaler: a weak reference to it, its version, and the loss before scaling.
        self._scalings: list[tuple[weakref.ref[Any], int | None, Any]] = []
        self._unscaled = False

    @property
    def has_scaler(self) -> bool:
        return self._scaler is not None

    def forget_passes(self) -> None:
        """Drop the passes so far, but remember the scaler, which may have scaled the next pass's loss already."""
        scaler, scalings = self._scaler, self._scalings
        self.clear()
        self._scaler, self._scalings = scaler, scalings

    def report_early(self) -> Any:
        """Return the loss so far. The step keeps it, as an exit may be caught, unless that could count a NaN twice."""
        loss = self._sum.total()
        if not (type(loss) is float and math.isfinite(loss)):
            self._sum = Sum()
            self._sum.add(None)
        return loss

    def take(self) -> tuple[Any, Any]:
        loss = self._sum.total() if self.backwards else None
        # Several clips may be of parts of the model, or of the whole again.
        norm = self._norms[0] if len(self._norms) == 1 else None
        self.clear()
        return loss, norm

    def add_backward(self, roots: Any, is_weighted: bool) -> bool:
        """Add a pass's losses. Returns whether the sum is now known to be finite."""
        self.backwards += 1
        if is_weighted:
            self._sum.add(None)
        else:
            for root in roots if type(roots) is tuple or type(roots) is list else (roots,):
                self._sum.add(self._number(root) if self._scaler is None else self._unscale(root))
        return self._sum.is_finite

    def add_weighted(self, root: Any, weight: Any) -> bool:
        """Add a pass that was given a gradient. Only a single number times another is known to be a loss."""
        if not all(isinstance(one, self._torch.Tensor) and one.numel() == 1 for one in (root, weight)):
            return self.add_backward(root, is_weighted=True)
        self.backwards += 1
        loss, factor = self._number(root) if self._scaler is None else self._unscale(root), self._number(weight)
        self._sum.add(None if factor is None else times(loss, factor))
        return self._sum.is_finite

    def add_replayed(self, captured: Losses) -> None:
        """Add what a CUDA graph has just computed again, in the tensors that were kept from its capture."""
        self.backwards += captured.backwards
        self._scaler, self._unscaled = captured._scaler or self._scaler, captured._unscaled or self._unscaled
        for part in captured._sum.parts():
            self._sum.add(part if type(part) is float else self._number(part))
        self._norms = [*self._norms, *map(self._number, captured._norms)][:2]

    def is_scaled_by_caller(self) -> bool:
        """Whether the backward pass that is being wrapped comes from a package that scales the loss."""
        if len(sys.modules) != self._modules_seen:
            self._modules_seen = len(sys.modules)
            self._may_be_scaled = any(map(sys.modules.get, (*_SCALING_PACKAGES, _KERAS)))
        if not self._may_be_scaled:
            return False
        frame: Any = sys._getframe(1)
        while frame and frame.f_globals.get("__name__", "").startswith(("otel_train.", "torch.")):
            frame = frame.f_back
        package = frame and frame.f_globals.get("__name__", "").partition(".")[0]
        if package == _KERAS:
            optimizer = getattr(frame.f_locals.get("self"), "optimizer", None)
            return hasattr(optimizer, "inner_optimizer") or bool(getattr(optimizer, "loss_scale_factor", None))
        return package in _SCALING_PACKAGES

    def note_scaling(self, scaler: Any, loss: Any, scaled: Any) -> None:
        # A disabled scaler returns what it was given.
        if scaled is not loss and not is_placeholder(loss):
            self._scaler = scaler
            if isinstance(scaled, self._torch.Tensor):
                self._scalings.append((weakref.ref(scaled), _version(scaled), self._number(loss)))
                del self._scalings[:-_MAX_SCALINGS]

    def note_unscaling(self) -> None:
        self._unscaled = True

    def add_norm(self, norm: Any) -> None:
        if len(self._norms) < 2 and not is_placeholder(norm):
            self._norms.append(self._number(norm) if self._scaler is None or self._unscaled else None)

    def _unscale(self, root: Any) -> Any:
        for result, version, loss in reversed(self._scalings):
            if result() is root and version is not None and version == root._version:
                return loss
        # As in (scaler.scale(loss) / 4).backward(), or after a division in place.
        scaled, scale = self._number(root), self._number(getattr(self._scaler, "_scale", None))
        return None if scaled is None or scale is None else self._divide(scaled, scale)

    def _divide(self, scaled: Any, scale: Any) -> Any:
        if type(scaled) is float and type(scale) is float:
            return scaled / scale if scale else None
        return Computed(operator.truediv, scaled, scale)

    def _number(self, tensor: Any) -> Any:
        """Return the tensor's value, or a transfer that will have it later, or None if reading it could wait."""
        if type(tensor) is self._torch.Tensor and tensor.is_cpu and not tensor.ndim:
            return float(tensor.item())
        try:
            return read_scalar(tensor) if isinstance(tensor, self._torch.Tensor) else None
        except NotANumberError:
            return None


class CapturedLosses(Losses):
    """The losses of a CUDA graph that is being captured. They have no values yet, so their tensors are kept."""

    def _number(self, tensor: Any) -> Any:
        # Keeping the tensor also keeps the rest of the graph from reusing its memory.
        return tensor.detach() if isinstance(tensor, self._torch.Tensor) and tensor.numel() == 1 else None

    def _divide(self, scaled: Any, scale: Any) -> Any:
        return None  # By the end of a replay, the graph may have changed the scale.


def _version(tensor: Any) -> int | None:
    return None if tensor.is_inference() else int(tensor._version)


def loss_in(frame: FrameType | None) -> Any:
    """Find the loss among the variables of the function that ends the script, by its name."""
    variables = frame.f_locals if frame else {}
    # Under the other names a plain float may be a placeholder, such as `loss = math.inf` before the loop.
    if isinstance(value := variables.get("loss_value"), float):
        return value
    found = (variables.get(name) for name in LOSS_VARIABLES)
    return next((one for one in found if getattr(one, "shape", None) == () and not is_placeholder(one)), None)
