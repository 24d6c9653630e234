"""An adaptive softmax (Grave et al., 2017) with tied adaptive input embeddings (Baevski and Auli, 2019).

Token ids are sorted by frequency and divided into clusters. The head softmax selects a frequent word or a tail cluster.
A tail cluster has a smaller embedding size and is rarely evaluated, so a vocabulary of 50,000 words costs about as much
as a full softmax over 3,000. The probabilities are exact.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lexkiln.distributed.mesh import SINGLE_RANK_GROUP
from lexkiln.distributed.parameter_spec import ParameterSpec, create_meta_parameter
from lexkiln.nn.norm import Norm

CLUSTER_CUTOFFS = (1500, 6000, 18_000)
_LOSS_CHUNK_TOKENS = 4096
_ZIPF_RANK_OFFSET = 5.0


class _Cluster(nn.Module):
    """The tied embedding table and softmax of one cluster. `prior` has the relative frequency of each class."""

    def __init__(self, prior: Tensor, embedding_size: int, hidden_size: int) -> None:
        super().__init__()
        table_spec = ParameterSpec((len(prior), embedding_size), "embedding", std=embedding_size**-0.5)
        bias_spec = ParameterSpec((len(prior),), "vector", mean=lambda: (prior / prior.mean()).log())
        projection_spec = ParameterSpec((embedding_size, hidden_size), "head", std=hidden_size**-0.5)
        self.table = create_meta_parameter(table_spec, SINGLE_RANK_GROUP)
        self.bias = create_meta_parameter(bias_spec, SINGLE_RANK_GROUP)
        # The down-projection from hidden_size to embedding_size. Its transpose projects the embeddings up.
        self.narrowing = (
            create_meta_parameter(projection_spec, SINGLE_RANK_GROUP) if embedding_size < hidden_size else None
        )

    def embed_tokens(self, local_ids: Tensor) -> Tensor:
        """Return the embeddings [token_count, hidden_size] of `local_ids`, which are relative to this cluster."""
        embeddings = F.embedding(local_ids, self.table)
        return embeddings if self.narrowing is None else embeddings @ self.narrowing

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Map `hidden_states` [token_count, hidden_size] to fp32 log probabilities [token_count, cluster_size]."""
        dtype = hidden_states.dtype
        if self.narrowing is not None:
            hidden_states = F.linear(hidden_states, self.narrowing.to(dtype))
        return F.linear(hidden_states, self.table.to(dtype), self.bias.to(dtype)).float().log_softmax(1)


class AdaptiveSoftmax(nn.Module):
    """The input embedding and the output layer of a word-level model.

    `first` is the head cluster. Its classes are the frequent words, followed by one class for each of the tail clusters
    in `rare`.
    """

    def __init__(self, vocab_size: int, hidden_size: int) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        cutoffs = [cutoff for cutoff in CLUSTER_CUTOFFS if cutoff < vocab_size]
        self.cluster_ranges = list(itertools.pairwise([0, *cutoffs, vocab_size]))
        self.head_word_count = self.cluster_ranges[0][1]
        # The biases are initialized to a Zipf distribution, which approximates word frequencies.
        zipf_prior = 1 / torch.arange(_ZIPF_RANK_OFFSET, vocab_size + _ZIPF_RANK_OFFSET)
        head_word_prior, *tail_priors = (zipf_prior[start:stop] for start, stop in self.cluster_ranges)
        head_prior = torch.cat([head_word_prior, *(prior.sum(0, keepdim=True) for prior in tail_priors)])
        self.first = _Cluster(head_prior, hidden_size, hidden_size)
        self.rare = nn.ModuleList(
            _Cluster(prior, hidden_size // (2 if index == 0 else 4), hidden_size)
            for index, prior in enumerate(tail_priors)
        )
        self.norm = Norm(hidden_size, SINGLE_RANK_GROUP, 1e-5, rms=False, bias=True)

    def _group_by_tail_cluster(self, token_ids: Tensor) -> list[tuple[_Cluster, Tensor, Tensor]]:
        """Return each tail cluster, the indices of its tokens in `token_ids`, and their ids within the cluster."""
        groups = []
        for cluster, (start, stop) in zip(self.rare, self.cluster_ranges[1:], strict=True):
            assert isinstance(cluster, _Cluster)
            token_indices = ((token_ids >= start) & (token_ids < stop)).nonzero()[:, 0]
            groups.append((cluster, token_indices, token_ids[token_indices] - start))
        return groups

    def embed_tokens(self, input_ids: Tensor) -> Tensor:
        """Return the embeddings of `input_ids`, of shape [*input_ids.shape, hidden_size]."""
        flat_ids = input_ids.flatten()
        embeddings = self.first.embed_tokens(flat_ids.clamp(max=self.head_word_count - 1))
        for cluster, token_indices, local_ids in self._group_by_tail_cluster(flat_ids):
            embeddings = embeddings.index_copy(0, token_indices, cluster.embed_tokens(local_ids))
        return embeddings.unflatten(0, input_ids.shape) * self.hidden_size**0.5

    def compute_token_losses(self, hidden_states: Tensor, labels: Tensor) -> Tensor:
        """Return the cross-entropy [token_count] of `labels`, given `hidden_states` [token_count, hidden_size]."""
        chunks = zip(self.norm(hidden_states).split(_LOSS_CHUNK_TOKENS), labels.split(_LOSS_CHUNK_TOKENS), strict=True)
        return torch.cat(list(itertools.starmap(self._compute_chunk_losses, chunks)))

    def _compute_chunk_losses(self, hidden_states: Tensor, labels: Tensor) -> Tensor:
        head_labels = labels.clone()
        tail_losses = torch.zeros(len(labels), device=hidden_states.device)
        groups = self._group_by_tail_cluster(labels)
        for head_class, (cluster, token_indices, local_ids) in enumerate(groups, self.head_word_count):
            head_labels[token_indices] = head_class
            log_probs = cluster(hidden_states.index_select(0, token_indices))
            tail_losses = tail_losses.index_copy(0, token_indices, F.nll_loss(log_probs, local_ids, reduction="none"))
        return tail_losses + F.nll_loss(self.first(hidden_states), head_labels, reduction="none")

    def compute_log_probs(self, hidden_states: Tensor) -> Tensor:
        """Map `hidden_states` [token_count, hidden_size] to log probabilities [token_count, vocab_size]."""
        hidden_states = self.norm(hidden_states)
        head_log_probs = self.first(hidden_states)
        tail_log_probs = [
            head_log_probs[:, head_class, None] + cluster(hidden_states)
            for head_class, cluster in enumerate(self.rare, self.head_word_count)
        ]
        return torch.cat([head_log_probs[:, : self.head_word_count], *tail_log_probs], 1)
