"""Optimizers that work on sharded parameters."""
