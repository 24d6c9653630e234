"""Classifies network errors as transient or permanent, and retries the transient ones."""

import logging
import sys
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any

from lexkiln.errors import RunError

log = logging.getLogger(__name__)
# The HTTP clients also retry some requests themselves. A longer outage is left to the job scheduler's requeue.
MAX_ATTEMPTS = 4
_PERMANENT_OS_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
_TRANSIENT_BOTOCORE_ERRORS = ("ConnectionError", "HTTPClientError", "IncompleteReadError", "FlexibleChecksumError")
_TRANSIENT_S3_CODES = ("RequestTimeout", "BadDigest", "IncompleteBody")  # S3 reports these with the status 400.


def call_with_retries[Result](function: Callable[[], Result], source: str, verb: str = "fetch") -> Result:
    """Return `function()`, which accesses `source`, retrying transient errors with exponential backoff.

    After `MAX_ATTEMPTS` this raises RunError and not OSError, which a file parser would report as a corrupt file.
    """
    import tenacity

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient),
        stop=tenacity.stop_after_attempt(MAX_ATTEMPTS),
        wait=tenacity.wait_exponential_jitter(),
        before_sleep=lambda state: log.warning(f"Cannot {verb} {source}; retrying in {state.upcoming_sleep:.0f} s"),
    )
    try:
        return retrying(function)
    except tenacity.RetryError as retry_error:
        error = retry_error.last_attempt.exception()
        assert error is not None
        raise RunError(
            f"cannot {verb} {source} after {MAX_ATTEMPTS} attempts ({describe_error(error)}); "
            "check the network connection, or repeat the command later"
        ) from error


def is_transient_status(status: int) -> bool:
    """Return True if a request that failed with the HTTP `status` may succeed when repeated."""
    is_server_error = status >= HTTPStatus.INTERNAL_SERVER_ERROR
    return is_server_error or status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


def is_transient(error: BaseException) -> bool:
    """Return True if the request that raised `error` may succeed when repeated.

    The causes of `error` are checked too, because fsspec and huggingface_hub wrap an HTTP 503 in FileNotFoundError.
    """
    import aiohttp
    from huggingface_hub.errors import OfflineModeIsEnabled
    from huggingface_hub.utils import httpx

    if has_cause(error, (OfflineModeIsEnabled, aiohttp.InvalidURL, RunError)):
        return False
    if _get_s3_response(error).get("Error", {}).get("Code") in _TRANSIENT_S3_CODES:
        return True
    if status := get_http_status(error):
        return is_transient_status(status)
    if has_botocore_cause(error, *_TRANSIENT_BOTOCORE_ERRORS):
        return True
    if has_cause(error, (ConnectionError, TimeoutError, httpx.TransportError, aiohttp.ClientError)):
        return True
    return isinstance(error, OSError) and not isinstance(error, _PERMANENT_OS_ERRORS)


def get_http_status(error: BaseException) -> int | None:
    """Return the HTTP error status that caused `error`, if there is one."""
    for cause in _iter_causes(error):
        status = getattr(cause, "status", None) or getattr(getattr(cause, "response", None), "status_code", None)
        status = status or _get_s3_response(cause).get("ResponseMetadata", {}).get("HTTPStatusCode")
        if isinstance(status, int) and status >= HTTPStatus.BAD_REQUEST:
            return status
    return None


def _get_s3_response(error: BaseException) -> dict[str, Any]:
    """Return the parsed response that botocore has attached to `error` or to one of its causes, if any."""
    responses = (getattr(cause, "response", None) for cause in _iter_causes(error))
    return next((response for response in responses if isinstance(response, dict)), {})


def has_botocore_cause(error: BaseException, *class_names: str) -> bool:
    """Return True if one of the named exceptions of botocore, which is an optional package, caused `error`."""
    module = sys.modules.get("botocore.exceptions")
    return module is not None and has_cause(error, tuple(getattr(module, name) for name in class_names))


def has_cause(error: BaseException, types: type | tuple[type, ...]) -> bool:
    """Return True if `error`, or an exception that it was raised from, is an instance of `types`."""
    return any(isinstance(cause, types) for cause in _iter_causes(error))


def describe_error(error: BaseException) -> str:
    """Return the HTTP status or the root cause of `error`, as one line."""
    if status := get_http_status(error):
        code = _get_s3_response(error).get("Error", {}).get("Code")
        return f"HTTP {status}" if code in (None, str(status)) else f"HTTP {status}, {code}"
    *_, root_cause = _iter_causes(error)
    return ": ".join([type(root_cause).__name__, *str(root_cause).strip().splitlines()[:1]])


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    visited: list[BaseException] = []
    while error is not None and error not in visited:
        yield error
        visited.append(error)
        error = error.__cause__
