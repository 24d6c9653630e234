"""A BERT or GPT backbone with the head of a fine-tuning task, which `config.task_head` selects.

    task_head   the head reads                    its output
    sequence    one token, or the mean of all     class logits or a regression value, for each sequence
    choice      the same as `sequence`            one logit for each pair of a question and a choice
    tokens      one token of each word            class logits, for each word
    span        every token                       a start logit and an end logit, for each token
    parse       the token of each character       words, tags and dependency trees (see biaffine_parser.py)

Except for the parser, each family's head has the structure that transformers gives it, so that it can be exported.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lexkiln.distributed.mesh import ParallelGroup
from lexkiln.distributed.tensor_parallel_layers import ReplicatedLinear
from lexkiln.models.base import DEFAULT_INIT_STD, TransformerModel
from lexkiln.models.bert import BertModel
from lexkiln.models.biaffine_parser import BiaffineParserHead
from lexkiln.models.config import TextModelConfig
from lexkiln.models.gpt import GptForCausalLM, GptModel
from lexkiln.nn.attention import PackedSequences
from lexkiln.nn.dropout import apply_dropout
from lexkiln.nn.loss import build_label_target
from lexkiln.nn.stack import TransformerStack

IGNORED_LABEL = -100  # the default ignore_index of F.cross_entropy


class TaskHeadModel(TransformerModel):
    """A mixin that adds a task head to a backbone. The head reads only the hidden states at `output_indices`."""

    config: TextModelConfig
    stack: TransformerStack
    HEAD_PREFIXES = ("pooler.", "transform.", "transform_norm.", "classifier.", "parser.")

    def __init__(self, config: TextModelConfig, tp_group: ParallelGroup, dtype: torch.dtype) -> None:
        super().__init__(config, tp_group, dtype)
        hidden_size = config.hidden
        task_head = config.task_head
        is_gpt = config.architecture.model_class == "gpt"
        # Before the classifier, ModernBERT has a transform like that of its MLM head. The other encoders have a
        # pooler, but only for the heads that give one result for each sequence.
        self._has_transform = config.family == "modernbert" and task_head != "parse"
        self._is_pooled = task_head in ("sequence", "choice")
        self._has_pooler = self._is_pooled and not is_gpt and not self._has_transform
        if self._has_transform:
            self.transform = ReplicatedLinear(hidden_size, hidden_size, tp_group, DEFAULT_INIT_STD, bias=False)
            self.transform_norm = self.stack.layer_configs[0].build_norm(hidden_size, tp_group)
        if self._has_pooler:
            self.pooler = ReplicatedLinear(hidden_size, hidden_size, tp_group, DEFAULT_INIT_STD)
        if task_head == "parse":
            self.parser = BiaffineParserHead(config, tp_group)
        else:
            logit_count = {"span": 2, "choice": 1}.get(task_head, len(config.labels))
            has_bias = not (is_gpt and task_head == "sequence")
            self.classifier = ReplicatedLinear(hidden_size, logit_count, tp_group, DEFAULT_INIT_STD, has_bias)

    def compute_selected_hidden_states(
        self, input_ids: Tensor, packing: PackedSequences, token_type_ids: Tensor, output_indices: Tensor
    ) -> Tensor:
        """Run the backbone on `input_ids`, [token_count], and return [len(output_indices), hidden_size]."""
        raise NotImplementedError

    def compute_logits(self, hidden_states: Tensor, output_counts: Sequence[int] | Tensor) -> Tensor:
        """Map `hidden_states`, [sum(output_counts), hidden_size], to fp32 logits, [row_count, logit_count].

        `output_counts` holds the number of selected tokens in each sequence. The sequence and choice heads return
        one row for each sequence, and the other heads return one for each selected token.
        """
        if self._is_pooled and len(hidden_states) > len(output_counts):  # mean pooling
            hidden_states = _compute_segment_means(
                hidden_states, torch.as_tensor(output_counts, device=hidden_states.device)
            )
        if self._has_transform:
            hidden_states = self.transform_norm(F.gelu(self.transform(hidden_states)))
        if self._has_pooler:
            activation = F.relu if self.config.family == "distilbert" else F.tanh
            hidden_states = activation(self.pooler(hidden_states))
        return self.classifier(apply_dropout(hidden_states, self.config.dropout, self.training)).float()

    def forward(
        self,
        input_ids: Tensor,
        packing: PackedSequences,
        token_type_ids: Tensor,
        output_indices: Tensor,
        output_counts: Sequence[int] | Tensor,
        **targets: Any,
    ) -> dict[str, Tensor]:
        """Return this rank's partial sum of each loss. `targets` holds `labels`, or the arguments of the parser.

        The choice head also takes `choice_indices`, [question_count, max_choice_count]: each choice's sequence, or -1.
        """
        with self.set_backbone_grad_mode():
            hidden_states = self.compute_selected_hidden_states(input_ids, packing, token_type_ids, output_indices)
        if self.config.task_head == "parse":
            loss_sums = self.parser(hidden_states, output_counts, **targets)
        else:
            logits = self.compute_logits(hidden_states, output_counts)
            if (choice_indices := targets.get("choice_indices")) is not None:
                logits = logits[choice_indices, 0].masked_fill(choice_indices < 0, -torch.inf)
            loss_sums = {"loss": self._compute_loss_sum(logits, targets["labels"], packing)}
        # The head is replicated, so every tensor-parallel rank has computed the full sums.
        return {name: total / self.tp_group.size for name, total in loss_sums.items()}

    def _compute_loss_sum(self, logits: Tensor, labels: Tensor, packing: PackedSequences) -> Tensor:
        if self.config.task_head == "span":
            # The softmax runs over the tokens of each sequence, once for the start and once for the end, and the two
            # losses are averaged. `labels` is [sequence_count, 2], and `padded_logits` [sequence_count, max_seqlen, 2].
            boundaries = packing.cu_seqlens[: len(labels) + 1, None]
            token_indices = boundaries[:-1] + torch.arange(packing.max_seqlen, device=logits.device)
            is_padding = token_indices >= boundaries[1:]
            padded_logits = logits.index_select(0, token_indices.masked_fill(is_padding, 0).flatten())
            # With -inf, an empty sequence would have a NaN gradient, even though its label is ignored.
            padded_logits = padded_logits.masked_fill(is_padding.view(-1, 1), torch.finfo(logits.dtype).min)
            padded_logits = padded_logits.view(len(labels), packing.max_seqlen, 2)
            return F.cross_entropy(padded_logits, labels, reduction="sum") / 2
        if labels.is_floating_point():  # regression
            return F.mse_loss(logits[:, 0], labels, reduction="sum")
        return F.cross_entropy(logits, labels, reduction="sum")


def _compute_segment_means(rows: Tensor, row_counts: Tensor) -> Tensor:
    """Return the mean of each run of `row_counts` consecutive `rows`. Any rows beyond their sum are ignored."""
    segment_indices = torch.searchsorted(row_counts.cumsum(0), torch.arange(len(rows), device=rows.device), right=True)
    sums = rows.new_zeros(len(row_counts) + 1, rows.shape[1], dtype=torch.float32)
    return (sums.index_add(0, segment_indices, rows.float())[:-1] / row_counts[:, None]).to(rows.dtype)


class BertWithTaskHead(TaskHeadModel, BertModel):
    config: Any  # The two base classes declare different types.

    def compute_selected_hidden_states(
        self, input_ids: Tensor, packing: PackedSequences, token_type_ids: Tensor, output_indices: Tensor
    ) -> Tensor:
        return self.compute_hidden_states(input_ids, packing, token_type_ids, output_indices)


class GptWithTaskHead(TaskHeadModel, GptModel):
    config: Any  # The two base classes declare different types.

    def compute_selected_hidden_states(
        self, input_ids: Tensor, packing: PackedSequences, token_type_ids: Tensor, output_indices: Tensor
    ) -> Tensor:
        return self.compute_hidden_states(packing.pad_tokens(input_ids), packing, output_indices)


class GptForInstructionTuning(GptForCausalLM):
    """A language model that takes the batches of a fine-tuning task, and has logits only at `output_indices`."""

    def forward(  # type: ignore[override]
        self, input_ids: Tensor, packing: PackedSequences, output_indices: Tensor, labels: Tensor, **_: Any
    ) -> dict[str, Tensor]:
        """Return this rank's partial sum of the cross-entropy. `labels[i]` follows the token at `output_indices[i]`."""
        hidden_states = self.compute_hidden_states(packing.pad_tokens(input_ids), packing, output_indices)
        return {"loss": self.head(hidden_states, build_label_target(labels, self.head.vocabulary))}
