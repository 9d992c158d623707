"""Which training an update belongs to, and whether it is that training's step.

A trial is the training of one model, or of several that take turns as in a GAN. Each has a run. One of its optimizers
leads: its updates are the steps, and the others' only give their losses.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Iterable
from typing import Any

from otel_train.integrations.ambient import ambient
from otel_train.integrations.pytorch.resume import StepNumbers
from otel_train.recording.run import Run, session_of

# An optimizer of fewer numbers than this learns a temperature or a multiplier, and no model.
_SMALLEST_MODEL = 4
# An optimizer that has had this many updates to itself has no partner, unless one alternates with it at once.
_UPDATES_ALONE = 10
_MAX_NAMED = 8

_moments = itertools.count(1)
_made_at: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_trial_of: weakref.WeakKeyDictionary[Any, Trial] = weakref.WeakKeyDictionary()
_open: list[Trial] = []
_lock = threading.RLock()


def note_new_optimizer(optimizer: Any) -> None:
    _made_at[optimizer] = next(_moments)


def loss_name(number: int) -> str:
    """Return the name under which the loss of one of several optimizers is exported."""
    return f"optimizer_{number}_loss"


class Trial:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.numbers = StepNumbers()
        self.began = next(_moments)
        self.storages: dict[int, Any] = {}
        self.leader: weakref.ref[Any] | None = None
        self.leaders_updates = 0
        self.names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self.has_partners = False  # whether optimizers are known to take turns
        self.was_resumed = False  # whether it went on after another trial
        self.newcomer: weakref.ref[Any] | None = None  # one that has had its first update, and the last of all


class Trials:
    """The trials of one training thread, which follow each other."""

    def __init__(self, torch: Any) -> None:
        self.current: Trial | None = None
        self._torch = torch
        self._is_past_limit = False

    def for_weights(self, weights: Iterable[Any]) -> Trial | None:
        """Return the trial of a framework's model, which a new one is unless it shares weights with an open one."""
        storages = self._storages(weights)
        with _lock:
            trial = self._sharing(storages) or self._begin()
            if trial:
                trial.storages.update(storages)
                self._use(trial)
            return trial

    def for_update(self, optimizer: Any) -> tuple[Trial | None, int]:
        """Return the trial, and how many steps this update shows it to have taken: none, one, or two."""
        trial = self.current
        if trial and trial.leader and trial.leader() is optimizer and not trial.newcomer and trial in _open:
            trial.leaders_updates += 1
            return trial, 1
        with _lock:
            return self._place(optimizer)

    def end_with_thread(self, process: int) -> None:
        """A thread's run must not look stalled while other threads train on."""
        if os.getpid() != process:  # In a fork, every other thread of the parent seems to end.
            return
        with _lock:
            if self.current in _open and len(_open) > 1:
                _open.remove(self.current)
                ambient.end(self.current.run)

    def _place(self, optimizer: Any) -> tuple[Trial | None, int]:
        weights = [one for group in optimizer.param_groups for one in group["params"]]
        trial, is_new = _trial_of.get(optimizer), optimizer not in _trial_of
        storages = self._storages(weights) if is_new else {}
        sharing = self._sharing(storages)
        if is_new:
            trial = sharing or self._for_newcomer(optimizer, weights)
        elif trial and trial not in _open:
            trial = self._go_back_to(trial)
        if not trial:
            return None, 0
        self._use(trial)
        leader = trial.leader() if trial.leader else None
        newcomer, trial.newcomer = trial.newcomer and trial.newcomer(), None
        if newcomer is optimizer and trial.leaders_updates >= _UPDATES_ALONE and self._is_model(weights):
            return self._split_off(trial, optimizer, weights)
        trial.has_partners |= newcomer is not None
        if optimizer is leader:
            trial.leaders_updates += 1
            return trial, 1
        # A later optimizer for the same weights is the training's next phase. One that was there all along, as for a
        # GAN's shared layers, takes turns.
        is_next_phase = bool(sharing) and (trial.leaders_updates >= _UPDATES_ALONE or _is_later(optimizer, trial))
        is_next_phase |= self._is_past_limit and _is_later(optimizer, trial) and self._is_model(weights)
        if leader is None or (is_new and is_next_phase):
            self._join(trial, optimizer, storages, leads=True)
            return trial, 1
        if optimizer not in trial.names:
            takes_lead = _size(weights) >= _SMALLEST_MODEL > _size(leader.param_groups[0]["params"])
            self._join(trial, optimizer, storages, leads=takes_lead and self._is_model(weights))
            trial.newcomer = None if trial.has_partners else weakref.ref(optimizer)
        return trial, 0

    def _split_off(self, trial: Trial, optimizer: Any, weights: list[Any]) -> tuple[Trial, int]:
        """The models were all made in advance, and now it is the next one's turn."""
        other = self._begin() or trial
        self._use(other)
        self._join(other, optimizer, self._storages(weights), leads=True)
        return other, 2

    def _for_newcomer(self, optimizer: Any, weights: list[Any]) -> Trial | None:
        trial = self.current if self.current in _open else None
        if not trial:
            return self._begin()
        # An attack or an inner loop makes an optimizer for each batch.
        is_guest = trial.leader and trial.leader() is not None and (trial.was_resumed or not self._is_model(weights))
        return self._begin() if _is_later(optimizer, trial) and not is_guest else trial

    def _go_back_to(self, trial: Trial) -> Trial | None:
        """A training goes on after another came between, as a linear probe does. From now on those are its guests."""
        if self.current in _open and self.current.was_resumed:
            return self.current
        if run := ambient.start_again(trial.run):
            trial.run, trial.numbers = run, StepNumbers(session_of(trial.run).series.steps.step)
            trial.was_resumed = trial.has_partners = True
            _open.append(trial)
            return trial
        return self.current

    def _begin(self) -> Trial | None:
        """Past the limit on runs, the last trial goes on."""
        run = ambient.start()
        if run and any(trial.run is run for trial in _open) and not (run := ambient.start_another()):
            self._is_past_limit = True
            return self.current if self.current in _open else _open[-1]
        if not run:
            return None
        _open.append(Trial(run))
        return _open[-1]

    def _use(self, trial: Trial) -> None:
        last, self.current = self.current, trial
        if last is not trial:
            ambient.use(trial.run)
            if last in _open:
                _open.remove(last)
                ambient.end(last.run)

    def _join(self, trial: Trial, optimizer: Any, storages: dict[int, Any], *, leads: bool) -> None:
        _trial_of[optimizer] = trial
        trial.storages = {key: one for key, one in (*trial.storages.items(), *storages.items()) if not one.expired()}
        if len(trial.names) < _MAX_NAMED:
            taken = set(trial.names.values())
            names = map(loss_name, itertools.count())
            trial.names[optimizer] = next(name for name in names if name not in taken)
        if leads:
            trial.leader, trial.leaders_updates = weakref.ref(optimizer), 1

    def _sharing(self, storages: dict[int, Any]) -> Trial | None:
        return next((trial for trial in _open if not storages.keys().isdisjoint(trial.storages)), None)

    def _is_model(self, weights: list[Any]) -> bool:
        return any(isinstance(one, self._torch.nn.Parameter) for one in weights)

    def _storages(self, weights: Iterable[Any]) -> dict[int, Any]:
        """Weights are known by their storages. Ids are used again, and torch cannot swap a weakly held tensor."""
        found = {}
        for weight in weights:
            with contextlib.suppress(RuntimeError, AttributeError):
                storage = getattr(weight, "_local_tensor", weight).untyped_storage()
                reference = self._torch.multiprocessing.reductions.StorageWeakRef(storage)
                found[reference.cdata] = reference
        return found


def _is_later(optimizer: Any, trial: Trial) -> bool:
    return _made_at.get(optimizer, 0) > trial.began


def _size(weights: list[Any]) -> int:
    return sum(one.numel() for one in weights)
