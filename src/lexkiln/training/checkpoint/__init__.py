"""Writing, reading and retaining checkpoints, and opening the model that a run starts from."""
