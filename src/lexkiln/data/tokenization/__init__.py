"""Tokenizers: loading, saving and encoding, with the same ids as transformers."""
