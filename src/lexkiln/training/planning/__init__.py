"""Estimates of memory, traffic and FLOPs, and the choice of a parallel layout."""
