"""A byte-level language model that learns in a minute on one core, and its text."""

from __future__ import annotations

from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

CONTEXT = 64
BATCH_SIZE = 16
_WIDTH = 64
_BYTE_VALUES = 256


class TinyTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes = nn.Embedding(_BYTE_VALUES, _WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, _WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _BYTE_VALUES))

    def forward(self, inputs: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, device=inputs.device)
        hidden = self.bytes(inputs) + self.positions
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        logits: Tensor = self.head(hidden)
        return logits


def load_text() -> tuple[Tensor, Tensor]:
    """The Python language reference, which comes with the interpreter: one part to train on, one to test."""
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
    split = len(text) * 19 // 20
    return text[:split], text[split:]


def random_batches(text: Tensor, count: int, seed: int, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """Passages of the text, and the byte that follows each of their bytes."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(count):
        starts = torch.randint(len(text) - CONTEXT, (BATCH_SIZE, 1), generator=generator)
        passages = text[starts + torch.arange(CONTEXT + 1)].to(device)
        yield passages[:, :-1], passages[:, 1:]
