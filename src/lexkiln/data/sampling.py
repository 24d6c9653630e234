"""Stateless shuffling, sampling and batching.

The examples of a step are a pure function of the seed and the step, so a checkpoint needs no data loader state.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

# The token budget of one inference batch, by device type.
INFERENCE_BATCH_TOKENS = {"cpu": 2048, "cuda": 65536}
_FEISTEL_ROUND_COUNT = 6
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2^64 divided by the golden ratio


def shuffle_sample_indices(sample_indices: np.ndarray, example_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the epoch and the example index of each of `sample_indices`, which count from the start of training.

    Each epoch is a different permutation of the `example_count` examples.
    """
    epochs, positions = np.divmod(sample_indices, example_count)
    example_indices = np.empty_like(positions)
    for epoch in np.unique(epochs):
        round_keys = np.random.SeedSequence([seed, int(epoch)]).generate_state(_FEISTEL_ROUND_COUNT, np.uint64)
        example_indices[epochs == epoch] = _permute_indices(positions[epochs == epoch], example_count, round_keys)
    return epochs, example_indices


def compute_window_starts(sample_indices: np.ndarray, stream_length: int, window_size: int, seed: int) -> list[int]:
    """Return the start offset of each sample's window in a circular stream of `stream_length` tokens.

    Each epoch adds a different random offset, so the window boundaries change between epochs.
    """
    epochs, window_indices = shuffle_sample_indices(sample_indices, max(1, stream_length // window_size), seed)
    epoch_offsets = {epoch: compute_epoch_offset(epoch, stream_length, seed) for epoch in set(epochs.tolist())}
    return [
        epoch_offsets[epoch] + window_index * window_size
        for epoch, window_index in zip(epochs.tolist(), window_indices.tolist(), strict=True)
    ]


def compute_epoch_offset(epoch: int, stream_length: int, seed: int) -> int:
    """Return the position in the stream at which the first window of `epoch` starts, before the shuffle."""
    return int(np.random.default_rng([seed, epoch]).integers(stream_length))


def compute_evenly_spaced_indices(size: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` indices, evenly spaced over `range(size)`.

    Unlike a prefix, this keeps a short evaluation from covering only one document.
    """
    count = min(size, max_count)
    return np.arange(count, dtype=np.int64) * size // count


def sample_evenly[Item](items: Sequence[Item], max_count: int) -> list[Item]:
    """Return at most `max_count` evenly spaced elements of `items`."""
    return [items[index] for index in compute_evenly_spaced_indices(len(items), max_count)]


def batch_by_token_budget[Item](
    items: Iterable[Item], get_length: Callable[[Item], int], max_tokens: int
) -> Iterator[list[Item]]:
    """Yield batches of consecutive `items` with at most `max_tokens` tokens. A longer item forms a batch by itself."""
    batch: list[Item] = []
    token_count = 0
    for item in items:
        length = get_length(item)
        if batch and token_count + length > max_tokens:
            yield batch
            batch = []
            token_count = 0
        batch.append(item)
        token_count += length
    if batch:
        yield batch


def batch_by_length(lengths: Mapping[int, int], max_tokens: int) -> Iterator[list[int]]:
    """Yield inference batches of the example indices that are the keys of `lengths`, shortest example first.

    Examples of similar length need little padding, and can share one batched matrix multiplication.
    """
    return batch_by_token_budget(sorted(lengths, key=lengths.__getitem__), lengths.__getitem__, max_tokens)


def _permute_indices(indices: np.ndarray, size: int, round_keys: np.ndarray) -> np.ndarray:
    """Map `indices` through a pseudorandom permutation of `range(size)`.

    A Feistel network needs no permutation table, which would take gigabytes for a trillion tokens. Its domain is a
    power of four, so it is applied again to any result that is not below `size` (cycle walking).
    """
    half_bit_count = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    half_mask = (np.uint64(1) << half_bit_count) - np.uint64(1)
    values = indices.astype(np.uint64)
    is_pending = np.ones(len(values), bool)
    while is_pending.any():
        left = values[is_pending] >> half_bit_count
        right = values[is_pending] & half_mask
        for key in round_keys:
            left, right = right, left ^ ((hash_uint64(right ^ key) >> np.uint64(32)) & half_mask)
        values[is_pending] = (left << half_bit_count) | right
        is_pending = values >= size
    return values.astype(np.int64)


def hash_uint64(values: np.ndarray) -> np.ndarray:
    """Apply a bijective hash to uint64 `values`, in which every input bit affects every output bit."""
    for _ in range(2):
        values = (values ^ (values >> np.uint64(32))) * _HASH_MULTIPLIER
    return values ^ (values >> np.uint64(32))
