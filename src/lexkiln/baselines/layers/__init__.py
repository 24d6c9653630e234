"""Layers that several neural baselines share."""
