"""The device side of generation: prefill, and decoding steps that never wait for the host."""

import logging
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lexkiln.inference.config import GenerationConfig
from lexkiln.inference.sampling import sample_next_tokens
from lexkiln.models.gpt import GptForCausalLM
from lexkiln.nn.attention import PackedSequences
from lexkiln.nn.cuda_graph import CapturedGraph, use_capture_stream
from lexkiln.nn.static_kv_cache import DecodingBackend, PrefillBackend, RowSpan, StaticKVCache, group_rows_by_length
from lexkiln.training.data_loader import move_to_device

log = logging.getLogger(__name__)
_CAPACITY_MULTIPLE = 64  # CUDA's attention kernels need aligned masks.
# A replay runs the kernels of the eager step, so it may differ only where a library selects another algorithm.
_MAX_RELATIVE_LOGIT_ERROR = 0.02


class Decoder:
    """Runs `model` on the rows of a KV cache, with the shapes that each step needs. This suits a CPU.

    Ids from `tokenizer_vocab_size` upward are padding rows of the embedding, and are never sampled.
    """

    steps_per_host_read = 1

    def __init__(
        self, model: GptForCausalLM, config: GenerationConfig, tokenizer_vocab_size: int, row_count: int, capacity: int
    ) -> None:
        self.model = model
        self.config = config
        self.tokenizer_vocab_size = tokenizer_vocab_size
        self.device = model.head.weight.device
        self.cache = StaticKVCache(row_count, _align_capacity(capacity))

    def grow_cache(self, capacity: int) -> None:
        self.cache.grow_buffers(_align_capacity(capacity))

    def prefill_rows(self, rows: Sequence[int], prompts: Sequence[Sequence[int]], uniforms: np.ndarray) -> Tensor:
        """Replace the contents of the cache's `rows` with `prompts`, and return the next token id of each."""
        lengths = [len(prompt) for prompt in prompts]
        packing = move_to_device(PackedSequences.from_lengths(lengths), self.device)
        backend = PrefillBackend(self.cache, packing, self._copy_to_device(np.repeat(rows, lengths)))
        input_ids = self._copy_to_device(np.concatenate(prompts))
        last_indices = self._copy_to_device(np.cumsum(lengths) - 1)
        hidden_states = self.model.compute_hidden_states(input_ids, backend, last_indices)
        return self._sample(hidden_states, self._copy_to_device(uniforms))[0]

    def decode_rows(
        self, rows: Sequence[int], last_ids: np.ndarray, positions: np.ndarray, uniforms: np.ndarray
    ) -> Tensor:
        """Continue the ascending `rows` from `last_ids`, and return the new ids, of shape [step_count, len(rows)].

        `positions` and `uniforms` have that shape too, and hold each step's input position and sampling quantile.
        """
        row_indices = self._copy_to_device(np.array(rows))
        token_ids = self._copy_to_device(last_ids)
        step_outputs = []
        for step_positions, step_uniforms in zip(positions, uniforms, strict=True):
            spans = group_rows_by_length(dict(zip(rows, (step_positions + 1).tolist(), strict=True)))
            position_ids = self._copy_to_device(step_positions)
            token_ids, _ = self.run_step(
                spans, row_indices, token_ids, position_ids, self._copy_to_device(step_uniforms)
            )
            step_outputs.append(token_ids)
        return torch.stack(step_outputs)

    def run_step(
        self, spans: Sequence[RowSpan], row_indices: Tensor, input_ids: Tensor, position_ids: Tensor, uniforms: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Feed one token to each row, and return the next token ids and their logits. The inputs are [batch_size]."""
        backend = DecodingBackend(self.cache, spans, row_indices, position_ids, self.model.compute_dtype)
        # The previous step may have given INVALID_TOKEN_ID, which the host has not read yet.
        return self._sample(self.model.compute_hidden_states(input_ids.clamp_min(0), backend), uniforms)

    def _sample(self, hidden_states: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model.head(hidden_states).narrow(1, 0, self.tokenizer_vocab_size)
        return sample_next_tokens(logits, uniforms, self.config), logits

    def _copy_to_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)


class GraphDecoder(Decoder):
    """A `Decoder` whose step has static shapes, and is one replay of a CUDA graph.

    Every step covers all rows and all slots of the cache. That arithmetic costs a GPU less than the host would need
    to launch the step's hundreds of kernels one by one.
    """

    steps_per_host_read = 16

    def __init__(
        self, model: GptForCausalLM, config: GenerationConfig, tokenizer_vocab_size: int, row_count: int, capacity: int
    ) -> None:
        super().__init__(model, config, tokenizer_vocab_size, row_count, capacity)
        self.graph: CapturedGraph[tuple[Tensor, Tensor]] | None = None
        self._is_graph_verified = False
        self._has_graph_failed = False
        self._row_indices = torch.arange(row_count, device=self.device)
        self._input_ids = torch.zeros_like(self._row_indices)
        self._position_ids = torch.zeros_like(self._row_indices)
        self._uniforms = torch.zeros(row_count, dtype=torch.float32, device=self.device)

    def grow_cache(self, capacity: int) -> None:
        self.graph = None
        super().grow_cache(capacity)

    def decode_rows(
        self, rows: Sequence[int], last_ids: np.ndarray, positions: np.ndarray, uniforms: np.ndarray
    ) -> Tensor:
        all_last_ids, all_positions, all_uniforms = (
            self._copy_to_device(self._fill_idle_rows(rows, array)) for array in (last_ids, positions, uniforms)
        )
        self._input_ids.copy_(all_last_ids)
        new_ids = torch.empty_like(all_positions)
        for step_positions, step_uniforms, step_new_ids in zip(all_positions, all_uniforms, new_ids, strict=True):
            self._position_ids.copy_(step_positions)
            self._uniforms.copy_(step_uniforms)
            token_ids = self._compute_next_ids()
            step_new_ids.copy_(token_ids)
            self._input_ids.copy_(token_ids)
        return new_ids.index_select(1, self._copy_to_device(np.array(rows)))

    def _fill_idle_rows(self, rows: Sequence[int], array: np.ndarray) -> np.ndarray:
        """Expand the last dimension of `array` from `rows` to all rows of the cache, with zeros in the others."""
        expanded = np.zeros((*array.shape[:-1], self.cache.row_count), array.dtype)
        expanded[..., rows] = array
        return expanded

    def _run_static_step(self) -> tuple[Tensor, Tensor]:
        spans = [RowSpan(0, self.cache.row_count, self.cache.capacity)]
        return self.run_step(spans, self._row_indices, self._input_ids, self._position_ids, self._uniforms)

    def _compute_next_ids(self) -> Tensor:
        """Run one step. The first is eager and is then captured, and the second verifies the graph."""
        if self._has_graph_failed:
            return self._run_static_step()[0]
        if self.graph is None:
            return self._run_and_capture_step()
        token_ids, logits = self.graph.replay()
        return token_ids if self._is_graph_verified else self._verify_replay(token_ids, logits)

    def _run_and_capture_step(self) -> Tensor:
        with use_capture_stream(self.device):
            token_ids, _ = self._run_static_step()
        self._is_graph_verified = False
        try:
            self.graph = CapturedGraph(self._run_static_step, self.device)
        except RuntimeError as error:
            self._disable_graph(f"its capture failed: {error}")
        return token_ids

    def _verify_replay(self, token_ids: Tensor, logits: Tensor) -> Tensor:
        """Repeat the replayed step eagerly, disable the graph if the two disagree, and return the eager token ids.

        The inputs have changed since the capture, so a value that the graph holds as a constant shows up here. A step
        may be repeated, because it writes the same keys and values to the same slots.
        """
        eager_ids, eager_logits = self._run_static_step()
        relative_error = float(((logits - eager_logits).norm(dim=1) / eager_logits.norm(dim=1)).max())
        if not relative_error <= _MAX_RELATIVE_LOGIT_ERROR:  # This rejects NaN too.
            self._disable_graph(f"the replayed logits differ from the eager ones by {relative_error:.1%}")
        elif not torch.equal(token_ids, sample_next_tokens(logits, self._uniforms, self.config)):
            self._disable_graph("the replayed token ids differ from those that the logits give")
        else:
            self._is_graph_verified = True
        return eager_ids

    def _disable_graph(self, reason: str) -> None:
        log.warning(f"Generating without a CUDA graph, which is slower, because {reason}")
        self.graph = None
        self._has_graph_failed = True


def _align_capacity(capacity: int) -> int:
    return math.ceil(capacity / _CAPACITY_MULTIPLE) * _CAPACITY_MULTIPLE
