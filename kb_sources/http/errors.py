"""The errors of an HTTP request, and their mapping from status codes and library exceptions."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus

import requests
import urllib3

from kbgate.errors import KbgateError

_ACCESS_DENIED_STATUSES = (401, 403, 407, 451)
_RETRYABLE_STATUSES = (408, 429, 500, 502, 503, 504, *range(520, 525))  # Cloudflare sends 520 to 524 for its origin


class RetryableError(KbgateError):
    """A transient failure. ``retry_after`` is the delay in seconds that the server requested."""

    def __init__(self, cause: str, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


class RateLimitedError(RetryableError):
    """The server returned HTTP 429."""


class UnavailableError(KbgateError):
    """Every attempt failed, and the last one not because of a rate limit."""


class RequestRejectedError(KbgateError):
    """The server returned a 4xx status that is not retryable."""


class NotFoundError(RequestRejectedError):
    """The URL or path does not exist."""


class DisallowedUrlError(KbgateError):
    """The URL is disallowed by robots.txt, or its host is not in the manifest."""


class RedirectLimitError(KbgateError):
    """The URL redirects too many times."""


def make_status_error(response: requests.Response, server_message: str, default_retry_after: float) -> KbgateError:
    """Return the error for ``response``. ``default_retry_after`` applies to a 429 with no ``Retry-After`` header."""
    status = response.status_code
    cause = f"HTTP {status}" + (f" ({server_message!r})" if server_message else "")
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return RateLimitedError(f"returned {cause}", parse_retry_after(response.headers) or default_retry_after)
    if status in _RETRYABLE_STATUSES:
        return RetryableError(f"returned {cause}", parse_retry_after(response.headers))
    if status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
        return NotFoundError(f"returned HTTP {status} (not found). Check the URL.")
    if status in _ACCESS_DENIED_STATUSES:
        return RequestRejectedError(f"denied access with {cause}. Check your key, or ask the operator for access.")
    error_class = RequestRejectedError if 400 <= status < 500 else KbgateError
    return error_class(f"returned {cause}. Check the URL and the source's settings.")


def parse_retry_after(headers: Mapping[str, str]) -> float:
    """Return the ``Retry-After`` value of ``headers`` in seconds, or 0 if it is missing or invalid."""
    try:
        return urllib3.Retry().parse_retry_after(headers.get("Retry-After", "0"))
    except urllib3.exceptions.InvalidHeader, ValueError, OverflowError:
        return 0


@contextmanager
def translate_network_errors(timeout: float) -> Iterator[None]:
    """Convert library exceptions to ``KbgateError``. Their messages are dropped, since they can contain a secret."""
    try:
        yield
    except requests.Timeout, urllib3.exceptions.TimeoutError:
        raise RetryableError(f"timed out after {timeout:g} s") from None
    except requests.exceptions.SSLError:
        raise KbgateError("has no valid TLS certificate. Check the URL, or set REQUESTS_CA_BUNDLE.") from None
    except requests.ConnectionError:
        raise RetryableError("is unreachable") from None
    except urllib3.exceptions.HTTPError, requests.exceptions.ChunkedEncodingError:
        raise RetryableError("returned a truncated response") from None
    except requests.RequestException as error:
        raise KbgateError(f"could not be fetched ({type(error).__name__}). Check the URL.") from None
