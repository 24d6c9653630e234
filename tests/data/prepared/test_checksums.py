"""Shard reads return verified data or raise, at a cost that does not depend on the size or number of shards."""

import bisect
import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import xxhash

from lexkiln import storage
from lexkiln.data.prepared.checksums import BLOCK_BYTES, CorruptShardError
from lexkiln.data.prepared.shards import ShardedArray, ShardWriter


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(storage, "IO_RETRY_DELAYS", (0, 0))
    return tmp_path / "cache"


@pytest.fixture
def read_sizes(monkeypatch):
    """The size of each pread's result."""
    sizes = []
    pread = os.pread

    def record_read(*arguments):
        content = pread(*arguments)
        sizes.append(len(content))
        return content

    monkeypatch.setattr(os, "pread", record_read)
    return sizes


def write_shard(directory, name="train-00000", record_count=20_000, seed=0):
    """Write a shard of random uint16 records in several uneven pieces. Return it, its elements and its record ends."""
    lengths = np.random.default_rng(0).geometric(1 / np.linspace(2, 50, record_count))
    elements = np.random.default_rng(seed).integers(1, 1 << 16, lengths.sum()).astype("<u2")
    writer = ShardWriter(directory, name, "<u2")
    start = 0
    for part in np.array_split(lengths, 7):
        writer.append_records(elements[start : start + part.sum()], part)
        start += part.sum()
    return writer.finish(), elements, lengths.cumsum()


def corrupt_file(path, corruption):
    content = bytearray(path.read_bytes())
    if corruption == "zeroed":
        content[len(content) // 2 :] = bytes(len(content) - len(content) // 2)
    elif corruption == "bit_flipped":
        content[len(content) // 2] ^= 4
    else:
        content[BLOCK_BYTES : 2 * BLOCK_BYTES] = content[:BLOCK_BYTES]
    path.write_bytes(content)


def test_shard_checksum_is_digest_of_both_files(tmp_path):
    shard, _, _ = write_shard(tmp_path)
    contents = [(tmp_path / f"train-00000{suffix}").read_bytes() for suffix in (".bin", ".idx")]
    assert shard.checksum == "".join(map(xxhash.xxh3_64_hexdigest, contents))


def test_reads_across_blocks_match_numpy_in_several_threads(tmp_path):
    shard, elements, ends = write_shard(tmp_path)
    stream = ShardedArray(tmp_path, [shard], "<u2")
    records = np.split(elements, ends[:-1])

    def check_reads(seed):
        rng = np.random.default_rng(seed)
        size = int(rng.choice([1, 100, 10_000, 40_000]))
        # Some windows begin at a record that is the last of an index block.
        start = int(ends[2048 * (seed % 7 + 1) - 1] - seed % 2 if seed < 14 else rng.integers(len(elements) - size))
        values, last_indices = stream.read_window(start, size)
        assert np.array_equal(values, elements[start : start + size])
        assert np.array_equal(last_indices, ends[(ends > start) & (ends <= start + size)] - 1 - start)
        index = np.searchsorted(ends, start, "right")
        assert stream.find_record_index(start) == index
        assert np.array_equal(stream.read_record(index), records[index])
        assert np.array_equal(stream.read_record_slice(index, 2, 9), records[index][2:9])
        assert stream.get_record_length(index) == len(records[index])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check_reads, range(200)))


def test_sequential_reads_cross_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("lexkiln.data.prepared.shards.CHUNK_BYTES", 128)
    shard, elements, ends = write_shard(tmp_path, record_count=2000)
    stream = ShardedArray(tmp_path, [shard], "<u2")
    assert [record.tolist() for record in stream] == [record.tolist() for record in np.split(elements, ends[:-1])]
    assert np.array_equal(np.concatenate(list(stream.iter_element_chunks())), elements)


def test_count_elements_below_matches_bisect(tmp_path):
    values = np.sort(np.random.default_rng(0).integers(2**63, 2**63 + 3000, 9000, np.uint64))
    writer = ShardWriter(tmp_path, "keys", "<u8")
    writer.append_records(np.tile(values, 3), np.full(3, len(values)))
    stream = ShardedArray(tmp_path, [writer.finish()], "<u8")
    sorted_values = values.tolist()
    for value in [0, *range(2**63 - 1, 2**63 + 3002, 7), 2**64]:
        assert stream.count_elements_below(1, value) == bisect.bisect_left(sorted_values, value)


