"""The base class and manifest keys of sources that make HTTP requests."""

import re
from collections.abc import Iterable
from typing import Annotated, ClassVar

from pydantic import AfterValidator, Field

from kbgate.errors import KbgateError
from kbgate.kb_sources.base import FetchContext, NonEmptyStr, Source
from kbgate.kb_sources.http.cache import ResponseCache, remove_expired_caches
from kbgate.kb_sources.http.client import HttpClient, HttpPolicy
from kbgate.kb_sources.http.rate_limit import get_host
from kbgate.kb_sources.http.secrets import read_secret

# Long enough to resume a failed crawl, and short enough that the next daily refresh refetches every page.
CRAWL_CACHE_TTL_SECONDS = 6 * 3600
MAX_TIMEOUT_SECONDS = 3600
_SECRET_PARAMETER = re.compile(r"[?&](api_?key|(?:access_|private_)?token|secret|password)=", re.IGNORECASE)


def validate_url(url: str) -> str:
    """Return ``url``, or raise ``ValueError`` if it is not an HTTP URL that is safe to store."""
    if not get_host(url):
        raise ValueError("must start with http:// or https:// and contain no password; pass secrets with header_env")
    if match := _SECRET_PARAMETER.search(url):
        raise ValueError(
            f'contains a secret, which would be stored; remove it and add query_env = {{ {match[1]} = "VARIABLE" }}'
        )
    return url


Url = Annotated[NonEmptyStr, AfterValidator(validate_url)]


class WebSource(Source):
    """A source that can make HTTP requests."""

    obeys_robots: ClassVar[bool] = True  # False for a documented API, which has its own usage policy

    hosts: list[NonEmptyStr] = Field(default_factory=list)
    rate: float = Field(HttpPolicy.rate, gt=0)
    timeout: float = Field(HttpPolicy.timeout, gt=0, le=MAX_TIMEOUT_SECONDS)
    retries: int = Field(HttpPolicy.retries, ge=0)
    max_mb: float = Field(HttpPolicy.max_mb, gt=0)
    # Each maps a header or query parameter to the environment variable that contains its value.
    header_env: dict[NonEmptyStr, NonEmptyStr] = Field(default_factory=dict)
    query_env: dict[NonEmptyStr, NonEmptyStr] = Field(default_factory=dict)

    def create_client(self, context: FetchContext, urls: Iterable[str]) -> HttpClient:
        """Return a client that is restricted to the hosts of ``urls`` and uses the crawl cache of ``context``."""
        remove_expired_caches(context.crawl_cache_path.parent, CRAWL_CACHE_TTL_SECONDS)
        cache = ResponseCache(context.crawl_cache_path, CRAWL_CACHE_TTL_SECONDS)
        return HttpClient(self.create_policy(context, urls), context.hosts, cache)

    def create_policy(self, context: FetchContext, urls: Iterable[str]) -> HttpPolicy:
        """Return the policy for requests to ``urls``, with secrets read from the environment."""
        if context.contact and not (context.contact.isascii() and context.contact.isprintable()):
            raise KbgateError("contact is sent in an HTTP header. Set it to an email address or URL in ASCII.")
        return HttpPolicy(
            urls=tuple(urls),
            extra_hosts=tuple(self.hosts),
            obeys_robots=self.obeys_robots,
            rate=self.rate,
            timeout=self.timeout,
            retries=self.retries,
            max_mb=self.max_mb,
            contact=context.contact,
            secret_params={name: read_secret(variable) for name, variable in self.query_env.items()},
            secret_headers={name: read_secret(variable) for name, variable in self.header_env.items()},
        )
