"""What the backward passes since the last update were for, and how their losses make the step's loss."""

from __future__ import annotations

import math
import sys
from collections import Counter
from types import FrameType
from typing import Any, NamedTuple

from otel_train.integrations.pytorch.callers import Sites
from otel_train.integrations.pytorch.nodes import nodes_behind, saved
from otel_train.recording.tensors.saved import shows_hooks

_FRAMES_OF_A_SITE, _OWN_FRAMES = 10, 6
_STEPS_TO_LEARN = 10
_MAX_PASSES, _MAX_NODES, _MAX_DEPTH = 4096, 100_000, 6
# Before any update, this many passes may be taken for an attack. After that, the script has forgotten to update.
_ATTACKS_BEFORE_AN_UPDATE = 256
_SCALINGS = {"DivBackward0": -1, "MulBackward0": 1}
_UNCHANGED = ("ToCopyBackward0", "CloneBackward0", "SqueezeBackward0", "_DDPSinkBackward")
_REDUCTIONS = ("MeanBackward0", "SumBackward0")
# This is how torch numbers reduction="sum".
_SUMMING = 2
_NEAR_NODES = 16
_COMPILED = "CompiledFunctionBackward"


class _Weight(NamedTuple):
    """What a pass's loss was last multiplied with. A tensor is known only by its identity, as reading it could wait."""

    factors: tuple[float, ...] = ()
    divisor: Any = None
    is_hidden: bool = False

    @property
    def constant(self) -> float:
        return math.prod(self.factors)


_PLAIN = _Weight()


