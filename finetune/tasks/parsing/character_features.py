"""Hashed character features, which the parser adds to the hidden state of each character's token.

The hashes index a trained embedding, so changing any of them breaks stored parsers.
"""

import functools
import unicodedata

import numpy as np

from lexkiln.models.biaffine_parser import FEATURE_BUCKET_COUNT

_NGRAM_OFFSETS = ((0,), (-1,), (1,), (-1, 0), (0, 1), (-2, -1), (1, 2), (-1, 0, 1))
_PADDING = 2  # the largest absolute offset in _NGRAM_OFFSETS
_SCRIPT_NAME_PREFIXES = ("CJK", "HIRAGANA", "KATAKANA", "LATIN SMALL", "LATIN CAPITAL", "DIGIT")
_MAX_DISTANCE_IN_TOKEN = 4
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def compute_character_features(characters: str, follows_space: np.ndarray, token_indices: np.ndarray) -> np.ndarray:
    """Return hash bucket indices of shape [len(characters), feature_count] for a sentence without its whitespace.

    For each character, `follows_space` says whether whitespace preceded it, and `token_indices` which token contains
    it. The features combine character n-grams, scripts, adjacent spaces and the position within the token.
    """
    properties = np.array(list(map(_get_code_point_and_script, characters)))
    code_points, scripts = np.pad(properties, ((_PADDING, _PADDING), (0, 0))).T
    indices = np.arange(len(characters))
    padded_indices = indices + _PADDING
    precedes_space = np.append(follows_space[1:], True)
    distances_to_token_ends = [
        indices - np.searchsorted(token_indices, token_indices),
        np.searchsorted(token_indices, token_indices, "right") - indices - 1,
    ]
    templates = [
        *([code_points[padded_indices + offset] for offset in offsets] for offsets in _NGRAM_OFFSETS),
        [*(scripts[padded_indices + offset] for offset in (-1, 0, 1)), follows_space, precedes_space],
        [*np.minimum(distances_to_token_ends, _MAX_DISTANCE_IN_TOKEN), follows_space, precedes_space],
        [code_points[padded_indices], *np.minimum(distances_to_token_ends, 1)],
    ]
    return np.stack([_hash_feature(index, components) for index, components in enumerate(templates)], 1)


@functools.cache
def _get_code_point_and_script(character: str) -> tuple[int, int]:
    """Return the code point after NFKC normalization, and a script id. Ids start at 1, because 0 is padding."""
    normalized = unicodedata.normalize("NFKC", character)[0]
    name = unicodedata.name(normalized, "")
    matching_indices = (index for index, prefix in enumerate(_SCRIPT_NAME_PREFIXES) if name.startswith(prefix))
    return ord(normalized), 1 + next(matching_indices, len(_SCRIPT_NAME_PREFIXES))


def _hash_feature(template_index: int, components: list[np.ndarray]) -> np.ndarray:
    """Return the bucket of each character, given the arrays of shape [character_count] that make up one feature."""
    hashes = np.full(len(components[0]), template_index + 1, np.uint64) * _HASH_MULTIPLIER
    for component in components:
        hashes = (hashes ^ (hashes >> np.uint64(32)) ^ component.astype(np.uint64)) * _HASH_MULTIPLIER
    return (hashes >> np.uint64(32)).astype(np.int64) % FEATURE_BUCKET_COUNT
