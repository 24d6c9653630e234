"""The S3-compatible server, which starts once, and a fresh address and cache for each test."""

import os

import pytest
import tenacity

from support.object_store import BUCKET, run_object_store


@pytest.fixture(scope="session")
def running_store():
    with run_object_store() as store:
        yield store


@pytest.fixture
def store(running_store, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_") and name != "AWS_EC2_METADATA_DISABLED"]:
        monkeypatch.delenv(name)
    local_variables = {
        "LEXKILN_CACHE_DIRECTORY": tmp_path / "cache",
        "XDG_CACHE_HOME": tmp_path / "user-cache",
        "AWS_CONFIG_FILE": os.devnull,
    }
    for name, value in (running_store.environment | local_variables).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(tenacity, "wait_exponential_jitter", tenacity.wait_none)
    yield running_store
    running_store.reset()


@pytest.fixture
def address(store):
    """An empty directory in the store."""
    return f"s3://{BUCKET}/{os.urandom(4).hex()}"