class Passes:
    def __init__(self, torch: Any) -> None:
        self.full_windows: set[int] = set()  # the numbers of batches that the script is known to divide by
        self._torch = torch
        self._sites: list[int] = []
        self._weights: list[_Weight] = []
        self._training_sites = Sites()
        self._attack_sites: dict[int, bool] = {}
        self._attacks = self._single_passes = 0
        # After some steps of one pass each, the first pass of a step is not looked at. Most loops are of that kind.
        self.is_plain = False

    def add(self, root: Any, *, is_scaled: bool, is_driven: bool) -> None:
        """`is_scaled` means that a GradScaler has multiplied the loss. A framework's passes all count as one site."""
        if len(self._sites) < _MAX_PASSES:
            self.is_plain, was_plain = False, self.is_plain
            node, site = getattr(root, "grad_fn", None), 0 if is_driven else _site()
            self._sites.append(site)
            self._weights.append(_PLAIN if node is None else self._weight_of(node, is_scaled, _MAX_DEPTH))
            if was_plain:  # This is the step's second pass, and the first was probably like it.
                self._sites, self._weights = self._sites * 2, self._weights * 2
            if not self._training_sites and site not in self._attack_sites and node is not None and not is_driven:
                self._attack_sites[site] = len(self._attack_sites) < _MAX_DEPTH and self._reaches_an_input(node)

    def note_update(self) -> None:
        for site in self._sites[-2:]:
            if site not in self._training_sites:
                for one in self._sites:
                    self._training_sites.add(one)

    def are_from_training(self) -> bool:
        """Whether an update has followed such passes before."""
        return self.is_plain or any(site in self._training_sites for site in self._sites)

    def serve_something_else(self) -> bool:
        """Whether passes whose gradients are cleared unused never led to an update, as in an attack or for EWC."""
        if self._training_sites:
            return bool(self._sites) and not self.are_from_training()
        self._attacks += 1
        is_attack = all(self._attack_sites.get(site) for site in self._sites)
        return bool(self._sites) and is_attack and self._attacks <= _ATTACKS_BEFORE_AN_UPDATE

    def take_factor(self, backwards: int, batches: int, *, is_driven: bool) -> float:
        """Return what turns the sum of the passes' losses into the mean of the batches' own, and start anew."""
        if self.is_plain:
            return 1.0
        sites, weights, single_passes = self._sites, self._weights, self._single_passes
        self.clear()
        self._single_passes = single_passes + 1 if backwards == 1 and not self.full_windows else 0
        self.is_plain = self._single_passes >= _STEPS_TO_LEARN
        if not sites or len(sites) != backwards or (backwards < 2 and not self.full_windows):
            return 1.0
        count, first = _batches_in(sites, 0 if is_driven else batches), weights[0]
        if all(weight.constant == first.constant for weight in weights):
            window = round(1 / first.constant, 3)
            if window == count > 1:
                self.full_windows.add(count)
            if window >= count:
                return window / count if window in self.full_windows else 1.0
        # A framework always divides. So does a script whose weights add up to 1, or that shares one count of tokens.
        is_shared = first.divisor is not None and all(weight.divisor is first.divisor for weight in weights)
        adds_up = math.isclose(sum(weight.constant for weight in weights), 1.0, rel_tol=0.01)
        return 1.0 if is_driven or is_shared or adds_up or first.is_hidden else 1 / count

    def look_again(self) -> None:
        """Look at each pass again, as the loop has done something unusual."""
        self._single_passes, self.is_plain = 0, False

    def forget(self) -> None:
        """Start anew, as for another model."""
        self.full_windows.clear()
        self.look_again()

    def clear(self) -> None:
        self._sites, self._weights = [], []
        self.look_again()

    def _weight_of(self, node: Any, is_scaled: bool, depth: int) -> _Weight:
        name = node.name()
        is_unchanged = name in _UNCHANGED or (name in _REDUCTIONS and math.prod(node._saved_self_sym_sizes) == 1)
        if not depth or not (name in _SCALINGS or is_unchanged or name == "AddBackward0"):
            return _Weight(is_hidden=True) if name == _COMPILED else _PLAIN
        inputs = [one for one, _ in node.next_functions if one is not None]
        if name not in _SCALINGS:
            first, *others = (self._weight_of(one, is_scaled, depth - 1) for one in inputs)
            shared = (factor for factor in first.factors if all(factor in one.factors for one in others))
            return first._replace(factors=tuple(shared))
        other = saved(node, "other")
        if len(inputs) != 1 or node.next_functions[0][0] is None:
            return _PLAIN
        if other is None:
            # No hook packs a Python number, but an older torch does not show that this operand has none.
            return _Weight(is_hidden=not shows_hooks(self._torch))
        if (number := self._plain_number(other)) is not None:
            if not 0 < number < math.inf or (name == "DivBackward0" and _sums_a_batch_of(inputs[0], number)):
                return _PLAIN
            inner = self._weight_of(inputs[0], is_scaled, depth - 1)
            return inner._replace(factors=(*inner.factors, number ** _SCALINGS[name]))
        if name == "DivBackward0":
            return _Weight(divisor=other)
        return self._weight_of(inputs[0], False, depth - 1) if is_scaled else _PLAIN

    def _plain_number(self, operand: Any) -> float | None:
        """Autograd saves a Python number as a tensor, which shows by giving way to any other tensor's type."""
        torch = self._torch
        if type(operand) is torch.Tensor and operand.is_cpu and not operand.ndim:
            narrower = {torch.int64: torch.uint8, torch.float64: torch.float16}.get(operand.dtype)
            if narrower and torch.result_type(operand, operand.new_empty((), dtype=narrower)) is narrower:
                return float(operand.item())
        return operand if type(operand) in (int, float) else None

    def _reaches_an_input(self, node: Any) -> bool:
        leaves = (getattr(one, "variable", None) for one in nodes_behind(node, _MAX_NODES))
        return any(type(leaf) is self._torch.Tensor for leaf in leaves)


def _site() -> int:
    """Return a number for the nearest callers. Every pass pays for this, so it does not walk the whole stack."""
    frame: FrameType | None = sys._getframe(_OWN_FRAMES)
    lines = []
    for _ in range(_FRAMES_OF_A_SITE):
        if frame is None:
            break
        lines.append(frame.f_lineno)
        frame = frame.f_back
    return hash(tuple(lines))


def _batches_in(sites: list[int], loaded: int) -> int:
    """Passes from different lines, as for a GAN's real and fake samples, are parts of one loss."""
    repeats = set(Counter(sites).values())
    # The last pass of a window may have a line of its own, outside `no_sync`.
    count = repeats.pop() if len(repeats) == 1 else len(sites)
    return loaded if loaded > count and len(sites) == loaded else count


def _sums_a_batch_of(node: Any, size: float) -> bool:
    """Whether the node adds up so many samples' losses, so that dividing by that number only makes their mean."""
    while node.name() in ("AddBackward0", "SubBackward0", "MulBackward0", "NegBackward0"):
        node = next(one for one, _ in node.next_functions if one is not None)
    if node.name() != "SumBackward0" and getattr(node, "_saved_reduction", None) != _SUMMING:
        return False
    shapes = (one.shape for near in nodes_behind(node, _NEAR_NODES) for one in getattr(near, "_input_metadata", ()))
    return any(shape and size in (shape[0], math.prod(shape)) for shape in shapes)
