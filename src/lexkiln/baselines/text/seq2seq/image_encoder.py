"""A pre-trained CNN from transformers, used as a frozen image encoder."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from lexkiln import hub, storage
from lexkiln.baselines.artifacts import NamedArrays
from lexkiln.config import FrozenModel
from lexkiln.data.images.codec import resize_image, stack_images
from lexkiln.errors import UserError
from lexkiln.inference.image_classification import load_image
from lexkiln.models.hf.inherited_settings import HF_PREPROCESSOR_CONFIG_FILE

_WEIGHT_PREFIX = "cnn."
_IMAGE_SIZE = 224
_IMAGE_CHANNELS = 3
_IMAGE_BATCH_SIZE = 16
_OMITTED_HF_CONFIG_KEYS = ("id2label", "label2id", "auto_map")


class CnnMetadata(FrozenModel):
    """What is stored with the weights of a `FrozenCnnEncoder`."""

    settings: dict[str, Any]  # The transformers config.
    image_mean: list[float]
    image_std: list[float]


class FrozenCnnEncoder:
    """Maps images to feature maps of shape `feature_shape`, which is [position_count, channel_count]."""

    def __init__(self, metadata: CnnMetadata, weights: NamedArrays) -> None:
        import transformers

        self.metadata = metadata
        self.frozen_weights = {name: array for name, array in weights.items() if name.startswith(_WEIGHT_PREFIX)}
        hf_config = transformers.AutoConfig.for_model(**metadata.settings)
        self._model = transformers.AutoModel.from_config(hf_config, trust_remote_code=False).eval().float()
        self._model.load_state_dict(
            {name.removeprefix(_WEIGHT_PREFIX): torch.tensor(array) for name, array in self.frozen_weights.items()}
        )
        dummy_images = torch.zeros(1, _IMAGE_SIZE, _IMAGE_SIZE, _IMAGE_CHANNELS)
        self.feature_shape = tuple(self._compute_feature_maps(dummy_images).shape[1:])

    @classmethod
    def from_pretrained(cls, name_or_path: str) -> Self:
        """Load the CNN `name_or_path`, a Hugging Face name or a directory, from safetensors and without remote code."""
        import transformers

        directory = hub.resolve_local_directory(
            name_or_path, ["config.json", HF_PREPROCESSOR_CONFIG_FILE, "model*.safetensors*"]
        )
        preprocessor_path = directory / HF_PREPROCESSOR_CONFIG_FILE
        if not preprocessor_path.exists():
            raise UserError(
                f"encoder={name_or_path} is not an image model: it has no {HF_PREPROCESSOR_CONFIG_FILE}; "
                "set encoder to a CNN such as a ResNet"
            )
        # Otherwise transformers warns about the classifier's weights, which are intentionally unused.
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            model = transformers.AutoModel.from_pretrained(directory, use_safetensors=True, trust_remote_code=False)
        except (OSError, ValueError, ImportError) as error:
            raise UserError(f"encoder={name_or_path} cannot be loaded: {str(error).strip().splitlines()[0]}") from None
        hf_config = model.config.to_diff_dict()
        preprocessor_config = storage.read_json(preprocessor_path)
        metadata = CnnMetadata(
            settings={key: value for key, value in hf_config.items() if key not in _OMITTED_HF_CONFIG_KEYS},
            image_mean=preprocessor_config.get("image_mean", [0.0]),
            image_std=preprocessor_config.get("image_std", [1.0]),
        )
        state_dict = model.float().state_dict()
        return cls(
            metadata, {_WEIGHT_PREFIX + name: tensor.contiguous().numpy() for name, tensor in state_dict.items()}
        )

    @torch.no_grad()
    def _compute_feature_maps(self, images: Tensor) -> Tensor:
        """Map `images` [batch_size, height, width, 3], with values from 0 to 255, to [batch_size, *feature_shape]."""
        mean = torch.tensor(self.metadata.image_mean, device=images.device)
        std = torch.tensor(self.metadata.image_std, device=images.device)
        pixel_values = ((images / 255 - mean) / std).permute(0, 3, 1, 2)
        feature_maps = self._model.to(images.device)(pixel_values).last_hidden_state
        if feature_maps.ndim != 4:
            model_type = self.metadata.settings["model_type"]
            raise UserError(f"encoder must be a CNN, such as a ResNet, but its model type is {model_type}")
        return feature_maps.flatten(2).mT

    def iter_feature_maps(self, image_paths: Sequence[Path], device: torch.device) -> Iterator[Tensor]:
        """Yield the feature maps of `image_paths` on `device`, in batches of shape [batch_size, *feature_shape]."""
        for batch_paths in itertools.batched(image_paths, _IMAGE_BATCH_SIZE, strict=False):
            images = [resize_image(load_image(str(path), path), _IMAGE_SIZE, _IMAGE_CHANNELS) for path in batch_paths]
            yield self._compute_feature_maps(torch.from_numpy(stack_images(images)).to(device))
