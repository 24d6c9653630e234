"""Another loss for lexkiln's own GPT. The run still shards, resumes and exports as usual.

    lexkiln pretrain gpt-tiny --data data --out run \\
        --set custom.task=examples/custom_loss.py:FocalLossTask custom.task_args.gamma=1
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from lexkiln.extend import CausalLMTask


class FocalLossTask(CausalLMTask):
    """Next-token prediction in which tokens that the model already predicts well count for less."""

    def __init__(self, recipe: Any, data: Any, gamma: float = 2.0) -> None:
        super().__init__(recipe, data)
        self.gamma = gamma

    def compute_loss_sums(self, model: Any, inputs: dict[str, Any]) -> dict[str, Tensor]:
        logits = model.compute_logits(inputs["input_ids"], inputs["packing"])  # [token_count, vocab_size]
        token_losses = F.cross_entropy(logits, inputs["labels"], reduction="none")
        miss_probabilities = 1 - (-token_losses).exp()
        # Return a sum, not a mean: the trainer divides it by the token count of the whole global batch.
        return {"loss": (miss_probabilities**self.gamma * token_losses).sum()}
