"""Turns a raw corpus of text or images into train and validation shards."""
