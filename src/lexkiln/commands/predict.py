"""The `predict` command, which applies a fine-tuned model or a baseline, fills masks, or classifies images."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from pydantic import Field, PositiveInt

from lexkiln.baselines import registry
from lexkiln.commands.results import PredictResult
from lexkiln.commands.validation import ValidationContext
from lexkiln.config import Config, build_config, iter_config_fields, parse_overrides, require_known_keys
from lexkiln.data.images.codec import find_image_files
from lexkiln.data.tokenization.input_template import InputTemplate
from lexkiln.errors import UserError
from lexkiln.finetune.config import TaskInferenceConfig, read_stored_column_keys
from lexkiln.training.run_directory import RunDirectory

if TYPE_CHECKING:
    from lexkiln.data.tokenization.tokenizer import Tokenizer
    from lexkiln.training.checkpoint.pretrained import PretrainedModelSource

_MASK_PLACEHOLDER = re.compile(r"\[mask\]|<mask>|［mask］", re.IGNORECASE)
_MAX_QUOTED_CHARACTERS = 60


class PredictConfig(TaskInferenceConfig):
    """The settings of `predict` for every model that is not a baseline."""

    top_k: PositiveInt = Field(5, description="The number of candidates to show for each mask or image.")


def get_baseline_predict_config_class(name: str) -> type[Config]:
    """Return the config class of `predict` for the baseline `name`. This imports the baseline, and may import torch.

    It is the most derived class in the baseline's module whose name ends in `PredictConfig`.
    """
    module = registry.import_baseline_module(registry.resolve_baseline_name(name))
    config_classes = [value for attribute, value in vars(module).items() if attribute.endswith("PredictConfig")]
    return max(config_classes, key=lambda config_class: len(config_class.__mro__))


def validate_predict(
    *, model: str | Path, inputs: Sequence[str | Path], overrides: Sequence[str], context: ValidationContext
) -> PredictConfig | None:
    """Return the config, or None if `model` is a baseline, which builds its config from its stored settings."""
    if not inputs:
        raise UserError("predict needs at least one input text or file")
    run = RunDirectory(model)
    if baseline_name := context.pending_baselines.get(run.directory.resolve()) or run.baseline_name:
        fields = dict(iter_config_fields(get_baseline_predict_config_class(baseline_name)))
        require_known_keys(parse_overrides(overrides), fields)
        return None
    return build_config(PredictConfig, overrides, read_stored_column_keys(model, None))


def run_predict(*, model: str | Path, inputs: Sequence[str | Path], overrides: Sequence[str]) -> PredictResult:
    config = validate_predict(model=model, inputs=inputs, overrides=overrides, context=ValidationContext())
    if config is None:
        return cast(PredictResult, registry.predict(RunDirectory(model), inputs, overrides))
    from lexkiln.training.checkpoint.pretrained import PretrainedModelSource

    source = PretrainedModelSource(model)
    model_class = source.config.architecture.model_class
    if source.config.has_task_head:
        from lexkiln.finetune.prediction import predict_with_task_head

        return cast(PredictResult, predict_with_task_head(source, inputs, config))
    if model_class == "bert":
        return {"predictions": _fill_masks(source, list(map(str, inputs)), config)}
    if source.config.family == "vit":
        return {"predictions": _classify_images(source, inputs, config)}
    if model_class == "gpt":
        remedy = "use `lexkiln generate`"
    else:
        remedy = "it has no classes; run `lexkiln finetune images` on it first"
    raise UserError(f"{model} is not fine-tuned, and is neither a BERT nor an image classifier; {remedy}")


def _fill_masks(source: PretrainedModelSource, texts: list[str], config: PredictConfig) -> list[dict[str, Any]]:
    """Return the `config.top_k` most probable tokens for each mask in `texts`."""
    import torch

    from lexkiln.models.bert import BertForPreTraining
    from lexkiln.nn.attention import PackedSequences
    from lexkiln.training.data_loader import move_to_device

    tokenizer = source.tokenizer
    if "mask" not in tokenizer.special_tokens_map:
        raise UserError(f"the tokenizer of {source.source} has no mask token")
    model, device = config.load_model(source)
    assert isinstance(model, BertForPreTraining)
    template = InputTemplate(tokenizer, 1)
    predictions = []
    for text in texts:
        input_ids, masked_positions = _encode_masked_text(text, tokenizer, template, model.config.context)
        packing = move_to_device(PackedSequences.from_lengths([len(input_ids)]), device)
        hidden_states = model.compute_hidden_states(torch.tensor(input_ids, device=device), packing)
        logits = model.head(model.apply_mlm_transform(hidden_states[masked_positions]))
        # Both tensors have shape [mask_count, vocab_size].
        probabilities, token_ids = logits[:, : tokenizer.vocab_size].softmax(1).sort(descending=True)
        for mask_index in range(len(masked_positions)):
            top_ids = token_ids[mask_index, : config.top_k].tolist()
            top_probabilities = probabilities[mask_index, : config.top_k].tolist()
            candidates = [
                {"token": _format_token(tokenizer, token_id), "id": token_id, "score": probability}
                for token_id, probability in zip(top_ids, top_probabilities, strict=True)
            ]
            predictions.append({"input": text, "mask": mask_index + 1, "candidates": candidates})
    return predictions


def _encode_masked_text(
    text: str, tokenizer: Tokenizer, template: InputTemplate, max_length: int
) -> tuple[list[int], list[int]]:
    """Return the token ids of `text` with its special tokens, and the positions of its mask tokens."""
    text_ids = tokenizer.encode(_MASK_PLACEHOLDER.sub(lambda _: tokenizer.special_tokens_map["mask"], text))
    input_ids = template(np.array(text_ids, np.int64))[0].tolist()
    mask_token_id = tokenizer.get_special_token_id("mask")
    masked_positions = [position for position, token_id in enumerate(input_ids) if token_id == mask_token_id]
    excerpt = text[:_MAX_QUOTED_CHARACTERS]
    if not masked_positions:
        raise UserError(f"there is no [MASK] in {excerpt!r}")
    if len(input_ids) > max_length:
        raise UserError(f"{excerpt!r}... has {len(input_ids)} tokens, but the model's context length is {max_length}")
    return input_ids, masked_positions


def _format_token(tokenizer: Tokenizer, token_id: int) -> str | None:
    """Return the text of `token_id`, or its vocabulary entry if the text is blank."""
    return tokenizer.token_texts[token_id].strip() or tokenizer.backend_tokenizer.id_to_token(token_id)


def _classify_images(
    source: PretrainedModelSource, inputs: Sequence[str | Path], config: PredictConfig
) -> list[dict[str, Any]]:
    """Return the `config.top_k` most probable classes for each image in `inputs`."""
    from lexkiln.inference.image_classification import iter_image_logits, load_image
    from lexkiln.models.vit import VitForImageClassification

    paths = find_image_files(inputs)
    model, device = config.load_model(source)
    assert isinstance(model, VitForImageClassification)
    labels = model.config.labels
    images = (load_image(str(path), path) for path in paths)
    predictions = []
    for path, logits in zip(paths, iter_image_logits(model, images, device), strict=True):
        probabilities, label_ids = logits.softmax(0).topk(min(config.top_k, len(labels)))
        candidates = [
            {"label": labels[label_id], "score": probability}
            for label_id, probability in zip(label_ids.tolist(), probabilities.tolist(), strict=True)
        ]
        predictions.append({"input": str(path), "candidates": candidates})
    return predictions
