"""Checks each fast GPU kernel against the reference one when a run starts, and chooses among those that pass."""
