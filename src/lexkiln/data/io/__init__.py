"""File access: local and remote paths, decompression, lines and tables."""
