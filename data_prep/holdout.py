"""Plans which documents are held out for validation.

The base rule holds out a document whose content hash, its key, is below `val_fraction` of the hash range. That needs
no coordination, and gives a text the same split in every dataset. The plan records the exceptions to it:

1. Near-duplicates form a group, which follows the key of one member.
2. If validation then misses its token budget by more than a tolerance, groups change splits until it is met, and one
   group of long documents may be cut.

The planner streams the sketches, and holds only the candidates for validation and their near-duplicates in memory.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from pydantic import Field

from lexkiln.config import FrozenModel
from lexkiln.data.sampling import hash_uint64
from lexkiln.data_prep.executor import HASH_RANGE
from lexkiln.errors import UserError

BUDGET_TOLERANCE = 0.1
MIN_CANDIDATES = 10_000
_MIN_CUT_DOCUMENT_TOKENS = 256
_ANCHOR_TOKENS = 16
# More documents than this that resemble one another, and that exceed the tolerance, only share boilerplate.
_MAX_GROUP_DOCUMENTS = 16
_BITMAP_ENTRIES_PER_HASH = 16
_MAX_BITMAP_BITS = 28

SketchReader = Callable[[], Iterator[np.ndarray]]


class DocumentCut(FrozenModel):
    """Where the documents of one group are cut. The head goes to training and the tail to validation."""

    keys: list[int]
    tail_fraction: float
    anchor: list[int] = Field(default_factory=list)  # The first token ids of one member's tail.

    def find_position(self, token_ids: np.ndarray) -> int:
        """Return the index of the tail's first token, in a document of at least two tokens.

        The occurrence of `anchor` nearest to `tail_fraction` is preferred, so that near-duplicates with different
        headers or footers are cut at the same text.
        """
        position = min(max(round(len(token_ids) * (1 - self.tail_fraction)), 1), len(token_ids) - 1)
        if not 0 < len(self.anchor) < len(token_ids):
            return position
        matches = np.flatnonzero(token_ids[1 : len(token_ids) - len(self.anchor) + 1] == self.anchor[0]) + 1
        for offset, token_id in enumerate(self.anchor):
            matches = matches[token_ids[matches + offset] == token_id]
        return int(matches[np.abs(matches - position).argmin()]) if len(matches) else position


class HoldoutPlan(FrozenModel):
    """The rule that assigns each document to a split, by its key."""

    threshold: int  # Keys below it are held out.
    flipped_keys: list[int] = Field(default_factory=list)  # The sorted exceptions, in both directions.
    cut: DocumentCut | None = None


@dataclass(frozen=True)
class _DuplicateGroups:
    """The candidates as groups of near-duplicates."""

    keys: np.ndarray  # [key_count], distinct and sorted
    group_indices: np.ndarray  # [key_count]
    scores: np.ndarray  # [group_count], the key that determines the whole group's split
    token_counts: np.ndarray  # [group_count]
    max_lengths: np.ndarray  # [group_count]


def plan_holdout(
    read_sketches: SketchReader,
    read_document: Callable[[int], np.ndarray],
    document_count: int,
    token_count: int,
    val_fraction: float,
) -> HoldoutPlan:
    """Return the plan for a corpus. `read_document` returns the token ids of the first document with a given key."""
    threshold = int(val_fraction * HASH_RANGE)
    budget = val_fraction * token_count
    candidate_fraction = max(2 * val_fraction, MIN_CANDIDATES / document_count)
    max_key = min(int(candidate_fraction * HASH_RANGE), HASH_RANGE - 1)
    groups = _find_groups(read_sketches, max_key, BUDGET_TOLERANCE * budget)
    is_held_out, cut_index = _select_groups(groups, threshold, budget, token_count)
    is_flipped = is_held_out[groups.group_indices] != (groups.keys < threshold)
    flipped_keys = groups.keys[is_flipped].tolist()
    if cut_index is None:
        return HoldoutPlan(threshold=threshold, flipped_keys=flipped_keys)
    if groups.max_lengths[cut_index] < 2:
        raise UserError("the input is a single token, which cannot be split into train and validation")
    missing_tokens = budget - groups.token_counts[is_held_out].sum()
    cut = DocumentCut(
        keys=groups.keys[groups.group_indices == cut_index].tolist(),
        tail_fraction=missing_tokens / groups.token_counts[cut_index],
    )
    token_ids = read_document(int(groups.scores[cut_index]))
    anchor = token_ids[cut.find_position(token_ids) :][:_ANCHOR_TOKENS].tolist()
    return HoldoutPlan(threshold=threshold, flipped_keys=flipped_keys, cut=cut.model_copy(update={"anchor": anchor}))


class _HashSet:
    """A set of 64-bit hashes. A bitmap of their top bits rejects most lookups before the binary search."""

    def __init__(self, hashes: np.ndarray) -> None:
        ordered = np.sort(hashes, axis=None)  # This is several times faster than np.unique's hash table.
        self.hashes = ordered[np.concatenate([[True], ordered[1:] != ordered[:-1]])]
        bitmap_bits = min((_BITMAP_ENTRIES_PER_HASH * len(self.hashes)).bit_length(), _MAX_BITMAP_BITS)
        self._shift = np.uint64(64 - bitmap_bits)
        self._bitmap = np.zeros(1 << bitmap_bits, bool)
        self._bitmap[self.hashes >> self._shift] = True

    def find_matches(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each entry of the 2-D `table` that is in the set, its row and its index in `hashes`."""
        rows, columns = np.nonzero(self._bitmap[table >> self._shift])
        values = table[rows, columns]
        indices = np.searchsorted(self.hashes, values)
        is_match = self.hashes.take(indices, mode="clip") == values
        return rows[is_match], indices[is_match]


