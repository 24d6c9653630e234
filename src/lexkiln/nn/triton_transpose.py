"""A Triton kernel that transposes a matrix of one-byte elements, in tiles, so that both sides access whole rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_SIZE = 128


@triton.jit
def transpose_kernel(
    source_pointer: tl.tensor,  # [row_count, column_count]
    destination_pointer: tl.tensor,  # [column_count, row_count]
    row_count: tl.tensor,
    column_count: tl.tensor,
    tile_size: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * tile_size + tl.arange(0, tile_size))[:, None]
    columns = (tl.program_id(1).to(tl.int64) * tile_size + tl.arange(0, tile_size))[None, :]
    is_inside = (rows < row_count) & (columns < column_count)
    tile = tl.load(source_pointer + rows * column_count + columns, is_inside)
    tl.store(destination_pointer + columns * row_count + rows, tile, is_inside)


def transpose_bytes(matrix: Tensor) -> Tensor:
    """Return `matrix.t().contiguous()`."""
    row_count, column_count = matrix.shape
    transposed = matrix.new_empty(column_count, row_count)
    grid = (triton.cdiv(row_count, _TILE_SIZE), triton.cdiv(column_count, _TILE_SIZE))
    byte_views = (tensor.view(torch.uint8) for tensor in (matrix.contiguous(), transposed))
    transpose_kernel[grid](*byte_views, row_count, column_count, _TILE_SIZE, num_warps=8)
    return transposed
