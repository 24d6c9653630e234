"""Spectrograms, MFCCs, formants and quantization."""
