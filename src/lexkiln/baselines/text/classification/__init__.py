"""Text classification and tagging with TF-IDF and with RNNs."""
