"""Counts a language model's tokens from its loss, where no DataLoader's batch shows them.

A language model predicts, for each id that it embeds, one of the ids that it can embed. A classifier or a recommender
that merely has an embedding does not.
"""

from __future__ import annotations

from typing import Any

from otel_train.integrations.pytorch.nodes import nodes_behind, saved

_LOSSES = ("NllLossBackward0", "NllLoss2DBackward0")
_NODES_TO_THE_LOSS, _MAX_NODES = 24, 100_000
# A model that has shown no such loss in this many passes is not looked at again.
_TRIES = 3


class LanguageModel:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.tries_left = _TRIES
        self._vocabulary = 0
        self._shifted: tuple[int, int] = (0, 0)  # the numbers of targets and of tokens, where the last id has no target

    def tokens_of(self, root: Any) -> int | None:
        """Call this while `tries_left` is not 0."""
        node = getattr(root, "grad_fn", None)
        near = nodes_behind(node, _NODES_TO_THE_LOSS) if node is not None else ()
        loss = next((one for one in near if one.name() in _LOSSES), None)
        scores, targets = (saved(loss, "self"), saved(loss, "target")) if loss is not None else (None, None)
        if scores is not None and targets is not None and scores.ndim > 1:
            classes, count = scores.shape[1], targets.numel()
            if classes == self._vocabulary or (not self._vocabulary and self._embeds(loss, classes, count)):
                return self._shifted[1] if count == self._shifted[0] else int(count)
        self.tries_left -= not self._vocabulary
        return None

    def _embeds(self, loss: Any, classes: int, targets: int) -> bool:
        for node in nodes_behind(loss, _MAX_NODES):
            if node.name() == "EmbeddingBackward0" and getattr(node, "_saved_weight_sym_argsize_0", 0) == classes:
                ids = saved(node, "indices")
                if ids is not None and ids.ndim == 2:
                    lengths = (ids.numel(), ids.numel() - ids.shape[0], ids.numel() - ids.shape[1])
                    # One target for each row is a classifier's, even if its rows have two ids.
                    if targets in lengths and (targets not in ids.shape or targets == ids.numel() == ids.shape[1]):
                        self._vocabulary, self._shifted = classes, (targets, ids.numel())
                        return True
        return False
