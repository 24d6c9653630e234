"""Continues the training of byte-pair encoding from words that an existing tokenizer has already split into pieces.

The trainer of `tokenizers` can only start from single characters, and cannot be kept from learning certain tokens.
"""

import heapq
import itertools
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping

type Pair = tuple[str, str]
_MIN_PAIR_COUNT = 2
_NO_POSITION = -1


def learn_merges(word_counts: Mapping[tuple[str, ...], int], is_allowed: Callable[[str], bool]) -> Iterator[Pair]:
    """Yield the most frequent pair of adjacent pieces whose concatenation `is_allowed`, merge it, and repeat.

    A merge visits only the occurrences of its pair, so the total time is almost linear in the number of pieces.
    """
    corpus = _LinkedPieces(word_counts)
    heap: list[tuple[int, Pair]] = []
    while True:
        for pair in corpus.pop_new_pairs():
            if corpus.pair_counts[pair] >= _MIN_PAIR_COUNT and is_allowed("".join(pair)):
                heapq.heappush(heap, (-corpus.pair_counts[pair], pair))
        if not heap:
            return
        negative_count, pair = heapq.heappop(heap)
        count = corpus.pair_counts[pair]
        if count == -negative_count:
            yield pair
            corpus.merge_pair(pair)
        elif count >= _MIN_PAIR_COUNT:  # Other merges have changed the count since the entry was pushed.
            heapq.heappush(heap, (-count, pair))


class _LinkedPieces:
    """The pieces of all distinct words, as doubly linked lists in flat arrays, with an index of adjacent pairs."""

    def __init__(self, word_counts: Mapping[tuple[str, ...], int]) -> None:
        self.pair_counts = Counter[Pair]()
        self._pieces = list(itertools.chain.from_iterable(word_counts))
        self._weights = array("q")
        self._previous = array("i")
        self._next = array("i")
        # The positions of each pair's left piece. An entry goes stale when a merge changes either piece.
        self._positions = defaultdict[Pair, array](lambda: array("i"))
        self._new_pairs: set[Pair] = set()
        for word, count in word_counts.items():
            positions = range(len(self._weights), len(self._weights) + len(word))
            self._weights.extend([count] * len(word))
            self._previous.extend([_NO_POSITION, *positions[:-1]])
            self._next.extend([*positions[1:], _NO_POSITION])
            for position in positions:
                self._count_pair(position, 1)

    def pop_new_pairs(self) -> set[Pair]:
        """Return the pairs that have gained occurrences since the last call."""
        new_pairs = self._new_pairs
        self._new_pairs = set()
        return new_pairs

    def merge_pair(self, pair: Pair) -> None:
        merged_piece = "".join(pair)
        for left in sorted(self._positions.pop(pair)):  # Overlapping occurrences merge from the left, as in encoding.
            right = self._next[left]
            if right == _NO_POSITION or (self._pieces[left], self._pieces[right]) != pair:
                continue
            for position in (self._previous[left], left, right):
                self._count_pair(position, -1)
            following = self._next[right]
            self._pieces[left] = merged_piece
            self._next[left] = following
            self._next[right] = _NO_POSITION
            if following != _NO_POSITION:
                self._previous[following] = left
            for position in (self._previous[left], left):
                self._count_pair(position, 1)

    def _count_pair(self, left: int, sign: int) -> None:
        """Add the pair that starts at the position `left` if `sign` is 1, or subtract it if it is -1."""
        if left == _NO_POSITION or self._next[left] == _NO_POSITION:
            return
        pair = (self._pieces[left], self._pieces[self._next[left]])
        self.pair_counts[pair] += sign * self._weights[left]
        if sign > 0:
            self._positions[pair].append(left)
            self._new_pairs.add(pair)
