"""Computes the keys that duplicates have in common: a content hash, and MinHash bands for near-duplicates."""

import numpy as np
import xxhash

from lexkiln.data.sampling import hash_uint64
from lexkiln.data_prep.config import DedupConfig
from lexkiln.data_prep.drop_log import DocumentBatch
from lexkiln.data_prep.word_hashing import HASH_MULTIPLIER, HashedWords, combine_hashes

# A key's lowest bit is its index in DUPLICATE_REASONS.
DUPLICATE_REASONS = ("duplicate_exact", "duplicate_near")
NEAR_DUPLICATE_BIT = np.uint64(1)


def compute_dedup_keys(batch: DocumentBatch, config: DedupConfig) -> tuple[np.ndarray, np.ndarray]:
    """Return the keys of `batch` and the document id of each, both of shape [key_count].

    Every document has an exact key, so `config.near` also finds copies of documents that are shorter than one n-gram.
    """
    document_ids = np.fromiter(batch, np.uint64, len(batch))
    exact_keys = np.fromiter(map(xxhash.xxh3_64_intdigest, batch.values()), np.uint64, len(batch)) & ~NEAR_DUPLICATE_BIT
    if not config.near:
        return exact_keys, document_ids
    texts = [text.decode() for text in batch.values()]
    text_indices, signatures = compute_minhash_signatures(texts, config.ngram, config.bands * config.rows)
    # Texts with Jaccard similarity s agree in at least one band with probability 1 - (1 - s^rows)^bands.
    band_hashes = hash_uint64(np.arange(1, config.bands + 1, dtype=np.uint64))[:, None]
    for row in signatures.reshape(config.rows, config.bands, -1):
        band_hashes = combine_hashes(band_hashes, row)
    near_keys = hash_uint64(band_hashes).ravel() | NEAR_DUPLICATE_BIT
    near_document_ids = np.tile(document_ids[text_indices], config.bands)
    return np.concatenate([exact_keys, near_keys]), np.concatenate([document_ids, near_document_ids])


def compute_minhash_signatures(
    texts: list[str], ngram_size: int, permutation_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the `texts` that have at least `ngram_size` words, and their MinHash signatures.

    The signatures have shape [permutation_count, len(indices)]: each text's minimum n-gram hash in each permutation.
    """
    words = HashedWords(texts, "matching")
    ngram_starts, ngram_hashes = words.hash_ngrams(ngram_size)
    text_indices = np.flatnonzero(words.word_counts >= ngram_size)
    text_offsets = np.searchsorted(ngram_starts, words.document_offsets[text_indices])
    # Multiplying by an odd number permutes the odd numbers, and SIMD multiplies eight 32-bit values at a time.
    shingles = (ngram_hashes >> np.uint64(32)).astype(np.uint32) | np.uint32(1)
    seeds = np.arange(1, permutation_count + 1, dtype=np.uint64) * np.uint64(HASH_MULTIPLIER)
    multipliers = hash_uint64(seeds).astype(np.uint32) | np.uint32(1)
    signatures = np.empty((permutation_count, len(text_indices)), np.uint32)
    permuted = np.empty_like(shingles)
    if len(text_indices):
        for multiplier, row in zip(multipliers, signatures, strict=True):
            np.minimum.reduceat(np.multiply(shingles, multiplier, out=permuted), text_offsets, out=row)
    return text_indices, signatures
