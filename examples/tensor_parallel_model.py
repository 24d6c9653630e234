"""A model that uses lexkiln's parallel layers, and so supports tensor parallelism.

    lexkiln pretrain gpt2-tiny --data data --out run --ranks 2 \\
        --set parallel.tensor=2 custom.model=examples/tensor_parallel_model.py:BigramMlp
"""

import torch.nn.functional as F
from torch import Tensor, nn

from lexkiln.extend import ColumnParallelLinear, ParallelGroup, RowParallelLinear, gather_from_sequence_parallel_region


class BigramMlp(nn.Module):
    """Predicts each token from the previous one. The MLP is sharded, and the plain layers are replicated."""

    def __init__(self, vocab_size: int, tp_group: ParallelGroup, hidden_size: int = 128) -> None:
        super().__init__()
        self.tp_group = tp_group
        self.embedding = nn.Embedding(vocab_size, hidden_size)
        self.up = ColumnParallelLinear(hidden_size, 4 * hidden_size, tp_group, std=0.02, bias=True)
        self.down = RowParallelLinear(4 * hidden_size, hidden_size, tp_group, std=0.02, bias=True)
        self.norm = nn.LayerNorm(hidden_size)
        self.head = nn.Linear(hidden_size, vocab_size)

    def forward(self, input_ids: Tensor) -> Tensor:
        hidden_states = self.embedding(input_ids.flatten())  # [token_count, hidden_size] on every rank
        local_output = self.down(F.gelu(self.up(hidden_states)))  # [token_count / tp_size, hidden_size]
        hidden_states = hidden_states + gather_from_sequence_parallel_region(local_output, self.tp_group)
        return self.head(self.norm(hidden_states)).unflatten(0, input_ids.shape)
