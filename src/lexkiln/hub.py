"""Resolves a directory or a Hugging Face name to local files. Only data files are downloaded, never code or pickle.

A name is `REPOSITORY[@REVISION]`. It is resolved to a commit once, so all files of a repository come from one commit.
"""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any, Literal

from lexkiln import network, storage
from lexkiln.errors import RunError, UserError
from lexkiln.hub_requests import fetch_shared_answer

log = logging.getLogger(__name__)
RepositoryType = Literal["model", "dataset"]
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w.-]*(/\w[\w.-]*)*)?", re.ASCII)
_MAX_TIMEOUT_SECONDS = 2**31 // 1000  # poll(2) takes 32-bit milliseconds; a longer HF_HUB_ETAG_TIMEOUT overflows it
_commits: dict[str, str] = {}  # the resolved commits, keyed by "TYPE:NAME"


def is_valid_name(source: str) -> bool:
    """Return True if `source` has the syntax `[OWNER/]REPOSITORY[@REVISION]`."""
    return bool(_HUB_NAME.fullmatch(source))


def is_possible_name(source: str) -> bool:
    """Return True if `source` may be sent to the hub. If `runs` exists, `runs/typo` is a mistyped directory."""
    return is_valid_name(source) and not Path(Path(source).parts[0]).exists()


def resolve_local_directory(source: str | Path, patterns: Sequence[str]) -> Path:
    """Return the directory that `source` names. For a hub name, the files that match `patterns` are downloaded."""
    commit = get_model_commit(source)
    if commit is None:
        return Path(storage.split_checkpoint_reference(source)[0]).expanduser()
    repository = str(source).partition("@")[0]

    def download_files() -> str:
        return str(call_hub(lambda: _download_snapshot(repository, commit, list(patterns)), str(source), "model"))

    return Path(fetch_shared_answer(f"download {repository}@{commit} {list(patterns)}", download_files))


def get_model_commit(source: str | Path) -> str | None:
    """Return the commit of a model or tokenizer on the hub, or None if `source` is a directory."""
    path = Path(storage.split_checkpoint_reference(source)[0]).expanduser()
    if path.is_dir():
        return None
    if path.exists():
        raise UserError(f"{source} is a file; pass the directory that contains it")
    if isinstance(source, Path) or not is_possible_name(source):
        raise UserError(f"no such directory: {source}")
    return resolve_commit(source, "model")


def pin_source(source: str | Path) -> str | Path:
    """Return `REPOSITORY@COMMIT` for a model on the hub, and a directory unchanged."""
    commit = get_model_commit(source)
    return f"{str(source).partition('@')[0]}@{commit}" if commit else source


def get_commits() -> dict[str, str]:
    """Return the commit of each name that has been resolved or pinned, for an output directory to record."""
    return dict(_commits)


@contextlib.contextmanager
def pin_commits(commits: Mapping[str, str]) -> Iterator[None]:
    """Within the block, use `commits` from an earlier `get_commits`, and resolve all other names again."""
    outer_commits = get_commits()
    _commits.clear()
    _commits.update(commits)
    try:
        yield
    finally:
        _commits.clear()
        _commits.update(outer_commits)


def resolve_commit(name: str, repository_type: RepositoryType) -> str:
    """Return the commit that `name` refers to. If the hub does not provide it, the cached commit is used."""
    key = f"{repository_type}:{name}"
    if key not in _commits:
        _commits[key] = fetch_shared_answer(f"resolve {key}", lambda: _fetch_commit(name, repository_type))
    return _commits[key]


