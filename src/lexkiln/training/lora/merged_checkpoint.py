"""Presents a checkpoint of a LoRA run as an ordinary model, so that every command that takes a model can use it."""

import torch
from torch import Tensor

from lexkiln import storage
from lexkiln.config import build_config
from lexkiln.distributed.environment import DistributedEnvironment
from lexkiln.distributed.mesh import SINGLE_RANK_GROUP, ParallelGroup
from lexkiln.distributed.parameter_spec import ALL_ROWS, ParameterSpec
from lexkiln.nn.lora import build_lora_specs
from lexkiln.training.checkpoint.reader import CheckpointReader
from lexkiln.training.lora.config import LoraConfig
from lexkiln.training.lora.frozen_weights import FrozenWeights
from lexkiln.training.run_directory import RunDirectory


class MergedCheckpoint:
    """Reads each weight as `W + scale * B A`, from the run's frozen weights and the adapters in `checkpoint`."""

    def __init__(self, checkpoint: CheckpointReader, frozen_weights: FrozenWeights, config: LoraConfig) -> None:
        self._checkpoint = checkpoint
        self._frozen_weights = frozen_weights
        self.lora = config
        self.trainer_state = checkpoint.trainer_state
        self.checksum = storage.compute_fingerprint([checkpoint.checksum, frozen_weights.checksum, config.scale])
        self.head_parameter_names = {name for name in checkpoint.parameter_names if ".adapter." not in name}
        self.parameter_names = frozen_weights.parameter_names | self.head_parameter_names

    def read_parameter(self, name: str, spec: ParameterSpec, shard_range: range, rows: slice = ALL_ROWS) -> Tensor:
        """Return `rows` of the shard `shard_range` of the merged parameter `name`, as a new fp32 tensor."""
        if name in self.head_parameter_names:
            return self._checkpoint.read_parameter(name, spec, shard_range, rows)
        weight = self._frozen_weights.read_parameter(name, spec, shard_range, rows).to(torch.float32, copy=True)
        if (factors := self.read_factors(name, spec)) is None:
            return weight
        a, b = factors
        if spec.shard_dim == 1:
            a = spec.get_shard(a, shard_range)
        else:
            b = spec.get_shard(b, shard_range)
        return weight.addmm_(b[rows], a, alpha=self.lora.scale)

    def read_factors(self, name: str, spec: ParameterSpec) -> tuple[Tensor, Tensor] | None:
        """Return the unsharded A and B of the weight `name`, or None if it has no adapter."""
        prefix = f"{name.removesuffix('.weight')}.adapter."
        if f"{prefix}a" not in self._checkpoint.parameter_names:
            return None
        assert self.lora.rank
        a_spec, b_spec = build_lora_specs(spec, self.lora.rank)
        return (
            self._checkpoint.read_parameter(f"{prefix}a", a_spec, a_spec.get_shard_range(SINGLE_RANK_GROUP)),
            self._checkpoint.read_parameter(f"{prefix}b", b_spec, b_spec.get_shard_range(SINGLE_RANK_GROUP)),
        )


def merge_adapters(run: RunDirectory, checkpoint: CheckpointReader) -> CheckpointReader | MergedCheckpoint:
    """Return the reader of the whole model at `checkpoint`, which is `checkpoint` itself unless `run` uses LoRA."""
    settings = {key.removeprefix("lora."): value for key, value in run.read_settings("lora.").items()}
    if not settings.get("rank"):
        return checkpoint
    environment = DistributedEnvironment.from_environment()
    frozen_weights = FrozenWeights(run.directory, ParallelGroup(rank=environment.rank, size=environment.world_size))
    return MergedCheckpoint(checkpoint, frozen_weights, build_config(LoraConfig, base=settings))
