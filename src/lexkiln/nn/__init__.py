"""The layers that every model shares: the Transformer block, attention, normalization and the fused output loss."""