def _fetch_commit(name: str, repository_type: RepositoryType) -> str:
    from huggingface_hub import HfApi
    from huggingface_hub.errors import RevisionNotFoundError, RevisionResolutionError

    repository, _, revision = name.partition("@")

    def resolve_revision(local_files_only: bool = False) -> str:
        return (
            HfApi()
            .resolve_revision(
                repository, repo_type=repository_type, revision=revision or None, local_files_only=local_files_only
            )
            .resolved
        )

    try:
        return call_hub(resolve_revision, name, repository_type)
    except (RunError, UserError) as error:  # the client falls back to its cache after HTTP 5xx, but not after 4xx
        if not network.has_cause(error, RevisionNotFoundError):
            with contextlib.suppress(RevisionResolutionError, ValueError):
                commit = resolve_revision(local_files_only=True)
                log.warning(f"Using the cached commit {commit} of {name}: {network.describe_error(error)}")
                return commit
        raise


def _download_snapshot(repository: str, commit: str, patterns: list[str]) -> Path:
    from huggingface_hub import get_cached_repo_tree, is_offline_mode, snapshot_download
    from huggingface_hub.errors import CachedRepoTreeNotFoundError
    from huggingface_hub.utils import disable_progress_bars

    with disable_progress_bars():
        directory = Path(snapshot_download(repository, revision=commit, allow_patterns=patterns))
    if not is_offline_mode() and not any(any(directory.glob(pattern)) for pattern in patterns):
        # If it cannot list the repository, the client returns whatever is cached, which may lack the files.
        try:
            get_cached_repo_tree(repository, revision=commit)
        except CachedRepoTreeNotFoundError:
            raise ConnectionError("the hub did not list the repository's files") from None
    return directory


def call_hub[Result](function: Callable[[], Result], name: str, repository_type: RepositoryType) -> Result:
    """Return `function()`, which reads the repository `name`, with timeouts, retries and actionable errors."""

    def call_with_timeout() -> Result:
        _install_timeout_hook()
        return function()

    try:
        return network.call_with_retries(call_with_timeout, f"{name} from the Hugging Face hub")
    except RunError, UserError:
        raise
    except Exception as error:  # the errors of huggingface_hub, its storage backend and `datasets` share no base class
        if message := _describe_access_error(error, name, repository_type):
            raise UserError(message) from error
        is_invalid_input = repository_type == "dataset" or isinstance(error, ValueError | PermissionError)
        error_type = UserError if is_invalid_input else RunError
        raise error_type(f"cannot load {name} from the Hugging Face hub: {network.describe_error(error)}") from error


def _describe_access_error(error: Exception, name: str, repository_type: RepositoryType) -> str | None:
    """Return an error message with a remedy, or None if `error` is not about access to the repository."""
    from huggingface_hub import constants, errors, is_offline_mode

    repository, _, revision = name.partition("@")
    login_hint = "run `hf auth login` or set HF_TOKEN"
    if is_offline_mode():
        return f"{name} is not a directory and is not in the Hugging Face cache; unset HF_HUB_OFFLINE to download it"
    if network.has_cause(error, errors.GatedRepoError):
        page_url = f"{constants.ENDPOINT}/{constants.REPO_TYPES_URL_PREFIXES.get(repository_type, '')}{repository}"
        return f"{repository} is gated: request access at {page_url}, then {login_hint} with a token of that account"
    if network.has_cause(error, errors.RevisionNotFoundError):
        return f"{repository} has no revision {revision or constants.DEFAULT_REVISION} on the Hugging Face hub"
    if network.get_http_status(error) in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
        return (
            f"{name} is not a local directory, and the Hugging Face hub has no such {repository_type} that you can "
            f"read ({network.describe_error(error)}). Check the spelling; if the repository is private, {login_hint}"
        )
    return None


def _install_timeout_hook() -> None:
    """Apply HF_HUB_DOWNLOAD_TIMEOUT to the hub client's API requests, which otherwise wait indefinitely."""
    from huggingface_hub import get_session

    hooks = get_session().event_hooks["request"]
    if _limit_timeouts not in hooks:
        hooks.append(_limit_timeouts)


def _limit_timeouts(request: Any) -> None:
    from huggingface_hub import constants

    timeouts = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {
        phase: min(seconds or constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)
        for phase, seconds in timeouts.items()
    }
