"""Retries remote requests: with exponential backoff, or after the delay that a server asks for."""

import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import NamedTuple, TypeVar

import tenacity
from tqdm import tqdm

from saeml_schema.errors import SaedbError, format_error

T = TypeVar("T")
MAX_ATTEMPTS = 5
INITIAL_BACKOFF_SECONDS = 0.25  # doubled after each attempt
MAX_SERVER_DELAY_SECONDS = 3600  # the longest window of the Hub's rate limits


class RemoteFileNotFoundError(SaedbError):
    """The server responded that the file does not exist."""


class RemoteAccessError(SaedbError):
    """The server refused access. S3 does so for a missing file, unless the bucket is listable."""


class RemoteConflictError(SaedbError):
    """A conditional write failed, because another client changed the destination."""


class _Response(NamedTuple):
    status: int
    headers: Mapping[str, str]


def fetch_with_retry(label: str, fetch: Callable[[], T]) -> T:
    """Return `fetch()`. `label` names the resource in error messages."""
    return request_with_retry(f"fetch {label}", fetch)


def request_with_retry(action: str, send_request: Callable[[], T]) -> T:
    """Return `send_request()`. `action` completes the error message "Could not ..."."""

    def compute_delay(state: tenacity.RetryCallState) -> float:
        error = state.outcome.exception() if state.outcome else None
        backoff = INITIAL_BACKOFF_SECONDS * 2.0 ** (state.attempt_number - 1)
        if (delay := _get_server_delay(error)) <= backoff:
            return backoff
        if delay > MAX_SERVER_DELAY_SECONDS:
            raise SaedbError(
                f"Could not {action}: the server's rate limit asks for a wait of {delay:,.0f} s, "
                f"and the maximum is {MAX_SERVER_DELAY_SECONDS:,} s. Run the command again later."
            )
        if state.attempt_number < MAX_ATTEMPTS:
            message = f"Waiting {delay:,.0f} s for the server's rate limit, to {action}."
            tqdm.write(message, sys.stderr)
        return delay

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        stop=tenacity.stop_after_attempt(MAX_ATTEMPTS),
        wait=compute_delay,
        reraise=True,
    )
    try:
        return retrying(send_request)
    except SaedbError:
        raise
    except Exception as error:  # each fsspec backend raises different exception types
        status = _find_response(error).status
        if status in (401, 403) or isinstance(error, PermissionError):
            raise RemoteAccessError(
                f"Could not {action}: access was refused{f' ({status})' if status else ''}. "
                "Check the URL, your credentials and their permissions."
            ) from error
        if _is_not_found(error):
            raise RemoteFileNotFoundError(f"Could not {action}: not found.") from None
        error_type = RemoteConflictError if status in (409, 412) else SaedbError
        # The Hub's client puts the server's explanation after the first line of its message.
        reason = getattr(error, "server_message", None) or format_error(error)
        raise error_type(f"Could not {action}: {reason}") from error


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _find_response(error: BaseException | None) -> _Response:
    """Search the causes, since fsspec wraps HTTP errors. Without a response, the status is 0."""
    for cause in _iter_causes(error):
        response = getattr(cause, "response", None)
        if isinstance(status := getattr(cause, "status", None), int):  # aiohttp
            return _Response(status, getattr(cause, "headers", None) or {})
        if isinstance(status := getattr(response, "status_code", None), int):  # huggingface_hub
            return _Response(status, getattr(response, "headers", {}))
        if isinstance(response, dict) and (metadata := response.get("ResponseMetadata")):  # boto
            return _Response(metadata.get("HTTPStatusCode", 0), metadata.get("HTTPHeaders", {}))
    return _Response(0, {})


def _get_server_delay(error: BaseException | None) -> float:
    """Return the seconds that `Retry-After` or an exhausted `RateLimit` asks for, or 0."""
    headers = _find_response(error).headers
    if (retry_after := headers.get("retry-after", "").strip()).isdecimal():
        return float(retry_after)
    if date := parsedate_tz(retry_after):
        return mktime_tz(date) - time.time()
    # For example: "api";r=0;t=55. The reset time `t` is rounded down, so add a second.
    resets = re.findall(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d+)", headers.get("ratelimit", ""))
    return max((float(seconds) + 1 for seconds in resets), default=0)


def _is_not_found(error: BaseException) -> bool:
    if status := _find_response(error).status:
        return status == 404
    if isinstance(error.__cause__, OSError) and not _is_not_found(error.__cause__):
        return False  # the server is unreachable
    return isinstance(error, FileNotFoundError | NotADirectoryError | KeyError)


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, SaedbError):
        return False
    if status := _find_response(error).status:
        return status >= 500 or status in (408, 429)  # Request Timeout, Too Many Requests
    is_permanent = isinstance(error, PermissionError) or _is_not_found(error)
    return isinstance(error, Exception) and not is_permanent
