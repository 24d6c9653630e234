"""The training loop that every neural model uses, with its DeepSpeed engine, optimizers and checkpoints."""
