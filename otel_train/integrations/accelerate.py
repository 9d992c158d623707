"""What the hooks in torch cannot see of accelerate: the batches that rank 0 deals out, and the length of a window."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

from otel_train.integrations.pytorch import hooks
from otel_train.recording.process import registry
from otel_train.recording.process.wrapping import Arguments, Keywords, find, wrap


class _DealtBatches:
    """This rank's shares. It has the attributes that the hooks read from a DataLoader's iterator."""

    _auto_collation = True

    def __init__(self, loader: Any, batches: Iterator[Any]) -> None:
        self._dataset, self._collate_fn = getattr(loader, "dataset", loader), getattr(loader, "collate_fn", None)
        self._num_yielded = 0
        self._batches = batches

    def __iter__(self) -> _DealtBatches:
        return self

    def __next__(self) -> Any:
        batch = next(self._batches)
        self._num_yielded += 1
        return batch


def switch_on(module: Any) -> None:
    wrap(registry.ACCELERATE, module, "Accelerator.backward", _before_backward)
    dispatcher = find(sys.modules.get("accelerate.data_loader"), "DataLoaderDispatcher")
    if dispatcher and "__iter__" in vars(dispatcher):
        deal = dispatcher.__iter__

        @functools.wraps(deal)
        def deal_and_count(self: Any) -> Iterator[Any]:
            yield from _DealtBatches(self, deal(self))

        # The batches that rank 0 loads inside such a call are not counted.
        hooks.hook_batches(_DealtBatches)
        registry.replace(registry.ACCELERATE, dispatcher, "__iter__", deal_and_count)


def _before_backward(arguments: Arguments, keywords: Keywords) -> None:
    if (window := arguments[0].gradient_accumulation_steps) > 1:
        hooks.observer().passes.full_windows.add(window)
