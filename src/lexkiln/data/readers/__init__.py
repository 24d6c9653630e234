"""Readers of pre-training corpora, one for each file format. `documents.py` is the entry point.

Each reader yields (record number, text) pairs, where the number counts the file's lines, rows, items or records.
"""
