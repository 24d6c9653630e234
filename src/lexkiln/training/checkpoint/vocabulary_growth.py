"""Gives a stored model rows for the tokens that an extended tokenizer has added.

A new token's row is the mean of the rows of the old tokens that spell it. Unlike a random row, it starts in the right
region of the embedding space, and its logit is never above those of its pieces.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lexkiln.distributed.parameter_spec import ALL_ROWS, ParameterSpec, WeightLoader

# These have one row for each token, and are sharded along that dimension.
_VOCABULARY_PARAMETERS = ("tokens.weight", "head.weight", "head.bias")
_CHUNK_ROW_COUNT = 4096


def create_growing_weight_loader(
    load_stored: WeightLoader, stored_specs: Mapping[str, ParameterSpec], pieces_by_id: Mapping[int, Sequence[int]]
) -> WeightLoader:
    """Return a loader of the stored weights, with the row of each id in `pieces_by_id` computed from its pieces.

    A new id may be below the stored row count, because many models pad their vocabulary with unused rows.
    """

    def load_weight(name: str, spec: ParameterSpec, shard_range: range, rows: slice = ALL_ROWS, /) -> Tensor:
        if name not in _VOCABULARY_PARAMETERS:
            return load_stored(name, spec, shard_range, rows)
        stored_spec = stored_specs[name]
        token_ids = shard_range[rows]
        values = torch.zeros(len(token_ids), *spec.shape[1:])
        if stored_ids := range(token_ids.start, min(token_ids.stop, stored_spec.shape[0])):
            values[: len(stored_ids)] = load_stored(name, stored_spec, stored_ids)
        if new_ids := [token_id for token_id in pieces_by_id if token_id in token_ids]:
            piece_lists = [pieces_by_id[token_id] for token_id in new_ids]
            values[torch.tensor(new_ids) - token_ids.start] = _compute_means(
                load_stored, name, stored_spec, piece_lists
            )
        return values

    return load_weight


def _compute_means(
    load_stored: WeightLoader, name: str, spec: ParameterSpec, piece_lists: Sequence[Sequence[int]]
) -> Tensor:
    """Return the mean of the stored rows in each of `piece_lists`. Only one chunk of the matrix is in memory."""
    piece_counts = torch.tensor([len(pieces) for pieces in piece_lists])
    piece_ids = torch.tensor([piece_id for pieces in piece_lists for piece_id in pieces])
    output_indices = torch.repeat_interleave(piece_counts)
    sums = torch.zeros(len(piece_lists), *spec.shape[1:])
    chunk_indices = piece_ids // _CHUNK_ROW_COUNT
    for chunk_index in chunk_indices.unique().tolist():
        start = chunk_index * _CHUNK_ROW_COUNT
        chunk = load_stored(name, spec, range(start, min(start + _CHUNK_ROW_COUNT, spec.shape[0])))
        is_in_chunk = chunk_indices == chunk_index
        sums.index_add_(0, output_indices[is_in_chunk], chunk[piece_ids[is_in_chunk] - start].float())
    return sums / piece_counts.view(-1, *[1] * (sums.ndim - 1))
