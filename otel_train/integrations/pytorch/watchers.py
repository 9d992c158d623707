"""Gives each of several training threads an observer of its own, so that their passes do not mix."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any

from otel_train.integrations.pytorch.graphs import GraphHooks
from otel_train.integrations.pytorch.observer import Observer
from otel_train.integrations.pytorch.stages import StageHooks
from otel_train.recording.process.wrapping import is_in_backward


class Watcher:
    def __init__(self, torch: Any) -> None:
        self.observer = Observer(torch)
        self.stages = StageHooks(torch, self.observer)
        self.graphs = GraphHooks(torch, self.observer)


class _Sentinel:
    """A thread's own data goes when the thread ends."""


class Watchers(threading.local):
    """`current` is the first watcher, except in a thread that has begun to train beside another."""

    has_trained = False

    def __init__(self, first: Watcher, torch: Any, owner: list[threading.Thread], lock: threading.Lock) -> None:
        """Python calls this in each thread, with the same arguments. `owner` holds the first watcher's thread."""
        self.current = self.first = first
        self._torch, self._owner, self._lock = torch, owner, lock

    def note_backward(self) -> None:
        """Call this before a thread's first backward pass."""
        if is_in_backward():  # Autograd has threads of its own.
            return
        self.has_trained, thread = True, threading.current_thread()
        with self._lock:
            if self._owner and self._owner[0].is_alive() and not self.first.observer.driven:
                self.current = Watcher(self._torch)
                self.current.observer.optimizer = self.first.observer.optimizer
            else:
                self._owner[:] = [thread]
        if thread is not threading.main_thread():
            self._sentinel = _Sentinel()
            weakref.finalize(self._sentinel, self.current.observer.trials.end_with_thread, os.getpid()).atexit = False
