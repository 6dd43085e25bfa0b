"""An HTTP client with rate limiting, retries, robots.txt support and a host allowlist.

Messages raised during a request omit their subject: ``HttpClient`` prefixes each with the URL.
"""

import io
import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any, Self
from urllib.parse import urljoin, urlsplit

import requests
from protego import Protego
from pydantic import BaseModel, ValidationError

from kbgate.errors import KbgateError
from kbgate.formatting import format_validation_error
from kbgate.kb_sources.http.cache import ResponseCache
from kbgate.kb_sources.http.errors import (
    DisallowedUrlError,
    RateLimitedError,
    RedirectLimitError,
    RequestRejectedError,
    RetryableError,
    UnavailableError,
    make_status_error,
    translate_network_errors,
)
from kbgate.kb_sources.http.rate_limit import HostPool, get_host
from kbgate.kb_sources.http.secrets import redact_secrets

MAX_REDIRECTS = 10
MAX_WAIT_SECONDS = 300
MAX_PAGE_MB = 200
INITIAL_BACKOFF_SECONDS = 1.0
_CHUNK_BYTES = 1 << 18
_MIN_BYTES_PER_SECOND = 1024  # the socket timeout applies per read, so it never ends a slow transfer
_EXCERPT_BYTES, _EXCERPT_CHARACTERS = 2000, 120
_ERROR_BODY_BYTES = 1 << 16
_ROBOTS_TOKEN = "kbgate"
_ROBOTS_GROUP_LINE = re.compile(r"\s*user-agent\s*:\s*([a-z_-]+)", re.IGNORECASE)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """A GET request, or a POST if ``json`` or ``form`` is set. Secrets are added when it is sent."""

    url: str
    params: Mapping[str, str | int] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    json: Any = None
    form: Mapping[str, str | int] | None = None

    @property
    def cache_key(self) -> str:
        """The key in the response cache. Changing this format invalidates every existing cache."""
        return (
            f"Request(url={self.url!r}, params={self.params!r}, headers={self.headers!r}, "
            f"json={self.json!r}, form={self.form!r})"
        )


@dataclass(frozen=True)
class Response:
    """A fully read response. ``url`` is the final URL after redirects."""

    url: str
    headers: Mapping[str, str]
    body: bytes


@dataclass(frozen=True)
class HttpPolicy:
    """The allowed hosts, limits and credentials of a client."""

    urls: tuple[str, ...]  # secrets are sent only to the origins of these URLs
    extra_hosts: tuple[str, ...] = ()
    obeys_robots: bool = False
    rate: float = 1.0
    timeout: float = 30.0
    retries: int = 3
    default_retry_after: float = 0  # seconds to wait after an HTTP 429 with no Retry-After header
    max_mb: float = MAX_PAGE_MB
    contact: str | None = None
    # Returns the server's message from the start of an error response's body, or raises a more specific error.
    parse_error_body: Callable[[bytes], str] | None = None
    secret_params: Mapping[str, str] = field(default_factory=dict, repr=False)
    secret_headers: Mapping[str, str] = field(default_factory=dict, repr=False)


