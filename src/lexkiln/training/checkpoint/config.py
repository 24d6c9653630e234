"""The settings that decide when checkpoints are saved, and which are kept."""

from typing import Any

from pydantic import Field, PositiveInt, field_validator

from lexkiln.config import Config
from lexkiln.data.io.remote import normalize_store_address


class CheckpointConfig(Config):
    every: PositiveInt = Field(500, description="The steps between checkpoints. The last step is always saved.")
    keep: PositiveInt = Field(
        2, description="How many recent checkpoints to keep. A lower value on a resume applies only to new ones."
    )
    keep_every: PositiveInt | None = Field(
        None, description="Also save a milestone at each multiple of this many steps, and never delete it."
    )
    keep_best: str | None = Field(
        None,
        description="A validation metric, such as val_loss. Every validated step is saved, and the best is kept. "
        "For an accuracy the best is the highest, and for any other metric the lowest.",
    )
    mirror: str | None = Field(
        None,
        description="An fsspec address, such as s3://bucket/runs/name, to which pretrain uploads checkpoints in the "
        "background. If the run directory is lost, the same command resumes from there.",
    )

    @field_validator("mirror", mode="before")
    @classmethod
    def _normalize_mirror(cls, value: Any) -> str | None:
        if str(value).strip().lower() in ("", "none", "false"):
            return None
        if "://" not in str(value):
            raise ValueError(f"checkpoint.mirror={value} should be an address such as s3://BUCKET/PATH or file:///PATH")
        return normalize_store_address(str(value))

    @field_validator("keep_best", mode="before")
    @classmethod
    def _normalize_metric_name(cls, value: Any) -> str | None:
        name = str(value).strip()
        if name.lower() in ("none", "false", "0"):
            return None
        if name.lower() in ("true", "1"):
            return "val_loss"
        if not name.startswith("val_"):
            raise ValueError(f"checkpoint.keep_best={value} should name a validation metric, such as val_loss")
        return name
