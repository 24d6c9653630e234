"""Graceful stops, hang detection and failure reports."""