class HttpClient:
    """The HTTP client of one source. Every failure raises an error that names the URL."""

    def __init__(self, policy: HttpPolicy, hosts: HostPool, cache: ResponseCache | None = None) -> None:
        self._policy = policy
        self._hosts = hosts
        self._cache = cache
        allowed_urls = [*policy.urls, *(f"https://{host}" for host in policy.extra_hosts)]
        self._allowed_hosts = set(map(get_host, allowed_urls)) - {""}
        self._trusted_origins = set(map(_get_origin, policy.urls))
        self._session = _NoRedirectSession()
        contact = f" ({policy.contact})" if policy.contact else ""
        self._session.headers["User-Agent"] = f"kbgate/{version('kbgate')}{contact}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._session.close()

    def get_cached_result[T: BaseModel](self, request: Request, schema: type[T]) -> T | None:
        """Return the cached result of ``request`` as ``schema``, or None on a cache miss."""
        cached = self._cache.get_response(request.cache_key) if self._cache else None
        return None if cached is None else schema.model_validate_json(cached)

    def fetch_result[T: BaseModel](
        self, request: Request, schema: type[T], parse: Callable[[Response], T] | None = None
    ) -> T:
        """Return the response as ``schema``, built by ``parse`` or else from JSON. Only that result is cached."""
        if (cached := self.get_cached_result(request, schema)) is not None:
            return cached

        def fetch_once() -> T:
            with self._hosts[request.url].request_lock:
                response = self._read_response(request, check_robots=self._policy.obeys_robots)
            return parse(response) if parse else parse_json_response(response, schema)

        result = self._call_with_retries(request.url, fetch_once)
        # A result that echoes a secret, for example in a pagination link, must not be written to disk.
        if self._cache and (text := result.model_dump_json(by_alias=True)) == redact_secrets(text):
            self._cache.store_response(request.cache_key, text)
        return result

    def download_file(self, request: Request, path: Path) -> Mapping[str, str] | None:
        """Save the body to ``path`` and return the headers, or None if a conditional request returns HTTP 304."""

        def download_once() -> Mapping[str, str] | None:
            with self._open_response(request, check_robots=False) as response:
                if response.status_code == HTTPStatus.NOT_MODIFIED and request.headers:
                    return None
                self._check_status(response)
                with path.open("wb") as file:
                    _copy_body(response, file, self._policy.max_mb, self._policy.timeout)
                return response.headers

        return self._call_with_retries(request.url, download_once)

    def _call_with_retries[T](self, url: str, operation: Callable[[], T]) -> T:
        attempts = 0
        while True:
            attempts += 1
            try:
                return operation()
            except RetryableError as error:
                cause = redact_secrets(f"{url} {error}")
                if error.retry_after > MAX_WAIT_SECONDS:
                    raise KbgateError(
                        f"{cause} with Retry-After {error.retry_after:.0f} s. Retry after that."
                    ) from None
                if attempts > self._policy.retries:
                    error_class = KbgateError if isinstance(error, RateLimitedError) else UnavailableError
                    raise error_class(f"{cause} (attempts: {attempts}). Check the URL, or retry later.") from None
                delay = max(error.retry_after, min(INITIAL_BACKOFF_SECONDS * 2 ** (attempts - 1), MAX_WAIT_SECONDS))
                logger.info("%s; retrying in %.0f s.", cause, delay)
                self._hosts[url].rate_limiter.pause_requests(delay)
            except KbgateError as error:
                raise type(error)(redact_secrets(f"{url} {error}")) from None

    def _read_response(self, request: Request, *, check_robots: bool, accept_2xx: bool = False) -> Response:
        body = io.BytesIO()
        with self._open_response(request, check_robots=check_robots) as response:
            if not (accept_2xx and 200 <= response.status_code < 300):
                self._check_status(response)
            _copy_body(response, body, min(self._policy.max_mb, MAX_PAGE_MB), self._policy.timeout)
        return Response(response.url, response.headers, body.getvalue())

    def _check_status(self, response: requests.Response) -> None:
        if response.status_code != HTTPStatus.OK:
            parse_body = self._policy.parse_error_body
            message = parse_body(response.raw.read(_ERROR_BODY_BYTES, decode_content=True)) if parse_body else ""
            raise make_status_error(response, message, self._policy.default_retry_after)

    @contextmanager
    def _open_response(self, request: Request, *, check_robots: bool) -> Iterator[requests.Response]:
        """Send ``request``, following redirects manually so that the allowlist and robots.txt apply to each."""
        for redirect_count in range(MAX_REDIRECTS + 1):
            if (host := get_host(request.url)) not in self._allowed_hosts:
                hint = f"If you trust it, add hosts = [{host!r}] to the source." if host else "Check the URL."
                subject = f"redirects to {request.url}, which is" if redirect_count else "is"
                raise DisallowedUrlError(f"{subject} not on a host listed in the manifest. {hint}")
            crawl_delay = self._enforce_robots_rules(request.url) if check_robots else 0
            self._hosts[request.url].rate_limiter.wait_for_rate_limit(max(crawl_delay, 1 / self._policy.rate))
            with translate_network_errors(self._policy.timeout), self._send_request(request) as response:
                if not response.is_redirect:
                    yield response
                    return
            request = _build_redirect_request(request, response)
        raise RedirectLimitError(f"redirects more than {MAX_REDIRECTS} times. Check the URL.")

    def _send_request(self, request: Request) -> requests.Response:
        is_trusted = _get_origin(request.url) in self._trusted_origins
        return self._session.request(
            "GET" if request.json is None and request.form is None else "POST",
            request.url,
            params={**request.params, **(self._policy.secret_params if is_trusted else {})},
            headers={**request.headers, **(self._policy.secret_headers if is_trusted else {})},
            json=request.json,
            data=request.form,
            timeout=self._policy.timeout,
            allow_redirects=False,
            stream=True,
        )

    def _enforce_robots_rules(self, url: str) -> float:
        """Raise if robots.txt disallows ``url``; otherwise return its Crawl-delay in seconds."""
        host = self._hosts[url]
        if host.robots_rules is None:
            host.robots_rules = _parse_robots_txt(self._fetch_robots_txt(url))
        if not host.robots_rules.can_fetch(url, _ROBOTS_TOKEN):
            raise DisallowedUrlError(f"is disallowed by {get_host(url)}/robots.txt. Use the site's API or a dump.")
        delay = host.robots_rules.crawl_delay(_ROBOTS_TOKEN) or 0
        if delay > MAX_WAIT_SECONDS:
            raise KbgateError(f"has a Crawl-delay of {delay:.0f} s in robots.txt. Use the site's API or a dump.")
        return delay

    def _fetch_robots_txt(self, url: str) -> str:
        # RFC 9309: a 4xx status or a redirect loop allows everything, and any other failure disallows everything.
        try:
            response = self._read_response(Request(urljoin(url, "/robots.txt")), check_robots=False, accept_2xx=True)
        except RequestRejectedError, RedirectLimitError:
            return ""
        except RetryableError as error:
            raise RetryableError(f"was not fetched, because its robots.txt {error}", error.retry_after) from None
        except KbgateError as error:
            raise KbgateError(f"was not fetched, because its robots.txt {error}") from None
        return response.body.decode("utf-8-sig", "replace")


