"""A model definition for OpenNMT-tf's `--model`."""

import opennmt


def model():
    return opennmt.models.Transformer(
        opennmt.inputters.WordEmbedder(16),
        opennmt.inputters.WordEmbedder(16),
        num_layers=1,
        num_units=16,
        num_heads=2,
        ffn_inner_dim=32,
    )
