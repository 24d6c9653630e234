"""Downloads of models, datasets and URLs from a mock server on loopback, with injected network faults."""

import copy
import gzip
import io
import json
import os
import random
import shutil
import threading
import time
from types import SimpleNamespace

import datasets
import fsspec.config
import psutil
import pyarrow
import pyarrow.parquet
import pytest
from huggingface_hub import HfFileSystem, constants

from lexkiln import api, hub
from lexkiln.data.io.arrow import ArrowFile, download_dataset_files
from lexkiln.data.io.files import FileRange
from lexkiln.data.io.remote import find_remote_files
from lexkiln.data.prepared.dataset import MANIFEST_FILE
from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.errors import RunError, UserError
from lexkiln.models.hf.load import HfModelReader
from support import hub_ranks
from support.corpora import generate_prose, read_prepared_texts
from support.hub_server import Fault, HubServer
from support.ranks import run_on_ranks
from support.runs import make_pretrain_kwargs

MODEL = "mock-owner/model"
DATASET = "mock-owner/corpus"
TEXTS = [generate_prose(seed) for seed in range(12)]
FAULT_TYPES = [503, 429, "disconnect", "truncate"]
pytestmark = pytest.mark.slow  # the server's model is trained and exported first


def serialize_parquet(texts):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), buffer)
    return buffer.getvalue()


def build_dataset_files(texts):
    return {"README.md": b"A corpus.", "train.parquet": serialize_parquet(texts)}


def serialize_jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


@pytest.fixture(scope="module")
def model_files(trained, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    api.export(trained("gpt-tiny"), out=directory)
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


@pytest.fixture
def server(model_files, monkeypatch, tmp_path):
    """A running mock hub with one model and one dataset. The clients use it, with empty caches and no backoff."""
    server = HubServer()
    server.add_commit(MODEL, model_files)
    server.add_commit(DATASET, build_dataset_files(TEXTS))
    server.files["/a.jsonl.gz"] = gzip.compress(serialize_jsonl(TEXTS))
    server.files["/a.parquet"] = serialize_parquet(TEXTS)
    file_url = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", file_url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", server.url)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets-cache")
    monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "datasets-cache/downloads")
    monkeypatch.setitem(fsspec.config.conf, "http", {"retries": 0})
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    HfFileSystem.clear_instance_cache()
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    with hub.pin_commits({}):
        yield server
    server.stopped.set()
    server.shutdown()
    server.server_close()
    HfFileSystem.clear_instance_cache()


@pytest.fixture
def prepare_texts(server, tokenizers, tmp_path):
    """A function that prepares a source and returns the sorted texts of the result."""

    def prepare_source(source):
        api.prepare(source, out=tmp_path / "out", tokenizer=tokenizers["bpe"], set=["val_fraction=0.2"])
        return read_prepared_texts(tmp_path / "out")

    return prepare_source


def read_dataset_texts(name=DATASET):
    (path,) = download_dataset_files(f"datasets:{name}")["train"]
    return [row["text"] for row in ArrowFile(path).iter_rows(["text"])]


@pytest.mark.parametrize("fault_type", FAULT_TYPES)
@pytest.mark.parametrize("pattern", [f"/api/models/{MODEL}$", "/tree/", r"GET .*\.safetensors"])
def test_model_download_fails_with_run_error_and_recovers(fault_type, pattern, server, model_files):
    server.fault = Fault(fault_type, pattern)
    with pytest.raises(RunError, match="after 4 attempts"):
        HfModelReader(MODEL)
    server.fault = Fault(fault_type, pattern, count=2)
    assert (HfModelReader(MODEL).directory / "model.safetensors").read_bytes() == model_files["model.safetensors"]


@pytest.mark.parametrize("fault_type", [503, "truncate"])
def test_tokenizer_download_fails_with_run_error(fault_type, server):
    server.fault = Fault(fault_type, r"GET .*tokenizer\.json")
    with pytest.raises(RunError, match="after 4 attempts"):
        Tokenizer.load(MODEL)


@pytest.mark.parametrize("pattern", [f"/api/models/{MODEL}$", "/tree/"])
def test_unresponsive_hub_times_out(pattern, server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.1)
    server.fault = Fault("timeout", pattern)
    with pytest.raises(RunError, match="timed out"):
        HfModelReader(MODEL)


@pytest.mark.parametrize("fault_type", [503, 429, 401, "disconnect"])
def test_cached_model_opens_without_the_hub(fault_type, server):
    def generate_ids():
        with hub.pin_commits({}):
            return api.generate(MODEL, set=["max_new_tokens=3"])["ids"]

    expected = generate_ids()
    server.fault = Fault(fault_type)
    assert generate_ids() == expected


