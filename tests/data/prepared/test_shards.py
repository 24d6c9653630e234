"""Reading shards as one stream, and the order in which samples are read."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from lexkiln.data.prepared.checksums import BLOCK_BYTES
from lexkiln.data.prepared.shards import Shard, ShardedArray, ShardWriter
from lexkiln.data.sampling import compute_window_starts, shuffle_sample_indices

records = st.lists(st.lists(st.integers(0, 2**32 - 1), min_size=1, max_size=5), min_size=1, max_size=4)


@given(st.lists(records, min_size=1, max_size=3), st.integers(-5, 60), st.integers(1, 70))
@pytest.mark.slow
def test_sharded_array_reads_as_circular_stream(shards, start, size):
    with tempfile.TemporaryDirectory() as directory:
        written_shards = []
        for shard_index, shard_records in enumerate(shards):
            writer = ShardWriter(Path(directory), str(shard_index), "<u4")
            for record in shard_records:
                writer.append_records(np.array(record), np.array([len(record)]))
            written_shards.append(writer.finish())
        stream = ShardedArray(Path(directory), written_shards, "<u4")
        all_records = [record for shard_records in shards for record in shard_records]
        assert [record.tolist() for record in stream] == all_records
        elements = [
            (value, index, position == len(record) - 1)
            for index, record in enumerate(all_records)
            for position, value in enumerate(record)
        ]
        expected = [elements[(start + step) % len(elements)] for step in range(size)]
        values, last_indices = stream.read_window(start, size)
        assert values.tolist() == [value for value, _, _ in expected]
        assert last_indices.tolist() == [position for position, (*_, is_last) in enumerate(expected) if is_last]
        assert stream.find_record_index(start) == expected[0][1]


def test_sharded_array_supports_offsets_above_32_bits(tmp_path):
    large_offset = 2**32 + 5
    tail = np.array([7, 8, 9], "<u2").tobytes()
    with (tmp_path / "big.bin").open("wb") as file:  # The file is sparse, so it takes no disk space.
        file.seek(2 * large_offset)
        file.write(tail)
    ends = np.array([large_offset, large_offset + 3], "<i8").tobytes()
    (tmp_path / "big.idx").write_bytes(ends)
    # With whole-file checksums of 0, the table holds plain block digests. Only the blocks that are read need one.
    block_index, offset = divmod(2 * large_offset, BLOCK_BYTES)
    digests = [xxhash.xxh3_64_intdigest(bytes(offset) + tail, block_index), xxhash.xxh3_64_intdigest(ends, 0)]
    (tmp_path / "big.sum").write_bytes(bytes(8 * block_index) + np.array(digests, "<u8").tobytes())
    shard = Shard(name="big", records=2, length=large_offset + 3, element_bytes=2, checksum="0" * 32)
    stream = ShardedArray(tmp_path, [shard], "<u2")
    assert stream.read_record(1).tolist() == [7, 8, 9]
    assert [part.tolist() for part in stream.read_window(large_offset - 1, 4)] == [[0, 7, 8, 9], [0, 3]]


@given(st.integers(1, 3000), st.integers(0, 10))
def test_shuffle_sample_indices_permutes_each_epoch_independently_of_batching(size, seed):
    _, examples = shuffle_sample_indices(np.arange(2 * size), size, seed)
    assert sorted(examples[:size]) == sorted(examples[size:]) == list(range(size))
    assert shuffle_sample_indices(np.arange(2 * size)[::3], size, seed)[1].tolist() == examples[::3].tolist()
    if size > 20:
        assert examples[:size].tolist() != examples[size:].tolist()


def test_window_starts_do_not_overlap_within_epoch():
    covered = [
        (start + step) % 1003 for start in compute_window_starts(np.arange(100, 200), 1003, 10, 0) for step in range(10)
    ]
    assert len(set(covered)) == 1000
