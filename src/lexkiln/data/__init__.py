"""The data library: everything that reads, tokenizes or samples data, for use by any command.

- `io`: local and remote files, decompression, lines, tables and the `bad_records` policy.
- `readers`: the documents of a pre-training corpus, from each supported file format.
- `labeled`: examples for fine-tuning and evaluation, and their train, dev and test splits.
- `images`: image data sets and the encoding of their pixels.
- `tokenization`: tokenizers and input templates.
- `prepared`: the shard format that `prepare` writes and training reads.
- `sampling`: stateless shuffling and batching.

`lexkiln.data_prep` is the application built on this library. It implements the `prepare` command: work units, workers,
cleaning, deduplication and tokenizer training. It imports this package, and this package never imports it. Code belongs
here if it defines a format or if several commands need it, and in `data_prep` if it is a step of preparing a corpus.
"""
