"""Finds an optimizer's rate, which of its updates were skipped, and when a rate or a loss of 0 is harmless."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator
from typing import Any

from otel_train import catalog
from otel_train.integrations.pytorch.tracing import is_placeholder
from otel_train.recording.process.wrapping import find
from otel_train.recording.series.idle import SHOWN_FROM
from otel_train.recording.session import Session

# A streak is looked into before it shows, but not at every step of a job for which it is normal.
_CHECKED_FROM = SHOWN_FROM // 2
_LEARNED_STEPS = 3
_GRADIENTS_READ = 4
_WEIGHTS_COMPARED = 4096
_MAX_SAMPLES = 4
_MAX_WRAPPERS = 3


class Updates:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._has_updated = self._lacked_gradients = False
        self._in_eval_mode: weakref.ref[Any] | None = None
        self.forget()

    def forget(self) -> None:
        """Start anew, as for another model."""
        self._has_had_gradients = False
        self._samples: dict[int, Any] = {}  # of the weights, by the id of their optimizer
        self.steps_to_learn = _LEARNED_STEPS  # Until this is 0, `note_update` must be called.

    def note_update(self, *, has_passes: bool) -> None:
        self._has_updated = True
        if has_passes and self.steps_to_learn:
            self.steps_to_learn -= 1

    def note_eval_call(self, model: Any) -> None:
        if not self._has_updated:
            self._in_eval_mode = weakref.ref(model)

    def note_cleared_unused(self, session: Session, clearer: Any, *, is_from_training: bool) -> None:
        """Mark the step as skipped, if such passes have led to updates before, or if nothing changes the weights."""
        if is_from_training:
            session.note_skipped_update(1.0)
        elif not self._has_updated and hasattr(clearer, "param_groups") and not self._is_evaluating():
            self._skip_if_unchanged(session, (one for one in _weights(clearer) if one.grad is not None))

    def _is_evaluating(self) -> bool:
        """Whether a model in eval mode has gradients. A frozen teacher has none."""
        model = self._in_eval_mode() if self._in_eval_mode else None
        return model is not None and not model.training and any(one.grad is not None for one in model.parameters())

    def note_gradients(self, session: Session, optimizer: Any, *, is_innermost: bool) -> None:
        """Mark the step as skipped if no optimizer has a gradient, as when they hold another copy of the model."""
        # A step under a scaler comes here too, and must not pay for a walk over frozen weights.
        if not (self.steps_to_learn or self._lacked_gradients):
            return
        if has_gradients(optimizer):
            self._has_had_gradients = True
            if self._lacked_gradients:
                self._lacked_gradients = False
                session.end_idle_steps(catalog.SKIPPED_UPDATE)
        elif is_innermost and not self._has_had_gradients and _would_show_gradients(optimizer):
            self._lacked_gradients = True
            trainable = (one for one in _weights(optimizer) if one.requires_grad)
            self._skip_if_unchanged(session, itertools.chain(trainable, _weights(optimizer)), id(optimizer))

    def _skip_if_unchanged(self, session: Session, weights: Iterator[Any], key: int = 0) -> None:
        """Mark the step as skipped, unless the script writes to the weights itself, as federated methods do."""
        weight: Any = next(weights, None)
        weight = getattr(weight, "_local_tensor", weight)
        if type(weight) in (self._torch.nn.Parameter, self._torch.Tensor) and weight.layout is self._torch.strided:
            earlier, now = self._samples.get(key), weight.detach().flatten()[:_WEIGHTS_COMPARED].clone()
            if key in self._samples or len(self._samples) < _MAX_SAMPLES:
                self._samples[key] = now
            if earlier is not None and (earlier.device, earlier.shape) == (now.device, now.shape):
                session.note_skipped_update((earlier == now).all())

    def note_scaler_step(self, session: Session, scaler: Any, optimizer: Any) -> None:
        """Read what the scaler found, where it has not called the optimizer or has left the choice to a fused one."""
        state = getattr(scaler, "_per_optimizer_states", {}).get(id(optimizer), {})
        for overflows in state.get("found_inf_per_device", {}).values():
            is_skipping = catalog.SKIPPED_UPDATE in session.idle.began
            session.note_skipped_update(overflows, scaler._scale if is_skipping else None)

    def end_harmless_streaks(self, session: Session, optimizer: Any) -> None:
        """Look for signs that this optimizer learns, although the rate or the loss that is recorded is 0."""
        end_harmless_zero_rate(session, optimizer)
        if session.idle.length(catalog.ZERO_LOSS) >= _CHECKED_FROM:
            gradients = [one.grad for one in _weights(optimizer) if one.grad is not None and not is_placeholder(one)]
            # These are spread over the model, since one head may have nothing to learn.
            for gradient in gradients[:: -(len(gradients) // _GRADIENTS_READ + 1)]:
                local = getattr(gradient, "_local_tensor", gradient)
                if type(local) is self._torch.Tensor and local.layout is self._torch.strided:
                    session.end_idle_steps(catalog.ZERO_LOSS, only_if=local.any())


def training_rate(optimizer: Any) -> Any:
    """Return the rate of the first group that trains. One on a device is taken as it is, as reading it waits."""
    groups = optimizer.param_groups
    for group in groups if len(groups) > 1 else ():
        rate, weights = group.get("lr"), group["params"]
        has_rate = rate is not None and (not getattr(rate, "is_cpu", True) or rate != 0)
        if has_rate and weights and (weights[-1].requires_grad or any(one.requires_grad for one in weights)):
            return rate
    return groups[0].get("lr")


def end_harmless_zero_rate(session: Session, optimizer: Any) -> None:
    if session.idle.length(catalog.ZERO_RATE) >= _CHECKED_FROM and _has_a_rate(optimizer):
        session.end_idle_steps(catalog.ZERO_RATE)


def has_gradients(optimizer: Any) -> bool:
    return any(one.grad is not None for one in _weights(optimizer))


def _weights(optimizer: Any) -> Iterator[Any]:
    """Yield the last first, since a head trains where a backbone is frozen."""
    return (one for group in reversed(optimizer.param_groups) for one in reversed(group["params"]))


def _would_show_gradients(optimizer: Any) -> bool:
    """Other libraries keep gradients elsewhere. Under FSDP, a rank may hold no part of the weights that train."""
    return _is_torchs(optimizer) and all(one.numel() for one in _weights(optimizer))


def _is_torchs(optimizer: Any) -> bool:
    return str(find(type(optimizer), "step.__module__")).startswith("torch.optim.")


def _has_a_rate(optimizer: Any) -> bool:
    """Whether some weights may train at a rate other than 0."""
    for _ in range(_MAX_WRAPPERS):  # Accelerate and DeepSpeed wrap the real one.
        optimizer = getattr(optimizer, "optimizer", None) or optimizer
    is_torchs = _is_torchs(optimizer)
    defaults = getattr(optimizer, "defaults", {})
    for group in optimizer.param_groups:
        if any(one.requires_grad for one in group["params"]):
            rate = group.get("lr")
            # Another library's optimizer that was never given a rate finds its own.
            was_given_one = is_torchs or not _is_zero(group.get("initial_lr", defaults.get("lr")))
            if group.get("relative_step") or not was_given_one:
                return True
            # The first group's rate is the one that is recorded, so it is known even if it is on a device.
            is_recorded = group is optimizer.param_groups[0] and not getattr(rate, "is_cpu", True)
            if not is_recorded and not _is_zero(rate):
                return True
    return False


def _is_zero(rate: Any) -> bool:
    return getattr(rate, "is_cpu", True) and rate is not None and float(rate) == 0.0