def test_partly_cached_model_fails_with_run_error(server, tmp_path):
    hub.resolve_local_directory(MODEL, ["config.json"])
    shutil.rmtree(next(tmp_path.glob("hub-cache/*/trees")))
    server.fault = Fault(503)
    with pytest.raises(RunError):
        HfModelReader(MODEL)


@pytest.mark.parametrize(
    ("load", "name"),
    [
        (HfModelReader, MODEL),
        (read_dataset_texts, DATASET),
        (lambda name: find_remote_files(f"datasets:{name}"), DATASET),
    ],
)
class TestInaccessibleRepository:
    def test_gated_repository_error_names_access_page(self, load, name, server):
        server.gated.add(name)
        message = f"gated: request access at {server.url}/.*{name}, then run `hf auth login`"
        with pytest.raises(UserError, match=message):
            load(name)

    def test_private_repository_error_suggests_login(self, load, name, server):
        with pytest.raises(UserError, match="if the repository is private, run `hf auth login`"):
            load(f"{name}-private")

    def test_missing_revision_error_names_revision(self, load, name, server):
        with pytest.raises(UserError, match="no revision v9"):
            load(f"{name}@v9")


def test_download_accepts_timeout_beyond_poll_range(server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    assert (hub.resolve_local_directory(MODEL, ["config.json"]) / "config.json").exists()


def test_offline_mode_error_names_variable_for_uncached_model(server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="unset HF_HUB_OFFLINE"):
        HfModelReader(MODEL)


def test_model_files_come_from_one_commit(server, model_files):
    first_commit = HfModelReader(MODEL).revision
    assert first_commit == server.branches[MODEL]
    recorded_commits = hub.get_commits()
    second_commit = server.add_commit(MODEL, model_files | {"tokenizer.json": b"{}"})
    assert Tokenizer.load(MODEL).vocab_size == 701
    assert hub.pin_source(MODEL) == f"{MODEL}@{first_commit}"
    with hub.pin_commits({}):
        assert HfModelReader(MODEL).revision == second_commit
        assert api.generate(f"{MODEL}@{first_commit}", set=["max_new_tokens=1"])["ids"]
    with hub.pin_commits(recorded_commits):
        assert HfModelReader(MODEL).revision == first_commit


@pytest.mark.parametrize("cache_count", [1, 2])
def test_ranks_send_requests_of_one_process_for_each_cache(cache_count, server, tmp_path):
    HfModelReader(MODEL)
    Tokenizer.load(MODEL)
    expected_requests = sorted(server.requests * cache_count)
    server.requests.clear()
    caches = [tmp_path / f"node-{rank % cache_count}" for rank in range(4)]
    results = run_on_ranks(4, hub_ranks.read_model_and_tokenizer, server.url, caches, MODEL)
    assert results == [(server.branches[MODEL], 701)] * 4
    assert sorted(server.requests) == expected_requests


def test_rank_ignores_answer_that_predates_its_process(server, model_files, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with monkeypatch.context() as patch, hub.pin_commits({}):
        patch.setattr("lexkiln.hub_requests.time", SimpleNamespace(time=lambda: psutil.Process().create_time() - 1))
        hub.get_model_commit(MODEL)
    second_commit = server.add_commit(MODEL, model_files)
    assert hub.get_model_commit(MODEL) == second_commit
    server.add_commit(MODEL, model_files)
    with hub.pin_commits({}):
        assert hub.get_model_commit(MODEL) == second_commit


def test_rank_reads_model_if_cache_cannot_store_answers(server, monkeypatch, tmp_path):
    HfModelReader(MODEL)
    (tmp_path / "hub-cache" / ".locks" / f"lexkiln-{os.getuid()}").touch()
    monkeypatch.setenv("WORLD_SIZE", "2")
    with hub.pin_commits({}):
        assert HfModelReader(MODEL).revision == server.branches[MODEL]


def test_training_rejects_ranks_with_different_commits(data_for, tmp_path):
    job = make_pretrain_kwargs("gpt-tiny", data_for("gpt-tiny"), tmp_path)
    commits_by_rank = [{f"model:{MODEL}": commit} for commit in ("aaaa", "bbbb")]
    with pytest.raises(RunError, match=f"rank 1 resolved {MODEL} to the commit bbbb, and another rank to aaaa"):
        run_on_ranks(2, hub_ranks.pretrain_with_commits, commits_by_rank, job)


@pytest.mark.parametrize("fault_type", FAULT_TYPES)
@pytest.mark.parametrize("pattern", [f"/api/datasets/{DATASET}$", "/tree/", "GET .*README", r"GET .*\.parquet"])
def test_dataset_stream_fails_with_run_error_and_recovers(fault_type, pattern, server, prepare_texts):
    server.fault = Fault(fault_type, pattern)
    with pytest.raises(RunError, match="after 4 attempts"):
        prepare_texts(f"datasets:{DATASET}")
    server.fault = Fault(fault_type, pattern, count=2)
    assert prepare_texts(f"datasets:{DATASET}") == sorted(TEXTS)


@pytest.mark.parametrize("fault_type", [503, "truncate"])
def test_dataset_download_fails_with_run_error_and_recovers(fault_type, server):
    server.fault = Fault(fault_type, r"GET .*\.parquet")
    with pytest.raises(RunError, match="after 4 attempts"):
        read_dataset_texts()
    server.fault = Fault(fault_type, r"GET .*\.parquet", count=2)
    assert read_dataset_texts() == TEXTS


def test_prepare_resumes_from_recorded_commit(server, prepare_texts, tmp_path):
    assert prepare_texts(f"datasets:{DATASET}") == sorted(TEXTS)
    (tmp_path / "out" / MANIFEST_FILE).unlink()
    server.add_commit(DATASET, build_dataset_files(TEXTS[:3]))
    with hub.pin_commits({}):  # as in a new process
        assert prepare_texts(f"datasets:{DATASET}") == sorted(TEXTS)


def test_finetune_resumes_from_recorded_commit(server, trained, tmp_path):
    def add_commit(example_count):
        rows = [{"text": f"example {index}", "label": "ab"[index % 2]} for index in range(example_count + 8)]
        splits = {"train.jsonl": rows[:example_count], "validation.jsonl": rows[example_count:]}
        files = {name: "\n".join(map(json.dumps, split_rows)).encode() for name, split_rows in splits.items()}
        server.add_commit(DATASET, files)

    overrides = ["train.epochs=1", "train.global_batch=8", "train.precision=fp32", "train.device=cpu"]
    arguments = {"model": trained("gpt-tiny"), "data": f"datasets:{DATASET}", "out": tmp_path / "run", "set": overrides}
    add_commit(16)
    api.finetune("classify", stop_at=1, **arguments)
    add_commit(40)
    with hub.pin_commits({}):  # as in a new process
        assert api.finetune("classify", **arguments)["steps"] == 2


def test_cached_dataset_is_used_only_for_matching_commit(server):
    assert read_dataset_texts() == TEXTS
    new_commit = server.add_commit(DATASET, build_dataset_files(TEXTS[:3]))
    server.fault = Fault(503)
    HfFileSystem.clear_instance_cache()
    with hub.pin_commits({}):
        assert read_dataset_texts() == TEXTS
    with pytest.raises(RunError):
        read_dataset_texts(f"{DATASET}@{new_commit}")
    server.fault = None
    assert read_dataset_texts() == TEXTS
    assert read_dataset_texts(f"{DATASET}@{new_commit}") == TEXTS[:3]


@pytest.mark.parametrize("fault_type", FAULT_TYPES)
@pytest.mark.parametrize(("name", "pattern"), [("a.jsonl.gz", ""), ("a.jsonl.gz", "GET"), ("a.parquet", "GET")])
def test_url_fails_with_run_error_and_recovers(fault_type, name, pattern, server, prepare_texts):
    server.fault = Fault(fault_type, pattern)
    with pytest.raises(RunError, match="after 4 attempts"):
        prepare_texts(f"{server.url}/{name}")
    server.fault = Fault(fault_type, pattern, count=2)
    assert prepare_texts(f"{server.url}/{name}") == sorted(TEXTS)


@pytest.mark.parametrize(("status", "message"), [(404, "no such file"), (403, "denied")])
def test_url_client_error_raises_user_error(status, message, server, prepare_texts):
    server.fault = Fault(status)
    with pytest.raises(UserError, match=message):
        prepare_texts(f"{server.url}/a.parquet")


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_url_reads_match_content_despite_disconnects(supports_ranges, server):
    generator = random.Random(0)
    content = generator.randbytes(12 << 20)
    server.files["/large.txt"] = content
    server.supports_ranges = supports_ranges
    (path,) = copy.deepcopy(find_remote_files(f"{server.url}/large.txt"))  # through __reduce__, as Ray serializes it
    for start in [0, *generator.sample(range(len(content)), 4)]:
        server.fault = Fault("truncate", "GET", count=2)
        with FileRange(path, start, len(content)).open() as file:
            assert file.read() == content[start:]
