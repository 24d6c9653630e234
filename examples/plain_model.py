"""A plain `nn.Module` as the model.

lexkiln pretrain gpt2-tiny --data data --out run --set custom.model=examples/plain_model.py:LstmLanguageModel
"""

from torch import Tensor, nn


class LstmLanguageModel(nn.Module):
    # lexkiln passes vocab_size. Other arguments are set as custom.model_args.hidden_size=256.
    def __init__(self, vocab_size: int, hidden_size: int = 128) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, hidden_size)
        self.lstm = nn.LSTM(hidden_size, hidden_size, batch_first=True)
        self.head = nn.Linear(hidden_size, vocab_size)

    def forward(self, input_ids: Tensor) -> Tensor:
        """Map [batch, seq_len] to logits of shape [batch, seq_len, vocab_size]."""
        hidden_states, _ = self.lstm(self.embedding(input_ids))
        return self.head(hidden_states)
