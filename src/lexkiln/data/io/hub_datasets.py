"""Data sets named `datasets:NAME[@REVISION]`, opened through the `datasets` library at one commit."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lexkiln import hub, network
from lexkiln.errors import UserError


def list_source_files(name: str, subset: str | None) -> dict[str, list[str]]:
    """Return the URLs of the data set's source files, by split. Nothing is downloaded."""

    def list_files(builder: Any) -> dict[str, list[str]]:
        if _is_from_cache(builder):  # The cache does not record URLs.
            raise ConnectionError("the hub did not list the data set's files")
        return {str(split): list(urls) for split, urls in builder.config.data_files.items()}

    return _call_with_builder(list_files, name, subset)


def download_arrow_files(name: str, subset: str | None) -> dict[str, list[Path]]:
    """Return the Arrow files that `datasets` converts the data set to, by split."""

    def download_files(builder: Any) -> dict[str, list[Path]]:
        builder.download_and_prepare()
        splits = builder.as_dataset()
        return {str(split): [Path(file["filename"]) for file in rows.cache_files] for split, rows in splits.items()}

    return _call_with_builder(download_files, name, subset)


def _call_with_builder[Result](function: Callable[[Any], Result], name: str, subset: str | None) -> Result:
    """Return `function(builder)` for the DatasetBuilder of `name`, a directory or a repository on the hub."""
    import datasets
    from huggingface_hub import HfApi

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    if Path(name).is_dir() or not hub.is_valid_name(name):
        try:
            return function(datasets.load_dataset_builder(name, subset))
        except Exception as error:  # The library's errors share no base class.
            if isinstance(error, OSError) and error.errno:
                raise
            raise UserError(f"`datasets` cannot load {name}: {error}") from None
    repository = name.partition("@")[0]
    commit = hub.resolve_commit(name, "dataset")

    def load_at_commit() -> Result:
        # `datasets` suppresses failed requests. It then reports missing files, or opens any commit that is cached.
        with _track_failed_requests() as failed_requests:
            try:
                builder = datasets.load_dataset_builder(repository, subset, revision=commit)
            except Exception as error:
                if failed_requests and not network.is_transient(error):
                    raise ConnectionError(_describe_requests(failed_requests)) from None
                if isinstance(error, datasets.exceptions.DatasetNotFoundError):
                    HfApi().auth_check(repository, repo_type="dataset")  # Raises the cause, which `datasets` hides.
                raise
        if _is_from_cache(builder) and Path(builder.cache_dir).name != commit:
            raise ConnectionError(f"the hub did not provide commit {commit}, and the cache has another")
        if failed_requests and not _is_from_cache(builder):
            raise ConnectionError(_describe_requests(failed_requests))
        return function(builder)

    return hub.call_hub(load_at_commit, name, "dataset")


def _is_from_cache(builder: Any) -> bool:
    from datasets.packaged_modules.cache.cache import Cache

    return isinstance(builder, Cache)


def _describe_requests(failed_requests: dict[str, str]) -> str:
    path, outcome = next(iter(failed_requests.items()))
    return f"{outcome} for {path}"


@contextlib.contextmanager
def _track_failed_requests() -> Iterator[dict[str, str]]:
    """Yield a dictionary of the URL paths whose latest request to the hub failed transiently, with the outcome."""
    from huggingface_hub import get_session

    failed_requests: dict[str, str] = {}

    def record_request(request: Any) -> None:
        failed_requests[request.url.path] = "no response"

    def record_response(response: Any) -> None:
        if network.is_transient_status(response.status_code):
            failed_requests[response.request.url.path] = f"HTTP {response.status_code}"
        else:
            failed_requests.pop(response.request.url.path, None)

    hooks = get_session().event_hooks
    hooks["request"].append(record_request)
    hooks["response"].append(record_response)
    try:
        yield failed_requests
    finally:
        hooks["request"].remove(record_request)
        hooks["response"].remove(record_response)
