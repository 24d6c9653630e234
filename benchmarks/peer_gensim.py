"""Trains skip-gram vectors with gensim on tokenized lines, saves them, and prints their word-similarity score."""

import json
import os
import sys

from gensim.models import Word2Vec

corpus_path, pairs_path, output_path = sys.argv[1:]
# `corpus_file` is gensim's fastest input method.
vectors = Word2Vec(corpus_file=corpus_path, sg=1, workers=len(os.sched_getaffinity(0))).wv
vectors.save_word2vec_format(output_path)
_, spearman, _ = vectors.evaluate_word_pairs(pairs_path)
print(json.dumps({"spearman": spearman.statistic}))
