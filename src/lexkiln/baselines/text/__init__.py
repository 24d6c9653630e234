"""Baselines for text."""
