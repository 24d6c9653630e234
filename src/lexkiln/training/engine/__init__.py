"""The adapter to DeepSpeed ZeRO."""
