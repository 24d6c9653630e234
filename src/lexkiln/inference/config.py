"""Settings shared by the commands that run a model without training it."""

from typing import TYPE_CHECKING

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from lexkiln.config import Config
from lexkiln.training.config import DeviceType, Precision

if TYPE_CHECKING:
    import torch

    from lexkiln.distributed.mesh import Mesh
    from lexkiln.models.base import TransformerModel
    from lexkiln.training.checkpoint.pretrained import PretrainedModelSource


class HardwareConfig(Config):
    """The `train.` keys that also apply to inference."""

    precision: Precision = Field(
        "auto",
        description="The floating-point format in which the model runs. `auto` is fp32 on a CPU, and on a GPU it is "
        "chosen as in training.",
    )
    device: DeviceType = Field(
        "auto", description="The device that runs the model. `auto` is `cuda` if a GPU is available, and else `cpu`."
    )

    def load_model(self, source: PretrainedModelSource, mesh: Mesh) -> TransformerModel:
        """Load `source` onto `mesh`. On a CPU `auto` is fp32, so that scores do not depend on its bf16 support."""
        from lexkiln.training.device import DTYPES, choose_precision

        is_cpu_default = mesh.device.type == "cpu" and self.precision == "auto"
        precision = "fp32" if is_cpu_default else choose_precision(self.precision, mesh.device)
        return source.load_model(mesh, DTYPES[precision])


class InferenceConfig(Config):
    """The base class for the settings of an inference command."""

    train: HardwareConfig = Field(
        default_factory=HardwareConfig, description="The device and precision, under the same keys as in training."
    )

    def load_model(self, source: PretrainedModelSource) -> tuple[TransformerModel, torch.device]:
        """Load `source` in this process, and return the model and its device."""
        from lexkiln.distributed.mesh import Mesh
        from lexkiln.training.device import setup_inference_device

        device = setup_inference_device(self.train.device)
        return self.train.load_model(source, Mesh(device=device)), device


class GenerationConfig(Config):
    """How tokens are sampled, and how many."""

    max_new_tokens: PositiveInt = Field(
        100, description="The maximum number of tokens to generate. An end-of-sequence token stops generation earlier."
    )
    temperature: NonNegativeFloat = Field(
        0.8, description="The logits are divided by this value before sampling. 0 selects greedy decoding."
    )
    top_k: NonNegativeInt = Field(
        50, description="Sample only from this many of the most probable tokens. 0 disables the limit."
    )
    top_p: float = Field(
        1.0,
        gt=0,
        le=1,
        description="Sample only from the most probable tokens whose probabilities add up to this (nucleus sampling).",
    )
    seed: int = Field(0, ge=0, lt=1 << 63, description="The random seed for sampling.")
    batch_size: PositiveInt = Field(
        32,
        description="The maximum number of prompts that are continued at once. It is reduced if their keys and values "
        "could exceed half of the memory that the model leaves.",
    )
