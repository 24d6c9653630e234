"""A rank finds its elements in a checkpoint of any layout, and reads little else."""

import json
import math
import tempfile
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from lexkiln import storage
from lexkiln.distributed.mesh import ParallelGroup
from lexkiln.distributed.parameter_shard import ParameterShard
from lexkiln.distributed.parameter_spec import ParameterSpec
from lexkiln.errors import UserError
from lexkiln.training.checkpoint.reader import CHECKPOINT_INDEX_FILE, CheckpointReader

LAYOUTS = st.tuples(st.integers(1, 4), st.integers(1, 5))  # (tp_size, dp_size)


def make_specs(row_count, column_count):
    return {f"dim-{dim}": ParameterSpec((row_count, column_count), "matrix", dim) for dim in (None, 0, 1)}


def get_expected_values(shard):
    unsharded = torch.arange(math.prod(shard.spec.shape), dtype=torch.float32).view(shard.spec.shape)
    return shard.spec.get_shard(unsharded, shard.tp_range).flatten()[
        shard.element_range.start : shard.element_range.stop
    ]


def list_shards(specs, rank, tp_size, dp_size):
    dp_rank, tp_rank = divmod(rank, tp_size)
    shards = []
    for name, spec in specs.items():
        tp_range = spec.get_shard_range(ParallelGroup(rank=tp_rank, size=tp_size))
        element_count = math.prod(spec.get_shard_shape(tp_range))
        element_range = ParallelGroup(rank=dp_rank, size=dp_size).get_shard_range(element_count)
        shards.append(ParameterShard(name, spec, tp_range, element_range, torch.empty(0), 0))
    return [shard for shard in shards if shard.element_range]


def write_checkpoint(directory, specs, tp_size, dp_size, omitted_rank=None):
    """Write the format that docs/formats.md describes, with the safetensors library."""
    checksums = {}
    for rank in set(range(tp_size * dp_size)) - {omitted_rank}:
        shards = list_shards(specs, rank, tp_size, dp_size)
        shards = [shard for shard in shards if shard.spec.shard_dim is not None or rank % tp_size == 0]
        bounds = {
            shard.name: [(part.start, part.stop) for part in (shard.tp_range, shard.element_range)] for shard in shards
        }
        path = directory / f"rank-{rank:05}.safetensors"
        tensors = {f"weight/{shard.name}": get_expected_values(shard).clone() for shard in shards}
        save_file(tensors, path, {"fragments": json.dumps(bounds)})
        checksums[path.name] = storage.compute_file_checksum(path)
    index = {"progress": {}, "files": checksums}
    index["checksum"] = storage.compute_fingerprint(index)
    storage.write_versioned(directory / CHECKPOINT_INDEX_FILE, "checkpoint", index)


@given(st.integers(4, 9), st.integers(4, 9), LAYOUTS, LAYOUTS)
def test_reader_reshards_between_any_layouts(row_count, column_count, stored_layout, layout):
    specs = make_specs(row_count, column_count)
    with tempfile.TemporaryDirectory() as directory:
        write_checkpoint(Path(directory), specs, *stored_layout)
        for rank in range(math.prod(layout)):
            reader = CheckpointReader(Path(directory), ParallelGroup(rank=rank, size=math.prod(layout)))
            for shard in list_shards(specs, rank, *layout):
                assert torch.equal(reader.read_shard(shard), get_expected_values(shard))


@pytest.mark.parametrize("layout", [(2, 32), (2, 16), (2, 45)])
def test_resume_opens_only_nearby_files_once(layout, tmp_path, monkeypatch):
    specs = make_specs(128, 64)
    write_checkpoint(tmp_path, specs, 2, 32)
    rank = 21
    reader = CheckpointReader(tmp_path, ParallelGroup(rank=rank, size=math.prod(layout)))
    open_counts = Counter()
    original_open = Path.open

    def count_and_open(path, *arguments, **options):
        open_counts[path.name] += 1
        return original_open(path, *arguments, **options)

    reader.verify_checksums(is_resuming=True)
    monkeypatch.setattr(Path, "open", count_and_open)
    for shard in list_shards(specs, rank, *layout):
        assert torch.equal(reader.read_shard(shard), get_expected_values(shard))
    reader.close()
    assert set(open_counts.values()) == {1}
    assert len(open_counts) <= 8


def test_resume_does_not_read_verified_file_again(tmp_path):
    specs = make_specs(8, 8)
    write_checkpoint(tmp_path, specs, 1, 2)
    reader = CheckpointReader(tmp_path, ParallelGroup(rank=1, size=2))
    reader.verify_checksums(is_resuming=True)
    for path in tmp_path.glob("*.safetensors"):
        path.write_bytes(b"")
    for shard in list_shards(specs, 1, 1, 2):
        assert torch.equal(reader.read_shard(shard), get_expected_values(shard))


@pytest.mark.parametrize("layout", [(1, 3), (3, 1)])
def test_reader_rejects_incomplete_parameter(layout, tmp_path):
    specs = make_specs(6, 6)
    write_checkpoint(tmp_path, specs, *layout, omitted_rank=1)
    with pytest.raises(UserError, match="missing all or part of the parameter dim-1"):
        CheckpointReader(tmp_path).read_parameter("dim-1", specs["dim-1"], range(6))
