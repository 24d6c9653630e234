"""The GPU kernels that attend within packed sequences, reading their boundaries from `cu_seqlens`."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

_HEAD_DIM_MULTIPLE = 8
_MAX_HEAD_DIM = 192  # Some GPUs have too little shared memory for larger heads.
_MIN_COMPUTE_CAPABILITY = (8, 0)  # Ampere
_UNLIMITED_WINDOW = -1


def supports_varlen_attention(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    return (
        device.type == "cuda"
        and dtype != torch.float32
        and head_dim % _HEAD_DIM_MULTIPLE == 0
        and head_dim <= _MAX_HEAD_DIM
        and torch.cuda.get_device_capability(device) >= _MIN_COMPUTE_CAPABILITY
    )


def compute_varlen_attention(
    kernel: str,
    qkv: tuple[Tensor, Tensor, Tensor],
    cu_seqlens: Tensor,
    max_seqlen: int,
    is_causal: bool,
    window_size: int | None,
    dropout: float,
) -> Tensor:
    """Return [token_count, num_heads, head_dim]. `kernel` is a value of `KernelChoices.attention`.

    `max_seqlen` may exceed the longest sequence, and `cu_seqlens` may end with empty sequences.
    """
    # cuDNN takes a causal mask only if the queries' and the keys' boundaries are the same object.
    boundaries = (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    if kernel == "flash2" or dropout:
        # This is the operator behind varlen_attn, which does not expose its dropout.
        output, *_ = torch.ops.aten._flash_attention_forward(
            *qkv,
            *boundaries,
            dropout,
            is_causal,
            return_debug_mask=False,
            window_size_left=window_size,
            window_size_right=0 if is_causal else window_size,
        )
        return output
    from torch.nn.attention.varlen import varlen_attn  # Importing it loads torch's compiler, which takes a second.

    query, key, value = qkv
    left_window = _UNLIMITED_WINDOW if window_size is None else window_size
    # FlashAttention serves the layers that cuDNN cannot, such as those with a sliding window.
    backends = [SDPBackend.CUDNN_ATTENTION] if kernel == "cudnn" else []
    with sdpa_kernel([*backends, SDPBackend.FLASH_ATTENTION]):
        return varlen_attn(  # type: ignore[return-value]
            query,
            key,
            value,
            *boundaries,
            window_size=(left_window, 0 if is_causal else left_window),
            enable_gqa=query.shape[1] != key.shape[1],
        )
