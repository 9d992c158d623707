"""The hooks around the steps: loading data, evaluating and saving."""

from __future__ import annotations

import os
import sys
import threading
import time
from contextlib import AbstractContextManager
from typing import Any

from otel_train import catalog
from otel_train.integrations.ambient import ambient
from otel_train.integrations.pytorch.batches import count_batch
from otel_train.integrations.pytorch.observer import Observer
from otel_train.recording.identity import launchers
from otel_train.recording.process.wrapping import FAILED, Arguments, Keywords, argument
from otel_train.recording.run import Run, session_of

# The file or folder, as torch.save, safetensors and distributed checkpoints call it.
_TARGETS = ("f", "filename", "checkpoint_id")


class StageHooks:
    def __init__(self, torch: Any, observer: Observer) -> None:
        self._torch = torch
        self._seen = observer
        self._loading = False
        self._saving: dict[int, AbstractContextManager[None]] = {}  # by the thread that is in the save

    def forget_calls(self) -> None:
        self._loading = False
        if stage := self._saving.get(threading.get_ident()):
            self.after_save(stage, FAILED)

    def before_process_group(self, arguments: Arguments, keywords: Keywords) -> bool:
        # Early where the call or the launcher says which rank this is, so that a hang at the rendezvous shows.
        world_size, rank = argument(arguments, keywords, 3, "world_size"), argument(arguments, keywords, 4, "rank")
        if type(rank) is int and type(world_size) is int and rank >= 0 and world_size > 1:
            with launchers.joining_group(rank, world_size):
                ambient.start()
        elif "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            ambient.start()
        return True

    def after_process_group(self, _: Any, result: Any) -> None:
        if result is not FAILED:
            ambient.start()

    def before_batch(self, arguments: Arguments, keywords: Keywords) -> tuple[Run, Any, float] | None:
        seen, iterator = self._seen, arguments[0]
        # Until there is an optimizer, this may be a process that only prepares data.
        run = seen.driven or ambient.of_this_thread() or (ambient.start() if seen.optimizer else None)
        if not run or self._loading or threading.get_ident() != seen.thread or not session_of(run).is_open:
            return None
        if seen.losses.backwards:
            seen.end_step_if_updated()
        if seen.intake.undecided:
            seen.count_undecided_as_evaluation(run)
        if seen.optimizer or seen.driven:
            seen.untrained.note_request(run, iterator)
        if not seen.driven and seen.evaluation.note_request(run, iterator._dataset, self._torch.is_grad_enabled()):
            seen.intake.clear()
        self._loading = True
        if not session_of(run).has_trained and (seen.optimizer or seen.driven):
            session_of(run).note_data_request()
        return run, iterator, time.monotonic()

    def after_batch(self, request: tuple[Run, Any, float], batch: Any) -> None:
        run, iterator, asked = request
        self._loading = False
        if batch is FAILED:
            return
        seen, session, seconds = self._seen, session_of(run), time.monotonic() - asked
        samples, tokens = count_batch(self._torch, iterator, batch)
        if session.stage == catalog.EVALUATING and not seen.driven and self._torch.is_grad_enabled():
            seen.intake.undecided = samples, tokens
            session.note_activity()
        elif session.stage == catalog.EVALUATING:
            run.step(samples=samples, tokens=tokens)
        elif seen.optimizer or seen.driven:
            session.record_data_wait(seconds)
            seen.untrained.note_batch(iterator)
            seen.intake.add(samples, tokens)
        else:
            session.note_activity()

    def after_eval_call(self, arguments: Arguments, result: Any) -> None:
        seen = self._seen
        seen.updates.note_eval_call(arguments[0])
        if not seen.driven and threading.get_ident() == seen.thread and (run := ambient.of_this_thread()):
            seen.end_step_if_updated()
            if not seen.losses.backwards:
                seen.evaluation.note_eval_call(run, arguments[0])

    def before_save(self, arguments: Arguments, keywords: Keywords) -> AbstractContextManager[None] | None:
        """Enter the stage `checkpointing`, except for a save into memory, which pickling a tensor also makes."""
        run = self._seen.driven or ambient.of_this_thread()
        state = arguments[0] if arguments else next(iter(keywords.values()), None)
        target = (
            arguments[1] if len(arguments) > 1 else next((keywords[one] for one in _TARGETS if one in keywords), None)
        )
        thread = threading.get_ident()
        is_state = isinstance(state, (dict, self._torch.nn.Module))
        if not run or thread in self._saving or hasattr(target, "getvalue") or not is_state:
            return None
        if thread == self._seen.thread:
            self._seen.end_step_if_updated()
            self._seen.count_undecided_as_evaluation(run)
        self._saving[thread] = session_of(run).begin_save(state, target, is_stage=thread == self._seen.thread)
        return self._saving[thread]

    def after_save(self, stage: AbstractContextManager[None], result: Any) -> None:
        # The save is forgotten only once its stage is left, so that `forget_calls` can finish an interrupted exit.
        if threading.get_ident() in self._saving:
            leave_stage(stage, result)
            del self._saving[threading.get_ident()]


def leave_stage(stage: AbstractContextManager[None], result: Any) -> None:
    """Leave a stage from the listener of a call that has ended, with the call's exception if it raised one."""
    stage.__exit__(*(sys.exc_info() if result is FAILED else (None, None, None)))
