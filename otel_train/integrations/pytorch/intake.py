"""The samples and tokens that a step has trained on."""

from __future__ import annotations

from collections import deque
from typing import Any

# A loader may be this many batches ahead of the first step without anything having been skipped.
_LOOKAHEAD = 2
_MAX_HELD, _MAX_REPEATS = 256, 16

# A count is None where it is unknown, and may be a tensor.
Counts = tuple[Any, Any]


class Intake:
    """A resume winds its loader past the batches that it has seen, and those were not trained on.

    So of many batches before the first step, only the last count at once. The others are held, and count if later steps
    show that each takes several, or that they were loaded in advance.
    """

    def __init__(self) -> None:
        self.batches = 0  # since the last step
        self.tokens_of_passes: int | None = None
        # A batch that was loaded with gradients on during an evaluation. It may be the first of the next training.
        self.undecided: Counts | None = None
        self._repeats_left = 0  # This is 0 unless the last step had a batch.
        self._samples: Any = 0
        self._tokens: Any = 0
        self._steps = 0
        self._held: deque[Counts] = deque(maxlen=_MAX_HELD)

    @property
    def has_tokens(self) -> bool:
        return self._tokens is not None and (type(self._tokens) is not int or self._tokens > 0)

    def add(self, samples: Any, tokens: Any) -> None:
        self.batches += 1
        if not self._steps:
            self._held.append((samples, tokens))
        self._count(samples, tokens)

    def claim_undecided(self) -> None:
        """An update has come, so that batch was training's, if training has batches at all."""
        counts, self.undecided = self.undecided, None
        if counts and self._repeats_left and not self.batches:
            self.add(*counts)

    def is_same_batch(self) -> bool:
        """Whether no batch has come since the last step, in a loop that loads them. The loader may also have ended."""
        if self.batches or not self._repeats_left:
            return False
        self._repeats_left -= 1
        return True

    def clear(self) -> None:
        self.batches = self._samples = self._tokens = 0
        self.tokens_of_passes = None
        if not self._steps:
            self._held.clear()

    def take(self, passes: int) -> Counts:
        self._repeats_left = _MAX_REPEATS if 0 < self.batches <= passes + _LOOKAHEAD else 0
        if passes and (self._steps < 2 or self._held):
            self._correct_for_held(passes)
        samples, tokens = self._samples or None, self._tokens if self.has_tokens else self.tokens_of_passes
        self.clear()
        return samples, tokens

    def _correct_for_held(self, passes: int) -> None:
        self._steps += 1
        if self._steps == 1 and self.batches <= passes + _LOOKAHEAD:
            self._held.clear()
        elif self._steps == 1:
            self._samples = self._tokens = 0
            self._release(passes)
        elif not self.batches:
            self._release(passes)
        else:
            self._release(self.batches - passes if self._steps == 2 else 0)
            self._held.clear()

    def _release(self, count: int) -> None:
        for _ in range(min(count, len(self._held))):
            self._count(*self._held.pop())

    def _count(self, samples: Any, tokens: Any) -> None:
        self._samples = None if samples is None or self._samples is None else self._samples + samples
        self._tokens = None if tokens is None or self._tokens is None else self._tokens + tokens
