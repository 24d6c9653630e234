"""Metrics, computed as the official script of each benchmark defines them."""
