"""Joint word segmentation, tagging, lemmatization and dependency parsing."""
