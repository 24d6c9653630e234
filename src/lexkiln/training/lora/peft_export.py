"""Writes the adapters of a LoRA run in the format that the PEFT library loads.

transformers fuses some layers, such as GPT-2's query, key and value in `c_attn`. Their separate adapters become one of
a higher rank, with the same update: the A factors are stacked, and the B factors form a block-diagonal matrix.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from lexkiln import storage
from lexkiln.distributed.mesh import SINGLE_RANK_GROUP
from lexkiln.distributed.parameter_spec import WeightLoader
from lexkiln.errors import UserError
from lexkiln.models.config import ModelConfig
from lexkiln.models.hf.name_maps import get_hf_name_map
from lexkiln.models.hf.tensor_conversion import HfTensorMapping, build_tensor_mappings
from lexkiln.training.checkpoint.starting_model import StartingModelRecord
from lexkiln.training.lora.merged_checkpoint import MergedCheckpoint

_PREFIX = "base_model.model."
# For any other head, PEFT's generic wrapper passes all arguments to the model.
_TASK_TYPES_BY_HEAD = {"none": "CAUSAL_LM", "sequence": "SEQ_CLS", "tokens": "TOKEN_CLS", "span": "QUESTION_ANS"}


def write_peft_adapter(
    config: ModelConfig,
    checkpoint: MergedCheckpoint,
    load_head_weights: WeightLoader,
    base_model: StartingModelRecord,
    dtype: torch.dtype,
    directory: Path,
) -> None:
    """Write adapter_config.json and adapter_model.safetensors, which has the adapters and any task head."""
    task_head = getattr(config, "task_head", None)
    if task_head == "parse":
        raise UserError("PEFT cannot load a dependency parser, which transformers has no class for; omit adapter=true")
    tensors = {}
    ranks_by_module = {}
    head_modules = set()
    for mapping in build_tensor_mappings(config):
        module_name = mapping.hf_name.rpartition(".")[0]
        if checkpoint.head_parameter_names.issuperset(mapping.native_specs):
            parameters = [
                load_head_weights(name, spec, spec.get_shard_range(SINGLE_RANK_GROUP))
                for name, spec in mapping.native_specs.items()
            ]
            tensors[mapping.hf_name] = mapping.merge_parameters(parameters)
            # PEFT always copies the whole of `classifier`, which in RoBERTa has two layers.
            head_modules.add("classifier" if module_name.startswith("classifier.") else module_name)
        elif factors := _fuse_factors(mapping, checkpoint):
            module_name = _rename_vit_module(module_name) if config.family == "vit" else module_name
            tensors[f"{module_name}.lora_A.weight"], tensors[f"{module_name}.lora_B.weight"] = factors
            ranks_by_module[module_name] = len(factors[0])
    lora = checkpoint.lora
    rank_pattern = {re.escape(name): rank for name, rank in ranks_by_module.items() if rank != lora.rank}
    adapter_config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": _TASK_TYPES_BY_HEAD.get(task_head or ""),
        "base_model_name_or_path": base_model.name.partition("@")[0],
        "revision": base_model.revision,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "rank_pattern": rank_pattern,
        "alpha_pattern": {pattern: lora.scale * rank for pattern, rank in rank_pattern.items()},
        "target_modules": list(ranks_by_module),
        "modules_to_save": sorted(head_modules) or None,
        "fan_in_fan_out": get_hf_name_map(config).has_transposed_weights,
        "inference_mode": True,
    }
    storage.write_json(directory / "adapter_config.json", adapter_config)
    content = save({_PREFIX + name: tensor.to(dtype) for name, tensor in tensors.items()}, {"format": "pt"})
    (directory / "adapter_model.safetensors").write_bytes(content)


def _rename_vit_module(stored_name: str) -> str:
    """Return the module's path in a loaded model, which PEFT targets. It differs from the name in the model's files."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    name = stored_name
    for renaming in get_checkpoint_conversion_mapping("ViTModel"):
        name, _ = renaming.rename_source_key(name)
    return name


def _fuse_factors(mapping: HfTensorMapping, checkpoint: MergedCheckpoint) -> tuple[Tensor, Tensor] | None:
    """Return A and B for the transformers tensor of `mapping`, or None if none of its parameters has an adapter."""
    factors = {name: checkpoint.read_factors(name, spec) for name, spec in mapping.native_specs.items()}
    a_blocks = [pair[0] for pair in factors.values() if pair]
    if not a_blocks:
        return None
    row_counts = [spec.shape[0] for spec in mapping.native_specs.values()]
    b_blocks = [
        pair[1] if pair else torch.zeros(count, 0) for pair, count in zip(factors.values(), row_counts, strict=True)
    ]
    b = torch.block_diag(*b_blocks)
    # The rows of B are in the order of the fused weight's output features.
    b_mapping = replace(mapping, hf_shape=tuple(b.shape), is_transposed=False)
    return torch.cat(a_blocks), b_mapping.merge_parameters(b.split(row_counts))
