"""The special token ids, generation settings and image preprocessing that apply to a stored model."""

from lexkiln.models.config import TextModelConfig
from lexkiln.models.hf.inherited_settings import InheritedSettings, read_inherited_settings
from lexkiln.training.checkpoint.pretrained import PretrainedModelSource


def resolve_model_settings(model: PretrainedModelSource) -> InheritedSettings:
    """Return the inherited settings of `model`, with the special token ids that they lack taken from its tokenizer."""
    inherited = read_inherited_settings(model.source)
    is_run = model.step is not None
    if is_run:  # A run was trained with lexkiln's settings, such as normalized pixel targets.
        inherited = inherited.model_copy(update={"training_fields": {}})
    if not isinstance(model.config, TextModelConfig):
        return inherited
    tokenizer = model.tokenizer
    default_token_ids = {
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eod_token_id,
        "pad_token_id": tokenizer.get_special_token_id("pad"),
    }
    if model.config.family == "modernbert":  # The default ids of transformers' config class exceed a small vocabulary.
        default_token_ids |= {f"{role}_token_id": tokenizer.get_special_token_id(role) for role in ("cls", "sep")}
    token_ids = default_token_ids | inherited.token_ids
    if is_run and model.config.has_task_head:
        # transformers' decoder classifiers find the last token by this id, so it must be the one that pads a batch.
        token_ids["pad_token_id"] = default_token_ids["pad_token_id"]
    settings = inherited.model_copy(update={"token_ids": token_ids})
    if (end_of_turn_token_id := model.task_metadata.get("end_of_turn_token_id")) is not None:
        settings = settings.add_eos_token(end_of_turn_token_id)
    # A run has learned to end each document with the EOD token, whichever tokens its starting model used.
    if model.config.architecture.model_class == "gpt" and (is_run or not settings.eos_token_ids):
        return settings.add_eos_token(tokenizer.eod_token_id)
    return settings
