"""Per-document sketches, from which the train/validation split is planned without reading any tokens again."""

from collections.abc import Sequence

import numpy as np
import xxhash

from lexkiln.data.sampling import hash_uint64

_MINHASH_COUNT = 8
# `key` is the hash of the whole content, `length` the token count, and `bands` the locality-sensitive hashes.
SKETCH_DTYPE = np.dtype([("key", "<u8"), ("length", "<i8"), ("bands", "<u8", _MINHASH_COUNT + 1)])
_NGRAM_SIZE = 8
_MAX_FIRST_LINE_BYTES = 1024
_MAX_SHORT_DOCUMENT_TOKENS = 1024
_MULTIPLIERS = hash_uint64(np.arange(1, _MINHASH_COUNT // 2 + 2, dtype=np.uint64)).astype(np.uint32) | np.uint32(1)


def hash_texts(texts: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Return the hash of each text without its surrounding white space, and the hash of its first line."""
    stripped = list(map(bytes.strip, texts))
    keys = np.fromiter(map(xxhash.xxh3_64_intdigest, stripped), np.uint64, len(texts))
    first_lines = [text[:_MAX_FIRST_LINE_BYTES].partition(b"\n")[0].rstrip() for text in stripped]
    return keys, np.fromiter(map(xxhash.xxh3_64_intdigest, first_lines), np.uint64, len(texts))


def compute_sketches(
    token_ids: np.ndarray, lengths: np.ndarray, keys: np.ndarray, first_line_hashes: np.ndarray
) -> np.ndarray:
    """Return one SKETCH_DTYPE row for each of the documents that `token_ids` holds end to end.

    A band joins two MinHash values of the document's token n-grams, so two documents with Jaccard similarity s agree
    in it with probability s^2. They agree in some band 97% of the time at s = 0.7, and 7% of the time at s = 0.1.
    A footer can outweigh a short document, so the last band of such a document is its first line.
    """
    sketches = np.empty(len(lengths), SKETCH_DTYPE)
    sketches["key"] = keys
    sketches["length"] = lengths
    sketches["bands"] = keys[:, None]  # A document without any n-gram matches only its exact duplicates.
    has_ngrams = lengths >= _NGRAM_SIZE
    if has_ngrams.any():
        stops = lengths.cumsum()[has_ngrams]
        minhashes = _compute_minhashes(_hash_ngrams(token_ids), stops - lengths[has_ngrams], stops - _NGRAM_SIZE + 1)
        bands = minhashes << np.uint64(32) | np.roll(minhashes, 1, axis=0)
        sketches["bands"][has_ngrams, :-1] = hash_uint64(bands.T)
    sketches["bands"][:, -1] = np.where(lengths <= _MAX_SHORT_DOCUMENT_TOKENS, first_line_hashes, keys)
    return sketches


def _hash_ngrams(token_ids: np.ndarray) -> np.ndarray:
    """Return an odd 32-bit hash of the n-gram at each position. Each step doubles the number of tokens covered."""
    hashes = token_ids.astype(np.uint32, copy=False)
    size = 1
    while size < _NGRAM_SIZE:
        combined = hashes[:-size] * _MULTIPLIERS[-1]
        combined ^= combined >> np.uint32(15)
        combined += hashes[size:]
        hashes = combined
        size *= 2
    hashes *= _MULTIPLIERS[-1]
    hashes |= np.uint32(1)
    return hashes


def _compute_minhashes(hashes: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return [_MINHASH_COUNT, len(starts)] minima of `hashes[start:stop]`, each row under another permutation."""
    hashes = hashes[: stops[-1]]
    # Every second segment holds the n-grams that cross a document boundary, and is discarded.
    boundaries = np.stack([starts, stops], axis=1).ravel()[:-1]
    permuted = np.empty_like(hashes)
    minhashes = np.empty((_MINHASH_COUNT, len(starts)), np.uint64)
    for index, multiplier in enumerate(_MULTIPLIERS[:-1]):
        np.multiply(hashes, multiplier, out=permuted)  # An odd multiplier permutes the odd numbers.
        # The maximum is the minimum under the reversed order, which saves half of the multiplications.
        minhashes[2 * index] = np.minimum.reduceat(permuted, boundaries)[::2]
        minhashes[2 * index + 1] = np.maximum.reduceat(permuted, boundaries)[::2]
    return minhashes
