"""Encoder-decoder models for translation and image captioning."""
