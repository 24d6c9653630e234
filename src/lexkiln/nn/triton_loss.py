"""The softmax cross-entropy of a chunk of logits as one Triton kernel, which overwrites them with their gradient.

Each program handles one token's row in two passes. The first keeps a running maximum and a running sum of exponentials
(the online softmax of Milakov and Gimelshein, 2018). The second reads the row again, usually from the L2 cache, and
writes softmax(z) - q. Under tensor parallelism the passes are separate launches, with an all-gather between them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lexkiln.distributed.mesh import ParallelGroup

_MAX_BLOCK_SIZE = 8192
_ELEMENTS_PER_WARP = 256  # Each of its 32 threads loads 16 bytes.


@triton.jit
def cross_entropy_kernel(
    logits_pointer: tl.tensor,  # [row_count, padded_column_count]
    labels_pointer: tl.tensor,  # [row_count]
    label_probabilities_pointer: tl.tensor,  # [row_count]
    logsumexp_pointer: tl.tensor,  # [row_count]
    target_logits_pointer: tl.tensor,  # [row_count]: sum(q * z)
    column_count: tl.tensor,
    padded_column_count: tl.tensor,
    uniform_probability: tl.tensor,
    computes_statistics: tl.constexpr,
    writes_gradient: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    row_pointer = logits_pointer + row * padded_column_count
    label = tl.load(labels_pointer + row).to(tl.int32)
    label_probability = tl.load(label_probabilities_pointer + row)
    if computes_statistics:
        maximum = tl.full((), -float("inf"), tl.float32)
        exponential_sum = tl.zeros((), tl.float32)
        target_logits = tl.zeros((block_size,), tl.float32)
        for start in range(0, padded_column_count, block_size):
            columns = start + tl.arange(0, block_size)
            # The mask of a load or a store uses the aligned count, as an odd one would prevent vector instructions.
            logits = tl.load(row_pointer + columns, columns < padded_column_count, 0.0).to(tl.float32)
            targets = tl.where(columns == label, label_probability, 0.0) + uniform_probability
            target_logits += tl.where(columns < column_count, targets * logits, 0.0)
            logits = tl.where(columns < column_count, logits, -float("inf"))
            new_maximum = tl.maximum(maximum, tl.max(logits))
            exponential_sum = exponential_sum * tl.exp(maximum - new_maximum) + tl.sum(tl.exp(logits - new_maximum))
            maximum = new_maximum
        logsumexp = maximum + tl.log(exponential_sum)
        tl.store(logsumexp_pointer + row, logsumexp)
        tl.store(target_logits_pointer + row, tl.sum(target_logits))
    else:
        logsumexp = tl.load(logsumexp_pointer + row)
    if writes_gradient:
        for start in range(0, padded_column_count, block_size):
            columns = start + tl.arange(0, block_size)
            logits = tl.load(row_pointer + columns, columns < padded_column_count, 0.0).to(tl.float32)
            targets = tl.where(columns == label, label_probability, 0.0) + uniform_probability
            gradient = tl.where(columns < column_count, tl.exp(logits - logsumexp) - targets, 0.0)
            tl.store(row_pointer + columns, gradient, columns < padded_column_count)


def compute_cross_entropy_(
    logits: Tensor,
    local_vocab_size: int,
    local_labels: Tensor,
    label_probabilities: Tensor,
    uniform_probability: float,
    z_loss: float,
    tp_group: ParallelGroup,
    needs_gradient: bool,
) -> tuple[Tensor, Tensor]:
    """Return each token's logsumexp over the full vocabulary, and this rank's part of sum(q * z) over all tokens.

    `logits` is contiguous, and its columns from `local_vocab_size` upward are padding. If `needs_gradient`, it is
    overwritten with its gradient. q is `uniform_probability` everywhere, plus `label_probabilities` at `local_labels`.
    """
    row_count, padded_column_count = logits.shape
    logsumexp = logits.new_empty(row_count, dtype=torch.float32)
    target_logits = torch.empty_like(logsumexp)
    block_size = min(triton.next_power_of_2(padded_column_count), _MAX_BLOCK_SIZE)

    def launch_kernel(logsumexp: Tensor, computes_statistics: bool, writes_gradient: bool) -> None:
        cross_entropy_kernel[(row_count,)](
            logits,
            local_labels,
            label_probabilities,
            logsumexp,
            target_logits,
            local_vocab_size,
            padded_column_count,
            uniform_probability,
            computes_statistics,
            writes_gradient,
            block_size,
            num_warps=max(block_size // _ELEMENTS_PER_WARP, 1),
        )

    needs_two_launches = tp_group.size > 1 or z_loss > 0
    launch_kernel(logsumexp, computes_statistics=True, writes_gradient=needs_gradient and not needs_two_launches)
    if tp_group.size > 1:
        logsumexp = tp_group.all_gather(logsumexp).logsumexp(0)
    if needs_gradient and needs_two_launches:
        # Lowering the logsumexp by log(c) multiplies the softmax by c, which is what the z-loss needs.
        shifted_logsumexp = logsumexp - torch.log1p(2 * z_loss * logsumexp) if z_loss else logsumexp
        launch_kernel(shifted_logsumexp, computes_statistics=False, writes_gradient=True)
    return logsumexp, target_logits.sum()
