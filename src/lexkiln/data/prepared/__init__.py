"""The shard format that `prepare` writes and training reads."""
