"""Decides when to search for a NaN's origin, and keeps the answer as evidence."""

from __future__ import annotations

import math
import sys
from typing import Any

from otel_train import settings
from otel_train.model.places import first_outside_frame, stack_from
from otel_train.model.warnings import Warnings
from otel_train.probes.accelerators import is_capturing
from otel_train.recording.background.evidence_file import EvidenceFile
from otel_train.recording.series.steps import StepRecorder
from otel_train.store.clock import Clock
from otel_train.store.evidence import NanOrigin

# A job whose loss is infinite every few steps, as with CTC, spends at most this share of its time on further searches.
_SHARE_OF_TIME = 0.01
_FREE_SEARCHES = 3


class OriginWatch:
    def __init__(self, steps: StepRecorder, evidence: EvidenceFile, warnings: Warnings, clock: Clock) -> None:
        self._steps = steps
        self._evidence = evidence
        self._warnings = warnings
        self._clock = clock
        self._may_wait = settings.is_on(settings.NAN_ORIGIN_VARIABLE)
        self._searches, self._next_search = 0, -math.inf
        # An earlier bout's origin must not be taken for this one's.
        steps.nonfinite.on_unsearched_bout = lambda: evidence.note(nan_origin=None)

    def look_at(self, loss: Any) -> None:
        """Search if this is a tensor with a graph, and the first loss of a bout that is not finite."""
        if not (self._may_wait or getattr(loss, "is_cpu", False)) or getattr(loss, "grad_fn", None) is None:
            return
        try:
            torch = sys.modules["torch"]
            is_readable = type(loss) is torch.Tensor and loss.numel() == 1 and not loss.is_meta
            is_nonfinite = is_readable and (loss.is_cpu or not is_capturing()) and not math.isfinite(loss.item())
            if is_nonfinite and self._steps.nonfinite.claim_search(self._steps.loss_count):
                self._evidence.note(nan_origin=None)  # The search may raise.
                self._evidence.note(nan_origin=self._search(torch, loss))
        except Exception as error:
            self._warnings.unexpected(error)

    def _search(self, torch: Any, loss: Any) -> NanOrigin | None:
        from otel_train.recording.nan_origin.search import find_origin  # Healthy jobs need not load it.

        began = self._clock.monotonic()
        if began < self._next_search:
            return None
        origin = find_origin(torch, loss)
        self._searches += 1
        if self._searches >= _FREE_SEARCHES:
            self._next_search = began + (self._clock.monotonic() - began) / _SHARE_OF_TIME
        return origin and NanOrigin(self._clock.wall(), **origin._asdict(), stack=stack_from(first_outside_frame()))
