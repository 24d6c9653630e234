"""Config classes that the neural baselines share. This module does not import torch, so validation is immediate."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt

from lexkiln.config import Config
from lexkiln.errors import UserError
from lexkiln.models.config import Probability
from lexkiln.training.config import DeviceType, EpochTrainConfig, Precision, TrainerConfig

BASELINE_NAME_DESCRIPTION = "The name of the baseline. The command sets it, and the run records it."


class _BaselineTrainConfig(EpochTrainConfig):
    precision: Precision = Field("fp32", description="The floating-point format of the forward and backward passes.")
    fewest_steps: NonNegativeInt = Field(
        0,
        description="The minimum number of steps, so that a small data set trains for more than train.epochs. "
        "It is ignored if train.steps is set.",
    )


class NeuralBaselineConfig(TrainerConfig):
    """Base config of the baselines that run on the shared training loop."""

    baseline: str = Field(description=BASELINE_NAME_DESCRIPTION)
    train: _BaselineTrainConfig = Field(
        default_factory=_BaselineTrainConfig, description="The duration, batch size, precision and device of training."
    )

    def resolve_train_steps(self, example_count: int) -> Self:
        """Return a copy whose `train.steps` covers `train.epochs` over `example_count` examples, unless it was set."""
        min_steps = 0 if "steps" in self.train.model_fields_set else self.train.fewest_steps
        return self.replace_section("train", steps=max(self.train.compute_step_count(example_count), min_steps))

    def validate_parallel_layout(self, world_size: int) -> None:
        """Also reject the options that operate on Transformer blocks, unless the baseline is `transformer`."""
        super().validate_parallel_layout(world_size)
        requires_blocks = (
            self.parallel.zero == 3 or self.parallel.activation_checkpointing or self.train.compile is True
        )
        if requires_blocks and self.baseline != "transformer":
            raise UserError(
                f"the baseline {self.baseline} does not support parallel.zero=3, parallel.activation_checkpointing or "
                "train.compile; only transformer does. Remove those settings"
            )


class RnnConfig(Config):
    """The architecture of a stack of recurrent layers."""

    cell: Literal["lstm", "gru", "rnn"] = Field(
        "lstm", description="The recurrent cell: an LSTM, a GRU, or a simple RNN with a tanh activation."
    )
    layers: PositiveInt = Field(1, description="The number of stacked layers.")
    hidden: int = Field(256, ge=4, description="The hidden size of each layer.")
    dropout: Probability = Field(0.0, description="The dropout probability between layers during training.")


class _InferenceDeviceConfig(Config):
    device: DeviceType = Field("auto", description="The device for prediction. With auto, a GPU is used if available.")


class NeuralPredictConfig(Config):
    """Base config of `predict` for a neural baseline."""

    train: _InferenceDeviceConfig = Field(
        default_factory=_InferenceDeviceConfig,
        description="The device for prediction, under the same key as in training.",
    )