class _NoRedirectSession(requests.Session):
    def get_redirect_target(self, resp: requests.Response) -> None:
        """Stop requests from reading a redirect's body with no size limit, even with ``allow_redirects=False``."""


def parse_json_response[T: BaseModel](response: Response, schema: type[T]) -> T:
    """Validate the JSON body of ``response`` against ``schema``."""
    try:
        return schema.model_validate_json(response.body)
    except ValidationError as error:
        # The formatter's hint for a missing key does not apply, since the user cannot edit a response.
        cause = format_validation_error(error)[0].removesuffix(" Add it.").rstrip(".")
        excerpt = " ".join(redact_secrets(response.body[:_EXCERPT_BYTES].decode("utf-8", "replace")).split())
        raise KbgateError(
            f"returned an unexpected response ({cause}). The server may be blocking requests or its API may have "
            f"changed; check the URL, or retry later. The body starts with {excerpt[:_EXCERPT_CHARACTERS]!r}."
        ) from None


def _copy_body(response: requests.Response, output: IO[bytes], max_mb: float, timeout: float) -> None:
    """Write the decoded body of ``response`` to the empty stream ``output``, enforcing the size and speed limits."""
    max_bytes = max_mb * 2**20
    size_error = KbgateError(f"returned more than {max_mb:g} MB. If that is expected, increase max_mb in the source.")
    if (response.raw.length_remaining or 0) > max_bytes:
        raise size_error
    start_time = time.monotonic()
    while chunk := response.raw.read1(_CHUNK_BYTES, decode_content=True):
        output.write(chunk)
        if output.tell() > max_bytes:
            raise size_error
        if time.monotonic() - start_time > timeout + output.tell() / _MIN_BYTES_PER_SECOND:
            raise RetryableError(f"sent fewer than {_MIN_BYTES_PER_SECOND} bytes per second")


def _parse_robots_txt(text: str) -> Protego:
    # RFC 9309 matches whole product tokens, whereas Protego would apply a group for "kb" to "kbgate".
    lines = text.splitlines()
    for index, line in enumerate(lines):
        if match := _ROBOTS_GROUP_LINE.match(line):
            lines[index] = f"User-agent: {_ROBOTS_TOKEN if match[1].lower() == _ROBOTS_TOKEN else 'other'}"
    return Protego.parse("\n".join(lines))


def _get_origin(url: str) -> tuple[str, str]:
    return urlsplit(url).scheme, get_host(url)


def _build_redirect_request(request: Request, response: requests.Response) -> Request:
    try:
        # http.client decodes every header as Latin-1, but servers send URLs in UTF-8.
        target = urljoin(request.url, response.headers["Location"].encode("latin-1").decode("utf-8"))
    except ValueError:
        raise KbgateError("redirects with an invalid Location header. Check the URL.") from None
    # A form holds an API's parameters, which would be lost in a GET.
    keeps_form = request.form is not None and response.status_code != HTTPStatus.SEE_OTHER
    if keeps_form or response.status_code in (HTTPStatus.TEMPORARY_REDIRECT, HTTPStatus.PERMANENT_REDIRECT):
        return replace(request, url=target, params={})
    return Request(target, headers=request.headers)
