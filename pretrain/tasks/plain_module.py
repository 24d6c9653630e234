"""The built-in objectives for a plain `nn.Module`, which takes dense batches instead of packed sequences."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lexkiln.data.prepared.dataset import PreparedDataset
from lexkiln.data.prepared.mixture import DatasetMixture
from lexkiln.errors import UserError
from lexkiln.pretrain.config import GptRecipe, VitRecipe
from lexkiln.pretrain.tasks.causal_lm import CausalLMTask
from lexkiln.pretrain.tasks.vision import VitClassificationTask


class ModuleCausalLMTask(CausalLMTask):
    """Next-token prediction for a module that maps ids [batch, seq_len] to logits [batch, seq_len, vocab_size].

    A row may hold several documents, each beginning with the tokenizer's BOS token.
    """

    def __init__(self, recipe: GptRecipe, data: DatasetMixture) -> None:
        super().__init__(recipe, data)
        self.seq_len = recipe.train.seq_len
        self.vocab_size = recipe.model.vocab_size

    def compute_logits(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        """Return fp32 logits of shape [len(inputs["labels"]), vocab_size]."""
        token_count = len(inputs["input_ids"])
        # Only the last validation window can be short. A causal model's earlier outputs ignore the padding.
        input_ids = F.pad(inputs["input_ids"], (0, -token_count % self.seq_len)).view(-1, self.seq_len)
        logits = _require_logits(model(input_ids), (*input_ids.shape, self.vocab_size))
        return logits.flatten(0, 1)[:token_count].float()

    def compute_loss_sums(self, model: Any, inputs: dict[str, Any]) -> dict[str, Tensor]:
        logits = self.compute_logits(model, inputs)
        loss = F.cross_entropy(logits, inputs["labels"], reduction="sum", label_smoothing=inputs["label_smoothing"])
        if inputs["z_loss"]:
            loss = loss + inputs["z_loss"] * logits.logsumexp(1).square().sum()
        return {"loss": loss}


class ModuleImageClassificationTask(VitClassificationTask):
    """Classification for a module that maps normalized images [batch, channels, height, width] to [batch, classes]."""

    def __init__(self, recipe: VitRecipe, data: PreparedDataset) -> None:
        super().__init__(recipe, data)
        self.model_config = recipe.model

    def compute_logits(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        """Return fp32 logits of shape [batch, classes]."""
        config = self.model_config
        pixels = inputs["pixels"] / 255  # [batch, height, width, channels]
        normalized = (pixels - pixels.new_tensor(config.image_mean)) / pixels.new_tensor(config.image_std)
        return _require_logits(model(normalized.permute(0, 3, 1, 2)), (len(pixels), len(config.labels))).float()

    def compute_loss_sums(self, model: Any, inputs: dict[str, Any]) -> dict[str, Tensor]:
        logits = self.compute_logits(model, inputs)
        labels = inputs["labels"]  # [batch, 2], because mixup blends two images
        targets = torch.zeros_like(logits).scatter_add_(1, labels, inputs["mixup_weights"])
        return {
            "loss": F.cross_entropy(logits, targets, reduction="sum", label_smoothing=inputs["label_smoothing"]),
            "accuracy": (logits.argmax(1) == labels[:, 0]).sum(),
        }


def _require_logits(output: Any, expected_shape: tuple[int, ...]) -> Tensor:
    if not isinstance(output, Tensor) or output.shape != expected_shape:
        actual = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        raise UserError(f"custom.model should return logits of shape {expected_shape}, got {actual}")
    return output
