"""Baselines: small classical and neural models against which a pre-trained Transformer is compared."""
