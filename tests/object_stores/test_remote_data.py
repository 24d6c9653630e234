"""Prepared data that is read from an S3-compatible server, through the node's cache."""

import functools
import itertools
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lexkiln import api
from lexkiln.data.io.chunk_cache import CACHE_CHUNK_BYTES, ChunkCache
from lexkiln.data.prepared.checksums import BLOCK_BYTES, CorruptShardError
from lexkiln.data.prepared.dataset import PreparedDataset
from lexkiln.data.prepared.mixture import DatasetMixture
from lexkiln.data.prepared.shards import Shard, ShardedArray, ShardWriter
from lexkiln.errors import RunError, UserError
from support.object_store import SECRET_KEY
from support.runs import assert_same_weights, make_pretrain_kwargs, read_rows_by_step

TOKENS = np.random.default_rng(0).integers(1 << 16, size=5 * CACHE_CHUNK_BYTES // 2, dtype=np.uint16)
WINDOW_STARTS = np.random.default_rng(1).integers(len(TOKENS) - 100, size=40).tolist()


@pytest.fixture
def shard(store, address, tmp_path):
    """A shard of five chunks at `address`."""
    directory = tmp_path / "shards"
    directory.mkdir()
    writer = ShardWriter(directory, "train-00000", "<u2")
    writer.append_records(TOKENS, np.full(len(TOKENS) // 512, 512))
    shard = writer.finish()
    store.files.put(str(directory), address, recursive=True)
    return shard


@pytest.fixture
def remote_data(store, address, prepared):
    store.files.put(str(prepared["bpe"]), address, recursive=True)
    return address


def assert_reads_windows(address, shard):
    array = ShardedArray(address, [shard], "<u2")
    for start in WINDOW_STARTS:
        np.testing.assert_array_equal(array.read_window(start, 100)[0], TOKENS[start : start + 100])


def count_data_requests(store):
    return Counter(request.byte_range for request in store.requests if request.path.endswith(".bin"))


def list_cached_chunks(tmp_path):
    return list((tmp_path / "cache").rglob("*.chunk"))


@pytest.mark.parametrize("recipe", ["gpt-tiny", "vit-tiny"])
def test_pretrain_on_remote_data_equals_local_run(store, address, data_for, trained, tmp_path, recipe):
    store.files.put(str(data_for(recipe)), address, recursive=True)
    api.pretrain(**make_pretrain_kwargs(recipe, address + "/", tmp_path / "run"))
    assert read_rows_by_step(tmp_path / "run", "val_loss") == read_rows_by_step(trained(recipe), "val_loss")
    assert_same_weights(tmp_path / "run", trained(recipe))
    remote_documents, local_documents = (
        [document | {"data": None} for document in api.inspect(run, step=2)["documents"]]
        for run in (tmp_path / "run", trained(recipe))
    )
    assert remote_documents == local_documents
    assert not any(SECRET_KEY.encode() in path.read_bytes() for path in (tmp_path / "run").rglob("*.*"))


def test_inspect_of_remote_data_equals_that_of_local_data(remote_data, prepared):
    assert api.inspect(remote_data) == api.inspect(prepared["bpe"])


def test_mixture_tells_weight_from_equals_sign_in_address(store, address, prepared):
    store.files.put(str(prepared["bpe"]), f"{address}/version=2", recursive=True)
    assert DatasetMixture(f"{address}/version=2").absolute_sources == [f"{address}/version=2"]
    mixture = DatasetMixture({f"{address}/version=2": 3, prepared["bpe"]: 1})
    assert mixture.weights == [0.75, 0.25]
    assert DatasetMixture(mixture.absolute_sources).fingerprint == mixture.fingerprint


def test_dataset_rejects_incomplete_upload(store, remote_data):
    store.files.rm(f"{remote_data}/shards/train-00000.idx")
    with pytest.raises(CorruptShardError, match=r"train-00000\.idx is damaged: it is missing"):
        PreparedDataset(remote_data)
    with pytest.raises(UserError, match=r"it has no manifest\.json"):
        PreparedDataset(f"{remote_data}/shards")


def test_dataset_reports_denied_access_without_retrying(store, remote_data):
    store.choose_fault = lambda request: 403
    with pytest.raises(UserError, match="is denied"):
        PreparedDataset(remote_data)
    assert len(store.requests) == len(set(store.requests))


@pytest.mark.parametrize("template", ["s3://key:{}@bucket/a", "s3://key:a/{}@bucket/a", "s3://bucket/a?secret={}"])
@pytest.mark.parametrize("option", ["data", "mirror"])
def test_pretrain_rejects_address_with_secret_without_showing_it(store, prepared, tmp_path, template, option):
    address = template.format(SECRET_KEY)
    data, overrides = (address, []) if option == "data" else (prepared["bpe"], [f"checkpoint.mirror={address}"])
    with pytest.raises(UserError, match="password or a query") as error:
        api.pretrain(**make_pretrain_kwargs("gpt-tiny", data, tmp_path / "run", *overrides))
    assert SECRET_KEY not in str(error.value)
    assert not store.requests


@pytest.mark.slow
def test_processes_of_one_node_download_each_chunk_once(store, address, shard):
    program = (
        "import sys; from lexkiln.data.prepared.shards import Shard, ShardedArray; "
        "array = ShardedArray(sys.argv[1], [Shard.model_validate_json(sys.argv[2])], '<u2'); print(flush=True); "
        "sys.stdin.read(); print(sum(int(chunk.sum()) for chunk in array.iter_element_chunks()))"
    )
    command = [sys.executable, "-c", program, address, Shard.model_dump_json(shard)]
    processes = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    with ThreadPoolExecutor(len(processes)) as executor:
        outputs = list(executor.map(lambda process: int(process.communicate()[0]), processes))
    assert outputs == [TOKENS.sum()] * 3
    assert list(count_data_requests(store).values()) == [1] * 5


def test_full_cache_stays_bounded_and_fetches_only_needed_blocks(store, address, shard, tmp_path, monkeypatch):
    monkeypatch.setenv("LEXKILN_CACHE_GB", "0.0025")
    assert_reads_windows(address, shard)
    assert 2 * CACHE_CHUNK_BYTES < sum(path.stat().st_size for path in list_cached_chunks(tmp_path)) <= 2.5e6
    bounds = [map(int, text.removeprefix("bytes=").split("-")) for text in count_data_requests(store).elements()]
    assert sum(last + 1 - first for first, last in bounds) <= 2 * CACHE_CHUNK_BYTES + len(WINDOW_STARTS) * BLOCK_BYTES


def test_cache_replaces_only_idle_chunks(tmp_path):
    def read_chunk(cache, key):
        return cache.read(key, 1, 2, 100, lambda: key.encode() * 100)

    cache = ChunkCache(tmp_path, 250)
    assert [read_chunk(cache, key) for key in "abc"] == [b"aa", b"bb", None]
    for path in tmp_path.rglob("*.chunk"):
        os.utime(path, (0, 0))
    assert [read_chunk(cache, key) for key in "acd"] == [b"aa", b"cc", None]
    assert {path.stem for path in tmp_path.rglob("*.chunk")} == {"a", "c"}
    assert read_chunk(ChunkCache(tmp_path, 150), "d") is None
    assert len(list(tmp_path.rglob("*.chunk"))) == 1


def test_read_repairs_corrupt_cache(store, address, shard, tmp_path):
    assert_reads_windows(address, shard)
    for path in list_cached_chunks(tmp_path):
        path.write_bytes(bytes(path.stat().st_size // 2))
    assert_reads_windows(address, shard)
    assert set(count_data_requests(store).values()) == {2}


def test_read_works_without_block_table(store, address, shard):
    store.files.rm(f"{address}/train-00000.sum")
    assert_reads_windows(address, shard)


@pytest.mark.parametrize("fault", [503, "disconnect", "truncate", "corrupt"])
def test_read_retries_transient_fault(store, address, shard, fault):
    @functools.cache
    def get_faults(path):
        return itertools.chain([fault, fault], itertools.repeat(None))

    store.choose_fault = lambda request: next(get_faults(request.path))
    assert_reads_windows(address, shard)


def test_read_reports_lasting_outage_as_run_error(store, address, shard):
    store.choose_fault = lambda request: 500 if request.path.endswith(".sum") else None
    with pytest.raises(RunError, match=r"after 4 attempts \(HTTP 500\)"):
        assert_reads_windows(address, shard)


def test_read_rejects_damaged_object_until_it_is_restored(store, address, shard):
    store.files.pipe(f"{address}/train-00000.bin", TOKENS[::-1].tobytes())
    with pytest.raises(CorruptShardError, match=f"{address}/train-00000.bin is damaged"):
        assert_reads_windows(address, shard)
    store.files.pipe(f"{address}/train-00000.bin", TOKENS.tobytes())
    assert_reads_windows(address, shard)
