"""Settings that are not part of `ModelConfig`, but that a model keeps through import, training and export."""

import re
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError

from lexkiln import hub, storage
from lexkiln.config import FrozenModel
from lexkiln.errors import UserError
from lexkiln.models.hf.config_fields import TRAINING_FIELDS

HF_CONFIG_FILE = "config.json"
HF_GENERATION_CONFIG_FILE = "generation_config.json"
HF_PREPROCESSOR_CONFIG_FILE = "preprocessor_config.json"
_RUN_SETTINGS_FILE = "inherited.json"


class InheritedSettings(FrozenModel):
    """The settings of the transformers model that a model is or descends from. A run from scratch has none."""

    token_ids: dict[str, int | list[int] | None] = Field(
        default_factory=dict, description="The `*_token_id` fields of config.json."
    )
    training_fields: dict[str, Any] = Field(
        default_factory=dict, description="The fields of config.json that only transformers' training reads."
    )
    generation_config: dict[str, Any] = Field(default_factory=dict, description="generation_config.json.")
    preprocessor_config: dict[str, Any] = Field(default_factory=dict, description="preprocessor_config.json.")

    @property
    def eos_token_ids(self) -> list[int]:
        """The ids at which transformers stops generating: those of generation_config.json, or else of config.json."""
        eos_ids = self.generation_config.get("eos_token_id")
        if eos_ids is None:
            eos_ids = self.token_ids.get("eos_token_id")
        return [eos_ids] if isinstance(eos_ids, int) else list(eos_ids or ())

    def add_eos_token(self, token_id: int) -> InheritedSettings:
        """Return a copy with which generation also stops at `token_id`."""
        if token_id in self.eos_token_ids:
            return self
        eos_ids = [*self.eos_token_ids, token_id] if self.eos_token_ids else token_id
        if self.generation_config:
            return self.model_copy(update={"generation_config": self.generation_config | {"eos_token_id": eos_ids}})
        return self.model_copy(update={"token_ids": self.token_ids | {"eos_token_id": eos_ids}})


def read_inherited_settings(source: str | Path) -> InheritedSettings:
    """Return the settings of `source`: a run directory, a transformers model directory or a Hugging Face name."""
    directory = hub.resolve_local_directory(
        source, [HF_CONFIG_FILE, HF_GENERATION_CONFIG_FILE, HF_PREPROCESSOR_CONFIG_FILE]
    )
    if (directory / storage.RUN_FILE).is_file():
        path = directory / _RUN_SETTINGS_FILE
        fields = storage.read_versioned(path, "run") if path.exists() else {}
    else:
        hf_config = read_json_object(directory / HF_CONFIG_FILE)
        generation_config = read_json_object(directory / HF_GENERATION_CONFIG_FILE)
        fields = {
            "token_ids": {key: value for key, value in hf_config.items() if key.endswith("_token_id")},
            "training_fields": {key: value for key, value in hf_config.items() if key in TRAINING_FIELDS},
            "generation_config": generation_config or _parse_legacy_generation_config(hf_config),
            "preprocessor_config": read_json_object(directory / HF_PREPROCESSOR_CONFIG_FILE),
        }
    try:
        settings = InheritedSettings.model_validate(fields)
        # `generation_config` is untyped, so its EOS id is validated as one of `token_ids`.
        InheritedSettings(token_ids={"eos_token_id": settings.generation_config.get("eos_token_id")})
    except ValidationError as error:
        first_error = error.errors()[0]
        name = ".".join(map(str, first_error["loc"][:2])).removeprefix("token_ids.")
        raise UserError(f"{source} has an invalid {name}={first_error['input']!r}") from None
    return settings


def _parse_legacy_generation_config(hf_config: dict[str, Any]) -> dict[str, Any]:
    """Return the generation settings in `hf_config`, where models older than generation_config.json store them."""
    from transformers import GenerationConfig

    generation_keys = GenerationConfig().to_dict().keys() - {"transformers_version"}
    settings = {key: value for key, value in hf_config.items() if key in generation_keys and value is not None}
    is_model_field = re.compile(r".*_token_id|output_.*|use_cache|_.*").fullmatch
    return {} if all(map(is_model_field, settings)) else settings


def copy_inherited_settings(source: str | Path, run_directory: Path) -> None:
    """Store the settings of the starting model `source` in `run_directory`, so that the run does not depend on it."""
    storage.write_versioned(run_directory / _RUN_SETTINGS_FILE, "run", read_inherited_settings(source).model_dump())


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty one if the file does not exist."""
    content = storage.read_json(path) if path.exists() else {}
    if not isinstance(content, dict):
        raise UserError(f"{path} contains a JSON {type(content).__name__}, expected an object")
    return content