@pytest.mark.parametrize("has_table", [True, False])
@pytest.mark.parametrize("corruption", ["zeroed", "bit_flipped", "displaced"])
@pytest.mark.parametrize("suffix", [".bin", ".idx"])
def test_every_reader_rejects_corrupt_shard(tmp_path, suffix, corruption, has_table, subtests):
    shard, _, _ = write_shard(tmp_path)
    if not has_table:
        (tmp_path / "train-00000.sum").unlink()
    assert shard.is_intact(tmp_path)
    corrupt_file(tmp_path / f"train-00000{suffix}", corruption)
    assert not shard.is_intact(tmp_path)
    readers = [
        list,
        lambda stream: [stream.read_window(start, 1000) for start in range(0, stream.element_count, 1000)],
        lambda stream: [stream.read_record(index) for index in range(stream.record_count)],
        lambda stream: [*stream.iter_element_chunks(), *stream.iter_record_lengths()],
    ]
    for reader_index, read in enumerate(readers):
        with (
            subtests.test(reader_index=reader_index),
            pytest.raises(CorruptShardError, match=f"train-00000{suffix} is damaged"),
        ):
            read(ShardedArray(tmp_path, [shard], "<u2"))


def test_reader_rejects_other_shard_of_same_size_with_matching_table(tmp_path):
    shard, _, _ = write_shard(tmp_path)
    write_shard(tmp_path, seed=1)
    with pytest.raises(CorruptShardError):
        ShardedArray(tmp_path, [shard], "<u2").read_window(0, 10)


@pytest.mark.parametrize("has_table", [True, False])
def test_reader_rejects_shard_truncated_after_first_read(tmp_path, has_table):
    shard, _, _ = write_shard(tmp_path)
    if not has_table:
        (tmp_path / "train-00000.sum").unlink()
    stream = ShardedArray(tmp_path, [shard], "<u2")
    stream.read_window(0, 10)
    os.truncate(tmp_path / "train-00000.bin", BLOCK_BYTES)
    with pytest.raises(CorruptShardError):
        stream.read_window(BLOCK_BYTES, 10)


def test_window_reads_few_blocks(tmp_path, read_sizes):
    shard, _, _ = write_shard(tmp_path)
    ShardedArray(tmp_path, [shard], "<u2").read_window(shard.length // 2, 2048)
    assert 4096 < sum(read_sizes) < 7 * BLOCK_BYTES < shard.file_sizes[0] / 8


@pytest.mark.parametrize("table_fault", [Path.unlink, lambda path: corrupt_file(path, "zeroed")])
def test_unusable_table_is_rebuilt_once_outside_data_directory(tmp_path, read_sizes, table_fault):
    directory = tmp_path / "shards"
    directory.mkdir()
    shard, elements, _ = write_shard(directory)
    table_fault(directory / "train-00000.sum")
    contents = {path: path.read_bytes() for path in directory.iterdir()}
    for max_bytes_read in (1.2 * sum(shard.file_sizes), 7 * BLOCK_BYTES):
        read_sizes.clear()
        values, _ = ShardedArray(directory, [shard], "<u2").read_window(shard.length - 100, 100)
        assert np.array_equal(values, elements[-100:])
        assert sum(read_sizes) < max_bytes_read
    assert {path: path.read_bytes() for path in directory.iterdir()} == contents


def test_shard_without_table_is_read_once_if_cache_is_unwritable(tmp_path, cache_directory, read_sizes):
    cache_directory.touch()
    shard, elements, _ = write_shard(tmp_path)
    (tmp_path / "train-00000.sum").unlink()
    stream = ShardedArray(tmp_path, [shard], "<u2")
    for start in range(0, shard.length - 10, 100_000):
        assert np.array_equal(stream.read_window(start, 10)[0], elements[start : start + 10])
    assert sum(read_sizes) < 1.5 * sum(shard.file_sizes)


@pytest.mark.parametrize("error_number", [errno.ESTALE, errno.EIO])
@pytest.mark.parametrize("function_name", ["pread", "stat"])
def test_io_error_is_retried_and_never_reported_as_corruption(tmp_path, monkeypatch, function_name, error_number):
    shard, _, _ = write_shard(tmp_path)
    function = getattr(os, function_name)
    remaining_failures = 2

    def fail_transiently(*arguments, **keywords):
        nonlocal remaining_failures
        if remaining_failures:
            remaining_failures -= 1
            raise OSError(error_number, os.strerror(error_number))
        return function(*arguments, **keywords)

    monkeypatch.setattr(os, function_name, fail_transiently)
    assert shard.is_intact(tmp_path)
    remaining_failures = 3
    with pytest.raises(OSError, match=os.strerror(error_number)):
        shard.is_intact(tmp_path)


@pytest.mark.slow
def test_readers_hold_no_descriptors_or_maps(tmp_path):
    shard, _, _ = write_shard(tmp_path, record_count=10)
    shards = [shard.model_copy(update={"name": f"copy-{index}"}) for index in range(100)]
    for copy in shards:
        for path in tmp_path.glob("train-00000.*"):
            shutil.copy(path, path.with_stem(copy.name))
    streams = [ShardedArray(tmp_path, shards, "<u2") for _ in range(8)]
    windows = [stream.read_window(0, stream.element_count) for stream in streams]
    assert [len(last_indices) for _, last_indices in windows] == [1000] * 8
    process = psutil.Process()
    assert not [item.path for item in (*process.open_files(), *process.memory_maps()) if "copy-" in item.path]
