"""Default learning rates for new task heads and linear probes, which work without a sweep."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from lexkiln.config import Config, build_config

NEW_HEAD_LR = 1e-3
_LINEAR_PROBE_SETTINGS = {
    "optimizer.lr": 3e-3,
    "optimizer.weight_decay": 0,
    "model.dropout": 0,
    "model.attention_dropout": 0,
}


class _ProbeOverride(Config):
    """Parses model.probe before the rest of the config, whose defaults depend on it."""

    probe: bool = Field(False, description="Train only the task head, and freeze the backbone.")


def get_linear_probe_settings(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults for a linear probe if `overrides` enables model.probe, and otherwise an empty dict.

    A head that is trained alone takes a higher learning rate. Weight decay and dropout are disabled, so that neither
    the weights nor the outputs of the backbone change.
    """
    is_probe = build_config(_ProbeOverride, base={"probe": overrides.get("model.probe", False)}).probe
    return dict(_LINEAR_PROBE_SETTINGS) if is_probe else {}
