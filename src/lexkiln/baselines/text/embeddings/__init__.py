"""Word vectors: word2vec and fastText."""
