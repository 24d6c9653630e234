"""`evaluate perplexity`: sliding-window perplexity, in which every token of every document is scored exactly once."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import Field, PositiveInt
from tqdm import tqdm

from lexkiln.config import build_config
from lexkiln.data.io.files import FileRange, find_files
from lexkiln.data.prepared.dataset import PreparedDataset, is_prepared_dataset
from lexkiln.data.readers.config import CorpusReadConfig
from lexkiln.data.readers.documents import read_documents
from lexkiln.data.sampling import INFERENCE_BATCH_TOKENS, batch_by_token_budget
from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.errors import UserError
from lexkiln.inference.config import InferenceConfig

if TYPE_CHECKING:
    import torch

    from lexkiln.models.gpt import GptForCausalLM

_MAX_DEFAULT_WINDOW = 2048
PerplexityWindow = tuple[np.ndarray, int]  # token ids, and the number of trailing tokens that are scored
_EncodedDocument = tuple[np.ndarray, int]  # token ids, and the size of the text in bytes


class PerplexityConfig(InferenceConfig, CorpusReadConfig):
    """The settings of `evaluate perplexity`."""

    window: PositiveInt | None = Field(
        None,
        description="The maximum number of tokens in one forward pass over a document. The default is the model's "
        "context length, up to 2,048.",
    )
    stride: PositiveInt | None = Field(
        None,
        description="The number of tokens by which the window advances, at most `window`; the default is half of "
        "`window`. A smaller stride gives each token more context and takes longer.",
    )

    def resolve_window_and_stride(self, context_length: int) -> tuple[int, int]:
        """Return the validated window and stride for a model with `context_length` positions."""
        window = self.window or min(context_length, _MAX_DEFAULT_WINDOW)
        stride = self.stride or max(window // 2, 1)
        if window > context_length:
            raise UserError(f"window={window} exceeds the model's context length of {context_length}; reduce window")
        if stride > window:
            raise UserError(f"stride={stride} exceeds window={window}, which would skip tokens; reduce stride")
        return window, stride


def evaluate_perplexity(model_path: str | Path, data: str | Path, overrides: Sequence[str]) -> dict[str, Any]:
    """Return the perplexity of a GPT on `data`: raw text, or the validation split of a prepared dataset."""
    config = build_config(PerplexityConfig, overrides)
    dataset = PreparedDataset(data) if is_prepared_dataset(data) else None
    paths = [] if dataset else find_files([data])
    # These modules import torch, which is slow, so the arguments are validated first.
    from lexkiln.models.gpt import GptForCausalLM
    from lexkiln.training.checkpoint.pretrained import PretrainedModelSource

    source = PretrainedModelSource(model_path)
    source.require_lm_head("gpt", "perplexity")
    tokenizer = source.tokenizer
    if dataset and not (dataset.manifest.kind == "text" and dataset.tokenizer.has_same_vocabulary(tokenizer)):
        raise UserError(f"{data} was not prepared with the tokenizer of {model_path}; pass the raw text as --data")
    model, device = config.load_model(source)
    assert isinstance(model, GptForCausalLM)
    window, stride = config.resolve_window_and_stride(model.config.context)
    documents = _iter_validation_documents(dataset) if dataset else _encode_documents(paths, tokenizer, config)
    counts = Counter[str]()

    def iter_windows_and_count() -> Iterator[PerplexityWindow]:
        for token_ids, byte_count in documents:
            counts.update(documents=1, tokens=len(token_ids), bytes=byte_count)
            ids_with_bos = np.concatenate([[tokenizer.bos_token_id], token_ids], dtype=np.int64, casting="unsafe")
            yield from iter_perplexity_windows(ids_with_bos, window, stride)

    total_loss = _compute_total_loss(model, iter_windows_and_count(), device)
    if not counts["tokens"]:
        raise UserError(f"--data {data} contains no text")
    loss = total_loss / counts["tokens"]
    bits_per_byte = total_loss / math.log(2) / counts["bytes"]
    return {
        "examples": counts["documents"],
        "tokens": counts["tokens"],
        "window": window,
        "stride": stride,
        "metrics": {"perplexity": math.exp(loss), "loss": loss, "bits_per_byte": bits_per_byte},
    }


def iter_perplexity_windows(token_ids: np.ndarray, window: int, stride: int) -> Iterator[PerplexityWindow]:
    """Yield windows that score each of `token_ids` once, except the first, which is the BOS token.

    A window has up to `window` input tokens, followed by the label of the last one.
    """
    label_count = len(token_ids) - 1
    scored_count = 0
    while scored_count < label_count:
        end = min(scored_count + stride if scored_count else window, label_count)
        yield token_ids[max(end - window, 0) : end + 1], end - scored_count
        scored_count = end


def _iter_validation_documents(dataset: PreparedDataset) -> Iterator[_EncodedDocument]:
    for token_ids in dataset.open_split("validation"):
        byte_count = int(dataset.tokenizer.token_byte_lengths[token_ids].sum())
        yield token_ids[:-1], byte_count  # The end-of-document token is not scored.


def _encode_documents(
    paths: Sequence[Path], tokenizer: Tokenizer, config: CorpusReadConfig
) -> Iterator[_EncodedDocument]:
    for path in paths:
        for document in read_documents(FileRange(path), config, Counter()):
            (encoding,) = tokenizer.document_tokenizer.encode_batch_fast([document.decode()], add_special_tokens=False)
            yield np.array(encoding.ids), len(document)


def _count_input_tokens(window: PerplexityWindow) -> int:
    token_ids, _ = window
    return len(token_ids) - 1


def _compute_total_loss(model: GptForCausalLM, windows: Iterable[PerplexityWindow], device: torch.device) -> float:
    """Return the summed cross-entropy, in nats, of the scored tokens of `windows`."""
    progress = tqdm(windows, unit="window", disable=None, leave=False)
    batches = batch_by_token_budget(progress, _count_input_tokens, INFERENCE_BATCH_TOKENS[device.type])
    return float(sum(_compute_batch_loss(model, batch, device) for batch in batches))


def _compute_batch_loss(model: GptForCausalLM, batch: Sequence[PerplexityWindow], device: torch.device) -> torch.Tensor:
    """Return the summed loss of `batch` as a float64 scalar on `device`, which avoids a host synchronization."""
    import torch

    from lexkiln.nn.attention import PackedSequences
    from lexkiln.nn.loss import build_label_target
    from lexkiln.training.data_loader import move_to_device

    def concatenate_on_device(arrays: list[np.ndarray]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(arrays)).to(device)

    lengths = list(map(_count_input_tokens, batch))
    input_ids = concatenate_on_device([token_ids[:-1] for token_ids, _ in batch])
    labels = concatenate_on_device([token_ids[-scored_count:] for token_ids, scored_count in batch])
    scored_indices = concatenate_on_device(
        [np.arange(end - scored_count, end) for end, (_, scored_count) in zip(np.cumsum(lengths), batch, strict=True)]
    )
    with torch.inference_mode():
        packing = move_to_device(PackedSequences.from_lengths(lengths), device)
        hidden_states = model.compute_hidden_states(input_ids, packing)
        return model.head(hidden_states[scored_indices], build_label_target(labels, model.head.vocabulary)).double()
