"""Conversion of models to and from Hugging Face transformers. One `HfNameMap` per family drives both directions."""
