"""The settings of stability.py."""

from pydantic import Field, NonNegativeFloat, field_validator

from lexkiln.config import Config


class StabilityConfig(Config):
    """How a pre-training run responds to loss spikes."""

    spike_factor: NonNegativeFloat | None = Field(
        None,
        description="An update is skipped if its gradient norm is over this many times the largest recent one. "
        "0 skips none. By default it is 4, or the value that the run or its parent started with.",
    )
    stop_on_divergence: bool = Field(
        True, description="Whether to stop the run if its loss stays far above its earlier level."
    )

    @field_validator("spike_factor")
    @classmethod
    def _validate_spike_factor(cls, factor: float | None) -> float | None:
        if factor and factor <= 1:
            raise ValueError(f"stability.spike_factor={factor:g} should be above 1, or 0 to skip no update")
        return factor
