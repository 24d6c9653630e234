"""A CNN that computes a word's embedding from its UTF-8 bytes, so that no word is out of vocabulary."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lexkiln.baselines.layers.rnn import create_linear_layer
from lexkiln.distributed.mesh import SINGLE_RANK_GROUP
from lexkiln.distributed.parameter_spec import ParameterSpec
from lexkiln.distributed.tensor_parallel_layers import ReplicatedEmbedding
from lexkiln.nn.norm import Norm

# A long word is reduced to a prefix and a suffix of this many bytes each, which is three Japanese characters.
_AFFIX_BYTES = 9
_BOUNDARY_MARKER = b"\xff"  # This byte never occurs in UTF-8.
_BYTES_PER_WORD = 2 * _AFFIX_BYTES + 2
_BYTE_EMBEDDING_SIZE = 16
_KERNEL_SIZES = (1, 2, 3, 4, 6)


def encode_word_bytes(words: Sequence[str]) -> np.ndarray:
    """Return the bytes of `words`, between boundary markers and zero-padded, of shape [len(words), bytes_per_word]."""
    encoded_words = (word.encode() for word in words)
    truncated_words = (word[:_AFFIX_BYTES] + word[_AFFIX_BYTES:][-_AFFIX_BYTES:] for word in encoded_words)
    buffer = bytearray().join(
        (_BOUNDARY_MARKER + word + _BOUNDARY_MARKER).ljust(_BYTES_PER_WORD, b"\0") for word in truncated_words
    )
    return np.frombuffer(buffer, np.uint8).reshape(-1, _BYTES_PER_WORD)


def build_char_cnn_inputs(word_bytes: Tensor) -> dict[str, Tensor]:
    """Deduplicate `word_bytes` [..., bytes_per_word] into the inputs of `CharCnn`, which embeds each word once."""
    opaque_words = word_bytes.numpy().view(f"V{_BYTES_PER_WORD}")[..., 0]
    unique_words, word_indices = np.unique(opaque_words, return_inverse=True)
    return {
        "unique_word_bytes": torch.from_numpy(unique_words.view(np.uint8).reshape(-1, _BYTES_PER_WORD)),
        "word_indices": torch.from_numpy(word_indices),
    }


class CharCnn(nn.Module):
    """Convolutions of several kernel sizes, max pooling, a highway layer and a projection (Kim et al., 2016)."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        channels_per_kernel = hidden_size // 4
        channel_count = channels_per_kernel * len(_KERNEL_SIZES)
        byte_embedding_spec = ParameterSpec((256, _BYTE_EMBEDDING_SIZE), "embedding", std=1.0)
        self.bytes = ReplicatedEmbedding(byte_embedding_spec, SINGLE_RANK_GROUP)
        self.filters = nn.ModuleList(
            create_linear_layer(kernel_size * _BYTE_EMBEDDING_SIZE, channels_per_kernel, bias=False)
            for kernel_size in _KERNEL_SIZES
        )
        self.pooled_norm = Norm(channel_count, SINGLE_RANK_GROUP, 1e-5, rms=False, bias=True)
        self.highway = create_linear_layer(channel_count, 2 * channel_count)
        self.projection = create_linear_layer(channel_count, hidden_size)

    def forward(self, unique_word_bytes: Tensor, word_indices: Tensor, dtype: torch.dtype) -> Tensor:
        """Embed `unique_word_bytes` [unique_word_count, bytes_per_word], and gather the rows at `word_indices`.

        The result has shape [*word_indices.shape, hidden_size].
        """
        byte_embeddings = self.bytes(unique_word_bytes.long()).to(dtype)
        pooled_features = []
        for kernel_size, convolution in zip(_KERNEL_SIZES, self.filters, strict=True):
            # Each convolution is a linear layer over the concatenated embeddings of a window.
            window_count = _BYTES_PER_WORD - kernel_size + 1
            shifted = [byte_embeddings[:, offset : offset + window_count] for offset in range(kernel_size)]
            pooled_features.append(convolution(torch.cat(shifted, 2)).max(1).values)
        features = self.pooled_norm(torch.cat(pooled_features, 1))
        transformed, gate = self.highway(features).chunk(2, 1)
        return F.embedding(word_indices, self.projection(features.lerp(transformed.relu(), gate.sigmoid())))
