"""Resolves fsspec URLs and `datasets:` names to remote files, which are streamed instead of downloaded."""

import glob
import re
from pathlib import Path
from typing import cast
from urllib.parse import urlsplit

from lexkiln.data.io.hub_datasets import list_source_files
from lexkiln.errors import UserError

DATASETS_PREFIX = "datasets:"
_PASSWORD = re.compile(r"://[^/:@]*:(?!\d+/)[^@]+@")  # but not HOST:PORT/PATH@NAME


def is_remote(name: str | Path) -> bool:
    """Return True if `name` is a URL or a `datasets:` name."""
    return "://" in str(name) or str(name).startswith(DATASETS_PREFIX)


def is_store_address(name: str | Path) -> bool:
    """Return True if `name` is a URL that may have directories, which a plain HTTP server cannot list."""
    return "://" in str(name) and not str(name).strip().lower().startswith(("http://", "https://"))


def _require_no_credentials(url: str) -> None:
    """An address is stored in configs and shown in messages, so it must not contain secrets."""
    # A secret key may contain a slash, after which urlsplit would not find the password.
    if _PASSWORD.search(url) or "=" in urlsplit(url).query:
        scheme = url.partition("://")[0]
        raise UserError(
            f"a {scheme}:// URL with a password or a query is not accepted; put credentials in fsspec's config"
        )


def normalize_store_address(address: str) -> str:
    """Return the canonical form of the address of a remote directory, or raise UserError. It contacts nothing."""
    import fsspec

    _require_no_credentials(address)
    scheme, _, location = address.strip().partition("://")
    if not is_store_address(address) or scheme.lower() not in fsspec.available_protocols() or not location.strip("/"):
        raise UserError(f"{address} is not a directory in a store that fsspec can list, such as s3://BUCKET/PATH")
    if glob.has_magic(location):
        raise UserError(f"{address} should name one directory, without any of the characters *, ? and [")
    return f"{scheme.lower()}://{re.sub('/+', '/', location).rstrip('/')}"


def parse_directory(name: str | Path) -> Path:
    """Return the local directory `name`, or for an fsspec address an object that can be read like a `Path`."""
    if "://" not in str(name):
        return Path(name).expanduser()
    from lexkiln.data.io.remote_path import RemotePath, call_remote_store

    address = normalize_store_address(str(name))
    return cast(Path, call_remote_store(lambda: RemotePath(address), address))


def find_remote_files(name: str) -> list[Path]:
    """Return the files that the URL or `datasets:` name `name` refers to. Each can be read like a `Path`."""
    from lexkiln.data.io.remote_path import RemotePath, call_remote_store

    if name.startswith(DATASETS_PREFIX):
        urls = _list_dataset_urls(name)
    else:
        _require_no_credentials(name)
        urls = call_remote_store(lambda: _expand_url(name), name)
    return [cast(Path, RemotePath(url)) if "://" in url else Path(url) for url in urls]


def _expand_url(url: str) -> list[str]:
    """Return the URLs of the files that the file, directory or glob `url` matches."""
    import fsspec

    file_system, path = fsspec.url_to_fs(url)
    if url.startswith(("http://", "https://")):
        # HTTP has no directories. fsspec would crawl the links of a page, and treat a failed request as no match.
        if "*" in path:
            raise UserError(f"{url} is a glob, but an HTTP server cannot list its files; pass each file's URL")
        if file_system.info(path)["size"] is None:
            raise UserError(f"the server of {url} does not report its size; download the file first")
        return [url]
    files = []
    for root in sorted(file_system.glob(path)) if glob.has_magic(path) else [path]:
        # `isfile` is not used, because it returns False after a failed request.
        matches = sorted(file_system.find(root)) if file_system.info(root)["type"] == "directory" else [root]
        files += [file for file in matches if "/." not in file.removeprefix(root.rstrip("/"))]
    if not files:
        raise UserError(f"no such file or directory: {url}")
    return list(map(file_system.unstrip_protocol, files))


def _list_dataset_urls(name: str) -> list[str]:
    """Return the URLs of `datasets:NAME[@REVISION][:SUBSET[:SPLIT]]`. Those on the hub include the commit."""
    dataset, subset, split, *_ = *name.removeprefix(DATASETS_PREFIX).split(":"), "", ""
    splits = list_source_files(dataset, subset or None)
    split = split or "train"
    if split not in splits:
        raise UserError(f"{name} has the splits {', '.join(splits)}; choose one as in datasets:NAME:SUBSET:SPLIT")
    return splits[split]
