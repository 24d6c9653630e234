"""A task head for joint word segmentation, tagging and biaffine dependency parsing of raw text.

One token can contain several words, as された does, so the head operates on characters. A character's input is the
hidden state of its token, concatenated with an embedding of hashed character features. One forward pass of any
backbone, with that backbone's tokenizer, therefore serves all three subtasks.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lexkiln.distributed.mesh import ParallelGroup
from lexkiln.distributed.parameter_spec import ParameterSpec
from lexkiln.distributed.tensor_parallel_layers import ReplicatedEmbedding, ReplicatedLinear
from lexkiln.models.base import DEFAULT_INIT_STD
from lexkiln.models.config import TextModelConfig
from lexkiln.nn.dropout import apply_dropout

FEATURE_BUCKET_COUNT = 1 << 16
# The boundary class of a character says what starts at it. `don't` is one CoNLL-U token of two words, so `d` has a
# token boundary and `n` has an inner word boundary.
_BOUNDARY_CLASS_COUNT = 3
NO_BOUNDARY, TOKEN_BOUNDARY, INNER_WORD_BOUNDARY = range(_BOUNDARY_CLASS_COUNT)
_MAX_HIDDEN_SIZE = 512
_MAX_FEATURE_SIZE = 64
_MAX_RELATION_SIZE = 96
# Each row of the feature embedding is updated rarely, so one update must change the output more than for a dense layer.
_FEATURE_SCALE = 8.0


class BiaffineParserHead(nn.Module):
    """Scores word boundaries, tags, arcs and relations. The attribute names are checkpoint keys."""

    def __init__(self, config: TextModelConfig, tp_group: ParallelGroup) -> None:
        super().__init__()
        self.dropout = config.dropout
        hidden_size = min(config.hidden, _MAX_HIDDEN_SIZE)
        feature_size = min(hidden_size, _MAX_FEATURE_SIZE)
        relation_size = min(hidden_size, _MAX_RELATION_SIZE)

        def create_hidden_layer(in_features: int, out_features: int) -> ReplicatedLinear:
            return ReplicatedLinear(in_features, out_features, tp_group, in_features**-0.5)

        def create_output_layer(in_features: int, out_features: int) -> ReplicatedLinear:
            return ReplicatedLinear(in_features, out_features, tp_group, DEFAULT_INIT_STD / in_features**0.5)

        feature_spec = ParameterSpec((FEATURE_BUCKET_COUNT, feature_size), "head", std=DEFAULT_INIT_STD / 2)
        self.features = ReplicatedEmbedding(feature_spec, tp_group)
        self.character = create_hidden_layer(config.hidden + feature_size, hidden_size)
        self.character_mix = create_hidden_layer(hidden_size, hidden_size)
        self.boundary = create_output_layer(hidden_size, _BOUNDARY_CLASS_COUNT)
        self.word = create_hidden_layer(2 * hidden_size, hidden_size)
        self.tag_classifier = create_output_layer(hidden_size, len(config.labels))
        self.arc_dependent = create_hidden_layer(hidden_size, hidden_size)
        self.arc_head = create_hidden_layer(hidden_size, hidden_size)
        self.arc = create_output_layer(hidden_size, hidden_size)
        self.relation_dependent = create_hidden_layer(hidden_size, relation_size)
        self.relation_head = create_hidden_layer(hidden_size, relation_size)
        self.relation_classifier = create_output_layer(relation_size, len(config.relations) * (relation_size + 1))

    def _apply_hidden_layer(self, layer: nn.Module, hidden_states: Tensor) -> Tensor:
        return F.gelu(layer(apply_dropout(hidden_states, self.dropout, self.training)))

    def encode_characters(self, token_states: Tensor, features: Tensor) -> Tensor:
        """Return character states of shape [character_count, hidden_size].

        `token_states` [character_count, config.hidden] holds the backbone's state for the token of each character, and
        `features` [character_count, feature_count] holds hash bucket indices.
        """
        feature_embeddings = (self.features(features).sum(1) * _FEATURE_SCALE).to(token_states.dtype)
        hidden_states = self._apply_hidden_layer(self.character, torch.cat([token_states, feature_embeddings], 1))
        return hidden_states + self._apply_hidden_layer(self.character_mix, hidden_states)

    def encode_words(self, character_states: Tensor, word_lengths: Tensor) -> Tensor:
        """Return word states of shape [word_count, hidden_size], from the first and last character of each word."""
        stops = word_lengths.cumsum(0)
        endpoint_states = torch.cat([character_states[stops - word_lengths], character_states[stops - 1]], 1)
        return self._apply_hidden_layer(self.word, endpoint_states)

    def score_arcs(self, word_states: Tensor, word_counts: Sequence[int]) -> Tensor:
        """Return each word's score for each candidate head in its sentence, as [word_count, max(word_counts)].

        `word_counts` has the number of words in each sentence. The score of a word as its own head is its score as the
        root. Columns beyond the end of a sentence are -inf.
        """
        dependent_states = self.arc(self._apply_hidden_layer(self.arc_dependent, word_states)).split(list(word_counts))
        head_states = self._apply_hidden_layer(self.arc_head, word_states).split(list(word_counts))
        sentence_scores = [
            (dependents @ heads.T).float() for dependents, heads in zip(dependent_states, head_states, strict=True)
        ]
        max_word_count = max(word_counts)
        return torch.cat(
            [F.pad(scores, (0, max_word_count - len(scores)), value=-torch.inf) for scores in sentence_scores]
        )

    def score_relations(self, word_states: Tensor, head_indices: Tensor) -> Tensor:
        """Return logits of shape [word_count, relation_count]. `head_indices` holds the row of each word's head."""
        head_states = self._apply_hidden_layer(self.relation_head, word_states)[head_indices]
        head_states = F.pad(head_states, (0, 1), value=1.0)  # The constant input adds the term without the head.
        weights = self.relation_classifier(self._apply_hidden_layer(self.relation_dependent, word_states))
        weights = weights.unflatten(1, (-1, head_states.shape[1]))  # [word_count, relation_count, relation_size + 1]
        return (weights @ head_states[:, :, None])[:, :, 0].float()

    def forward(
        self,
        token_states: Tensor,
        word_counts: Sequence[int],
        features: Tensor,
        boundaries: Tensor,
        word_lengths: Tensor,
        tags: Tensor,
        heads: Tensor,
        head_offsets: Tensor,
        relations: Tensor,
    ) -> dict[str, Tensor]:
        """Return the four summed cross-entropy losses, given the gold word segmentation and the gold heads.

        `token_states`, `features` and `boundaries` have one row per character, and the other tensors one per word.
        `heads` holds the index of each word's head in its sentence, and `head_offsets` its offset from the word.
        """
        character_states = self.encode_characters(token_states, features)
        word_states = self.encode_words(character_states, word_lengths)
        head_indices = torch.arange(len(word_states), device=word_states.device) + head_offsets
        logits_and_targets = {
            "boundary_loss": (self.boundary(character_states), boundaries),
            "tag_loss": (self.tag_classifier(word_states), tags),
            "arc_loss": (self.score_arcs(word_states, word_counts), heads),
            "relation_loss": (self.score_relations(word_states, head_indices), relations),
        }
        return {
            name: F.cross_entropy(logits.float(), targets, reduction="sum")
            for name, (logits, targets) in logits_and_targets.items()
        }