def _find_groups(read_sketches: SketchReader, max_key: int, tolerance_tokens: float) -> _DuplicateGroups:
    """Group the documents with a key up to `max_key`, or longer than `tolerance_tokens`, with their near-duplicates."""

    def is_candidate(sketches: np.ndarray) -> np.ndarray:
        return (sketches["key"] <= max_key) | (sketches["length"] > tolerance_tokens)

    def is_boilerplate(document_counts: np.ndarray, token_counts: np.ndarray) -> np.ndarray:
        return (document_counts > _MAX_GROUP_DOCUMENTS) & (token_counts > tolerance_tokens)

    bands = _HashSet(np.concatenate([sketches["bands"][is_candidate(sketches)] for sketches in read_sketches()]))
    band_document_counts = np.zeros(len(bands.hashes), np.int64)
    band_token_counts = np.zeros(len(bands.hashes), np.int64)
    for sketches in read_sketches():
        rows, indices = bands.find_matches(sketches["bands"])
        np.add.at(band_document_counts, indices, 1)
        np.add.at(band_token_counts, indices, sketches["length"][rows])
    is_usable = ~is_boilerplate(band_document_counts, band_token_counts)

    batches = []
    for sketches in read_sketches():
        rows, indices = bands.find_matches(sketches["bands"])
        is_member = is_candidate(sketches)
        is_member[rows[is_usable[indices]]] = True
        batches.append(sketches[is_member])
    members = np.concatenate(batches)
    keys, key_indices = np.unique(members["key"], return_inverse=True)
    rows, indices = bands.find_matches(members["bands"])
    edge_key_indices = key_indices[rows]
    is_edge = is_usable[indices]
    # Templated documents can form one long chain, although no single band is frequent. Such a component keeps only
    # its rare bands, and if that does not break it up, none.
    for max_band_documents in (_MAX_GROUP_DOCUMENTS, 0, 0):
        roots = _find_component_roots(keys, edge_key_indices[is_edge], indices[is_edge], len(bands.hashes))
        component_token_counts = np.bincount(roots[key_indices], members["length"], len(keys))
        is_chain = is_boilerplate(np.bincount(roots, minlength=len(keys)), component_token_counts)
        if not is_chain.any():
            break
        is_edge &= ~is_chain[roots[edge_key_indices]] | (band_document_counts[indices] <= max_band_documents)

    distinct_roots, group_indices = np.unique(roots, return_inverse=True)
    max_lengths = np.zeros(len(distinct_roots), np.int64)
    np.maximum.at(max_lengths, group_indices[key_indices], members["length"])
    token_counts = np.bincount(group_indices[key_indices], members["length"])
    return _DuplicateGroups(keys, group_indices, keys[distinct_roots], token_counts, max_lengths)


def _find_component_roots(
    keys: np.ndarray, key_indices: np.ndarray, band_indices: np.ndarray, band_count: int
) -> np.ndarray:
    """Return the index of each key's root, in the graph whose edges join `key_indices` to `band_indices`.

    The root is the member whose rehashed key is lowest. The lowest key itself would favor groups for validation.
    """
    order = hash_uint64(keys).argsort()
    ranks = order.argsort()
    edge_ranks = ranks[key_indices]
    labels = np.arange(len(keys))
    while True:
        band_labels = np.full(band_count, len(keys))
        np.minimum.at(band_labels, band_indices, labels[edge_ranks])
        new_labels = labels.copy()
        np.minimum.at(new_labels, edge_ranks, band_labels[band_indices])
        if np.array_equal(new_labels, labels):
            return order[labels[ranks]]
        labels = new_labels[new_labels]


def _select_groups(
    groups: _DuplicateGroups, threshold: int, budget: float, token_count: int
) -> tuple[np.ndarray, int | None]:
    """Return which groups are held out whole, and the index of the group to cut, if any. No split stays empty.

    As few groups as possible leave the split that the base rule gives them: an excess is removed starting with the
    largest, and a deficit is filled in the order of the scores.
    """
    min_tokens = (1 - BUDGET_TOLERANCE) * budget
    max_tokens = min((1 + BUDGET_TOLERANCE) * budget, token_count - 1)
    is_below_threshold = groups.scores < threshold
    order = np.lexsort([groups.scores, np.where(is_below_threshold, groups.token_counts, np.inf)])
    base_order = order[: is_below_threshold.sum()]
    kept_count = int(np.searchsorted(groups.token_counts[base_order].cumsum(), max_tokens, "right"))
    is_held_out = np.zeros(len(order), bool)
    is_held_out[order[:kept_count]] = True
    held_out_tokens = groups.token_counts[is_held_out].sum()
    for index in order[kept_count:].tolist():
        if held_out_tokens >= min_tokens:
            break
        if held_out_tokens + groups.token_counts[index] <= max_tokens:
            is_held_out[index] = True
            held_out_tokens += groups.token_counts[index]
        elif groups.max_lengths[index] >= _MIN_CUT_DOCUMENT_TOKENS:
            return is_held_out, index
    if not held_out_tokens:  # Every document is too short to cut, and yet longer than the budget.
        if groups.token_counts[order[0]] == token_count:
            return is_held_out, int(order[0])
        is_held_out[order[0]] = True
    return is_held_out, None
