"""The `optimizer` section of a config, and the learning rate schedule. Nothing here imports torch."""

import math
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from lexkiln.config import Config
from lexkiln.models.config import Probability

_WSD_DECAY_FRACTION = 0.2
_AVERAGED_HORIZON_COUNT = 4  # The weights from before this many horizons would have under 2% of an average.


class OptimizerConfig(Config):
    kind: Literal["muon", "adamw"] = Field(
        "adamw", description="muon uses Muon for the blocks' weight matrices and AdamW for all other parameters."
    )
    lr: NonNegativeFloat = Field(
        1e-3, description="The peak learning rate. Muon's update is scaled to the size of AdamW's, so it serves both."
    )
    embedding_lr_scale: NonNegativeFloat = Field(
        1.0, description="The factor on the embeddings' learning rate. For an untied Llama or Qwen3 it defaults to 30."
    )
    head_lr_scale: NonNegativeFloat = Field(1.0, description="The factor on the output heads' learning rate.")
    weight_decay: NonNegativeFloat = Field(0.1, description="Decoupled weight decay. Norms and biases are exempt.")
    beta1: Probability = Field(0.9, description="AdamW's decay rate for the first moment.")
    beta2: Probability = Field(0.95, description="AdamW's decay rate for the second moment.")
    eps: PositiveFloat = Field(1e-8, description="The term that AdamW adds to its denominator.")
    momentum: Probability = Field(0.95, description="Muon's Nesterov momentum.")
    clip: NonNegativeFloat = Field(1.0, description="The limit on the global gradient norm. 0 disables clipping.")
    schedule: Literal["cosine", "linear", "constant", "wsd"] = Field(
        "cosine",
        description="How the learning rate decays after the warm-up and the hold. wsd (warmup-stable-decay) holds the "
        "peak until optimizer.decay_steps remain, and then decays linearly.",
    )
    warmup_fraction: float = Field(
        0.05, ge=0, le=1, description="The fraction of the steps over which the learning rate rises."
    )
    warmup_steps: NonNegativeInt | None = Field(
        None, description="The length of the warm-up in steps, instead of optimizer.warmup_fraction."
    )
    warmup_curve: Literal["linear", "log"] = Field(
        "linear", description="How the learning rate rises during the warm-up. log is the default of DeepSpeed."
    )
    hold_fraction: float = Field(
        0.0,
        ge=0,
        le=1,
        description="The fraction of the steps at the peak learning rate before a cosine or linear decay.",
    )
    decay_steps: NonNegativeInt | None = Field(
        None, description="The length of the wsd schedule's decay. By default it is a fifth of the steps."
    )
    final_lr_scale: float = Field(0.1, ge=0, le=1, description="The final learning rate, as a fraction of the peak.")
    average_fraction: float | None = Field(
        None,
        ge=0,
        le=0.25,
        description="The run ends on a moving average of its weights, whose horizon is this fraction of the steps. "
        "It suits a final_lr_scale well above 0, and takes one more fp32 copy of the weights. 0 disables it.",
    )

    @model_validator(mode="after")
    def _validate_schedule(self) -> Self:
        if self.decay_steps is not None and self.schedule != "wsd":
            raise ValueError("optimizer.decay_steps does nothing without optimizer.schedule=wsd")
        if self.warmup_steps is None and self.schedule != "wsd" and self.warmup_fraction + self.hold_fraction > 1:
            raise ValueError("optimizer.warmup_fraction and optimizer.hold_fraction add up to more than the whole run")
        return self

    def compute_average_rate(self, step: int, step_count: int) -> float:
        """Return the weight of `step` in the moving average of the weights. It is 1 before the tail of the run."""
        horizon = (self.average_fraction or 0) * step_count
        is_in_tail = step_count - step < _AVERAGED_HORIZON_COUNT * horizon
        return 1 / max(horizon, 1) if is_in_tail else 1.0

    def compute_lr(self, step: int, step_count: int) -> float:
        """Return the learning rate of `step`, counted from 1. It is never zero, which would waste the step."""
        warmup_step_count = round(self.warmup_fraction * step_count) if self.warmup_steps is None else self.warmup_steps
        decay_start = warmup_step_count + round(self.hold_fraction * step_count)
        if self.schedule == "wsd":
            decay_step_count = round(_WSD_DECAY_FRACTION * step_count) if self.decay_steps is None else self.decay_steps
            decay_start = max(warmup_step_count, step_count - decay_step_count)
        if step <= warmup_step_count and self.warmup_curve == "log":
            return self.lr * math.log(step + 1, warmup_step_count + 1)
        if step <= warmup_step_count:
            return self.lr * step / warmup_step_count
        if step <= decay_start or self.schedule == "constant":
            return self.lr
        progress = (step - 1 - decay_start) / (step_count - decay_start)
        decay_factor = (1 + math.cos(math.pi * progress)) / 2 if self.schedule == "cosine" else 1 - progress
        return self.lr * (self.final_lr_scale + (1 - self.final_lr_scale) * decay_factor)
