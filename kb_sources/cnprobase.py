"""A mention provider for a CN-Probase service: links entities, fetches their concepts and maps those to domains."""

import logging
import math
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, Self

from filelock import FileLock
from pydantic import BaseModel

from kbgate.errors import KbgateError
from kbgate.kb_sources.http.cache import ResponseCache, get_cache_path
from kbgate.kb_sources.http.client import HttpClient, HttpPolicy, Request, Response, parse_json_response
from kbgate.kb_sources.http.rate_limit import HostPool, get_host
from kbgate.kb_sources.http.secrets import read_secret
from kbgate.kb_sources.manifest import load_manifest
from kbgate.linking.mentions import Mention
from kbgate.progress import track_task

OFFLINE_PREFIX = "offline:"
KEY_VARIABLE = "KBGATE_CNPROBASE_KEY"
RATE_VARIABLE = "KBGATE_CNPROBASE_RATE"
DEFAULT_RATE = 5.0
CACHE_TTL_SECONDS = 30 * 86400
# The text is percent-encoded in the URL at 9 bytes per Chinese character, and servers reject URLs over 4 KB.
MAX_QUERY_CHARACTERS = 400
# The service's offsets may be code points or UTF-16 units. Replacing these characters makes the two agree.
_NON_BMP_OR_SURROGATE = re.compile("[\ud800-\udfff\U00010000-\U0010ffff]")

logger = logging.getLogger(__name__)


class _SegmentResponse(BaseModel):
    status: Literal["ok"] = "ok"
    entities: list[tuple[tuple[int, int], str]]


class _ConceptResponse(BaseModel):
    status: Literal["ok"]
    ret: list[tuple[str, float]]


class CnProbase:
    """A ``MentionProvider`` whose response cache and rate limit are shared by all threads and processes."""

    name = "cnprobase"

    def __init__(self, url: str, *, offline: bool = False, rate: float = DEFAULT_RATE) -> None:
        if not get_host(url) or "?" in url:
            raise KbgateError(
                "--cnprobase takes the service's base URL, such as http://HOST, or offline:http://HOST "
                f"to use only its cache. Put the API key in {KEY_VARIABLE}, not in the URL."
            )
        self.url = url.rstrip("/").removesuffix("/api")
        self._offline = offline
        self._cache = ResponseCache(get_cache_path(self.name, self.url), math.inf if offline else CACHE_TTL_SECONDS)
        secret_params = {"apikey": read_secret(KEY_VARIABLE)} if os.environ.get(KEY_VARIABLE) else {}
        policy = HttpPolicy((self.url,), rate=rate, timeout=10, retries=2, secret_params=secret_params)
        self._client = HttpClient(policy, HostPool(self._cache.path.with_suffix(".latest")), self._cache)
        self._domains_by_concept: dict[str, set[str]] = {}
        for redirect in load_manifest(self.name).redirects:
            self._domains_by_concept.setdefault(redirect.type, set()).add(redirect.domain)
        if offline:
            logger.info("CN-Probase is offline: responses come from %s and no requests are sent.", self._cache.path)
        else:
            logger.info("Utterances are sent to %s, and its responses are cached in %s.", self.url, self._cache.path)

    @classmethod
    def from_url(cls, url: str) -> Self:
        """Create a provider from ``url``, a ``--cnprobase`` value, and the rate in ``KBGATE_CNPROBASE_RATE``."""
        rate = os.environ.get(RATE_VARIABLE) or str(DEFAULT_RATE)
        if not re.fullmatch(r"\d*\.?\d+", rate) or not float(rate):
            raise KbgateError(f"{RATE_VARIABLE} must be a positive number of requests per second, got {rate!r}.")
        return cls(url.removeprefix(OFFLINE_PREFIX), offline=url.startswith(OFFLINE_PREFIX), rate=float(rate))

    def link_many(self, texts: Sequence[str]) -> list[list[Mention]]:
        """Return the mentions in each of ``texts``. An entity with no concepts has no type and is skipped."""
        distinct_texts = dict.fromkeys(texts)
        mentions_by_text = {}
        with track_task("Querying CN-Probase", len(distinct_texts)) as advance:
            for text in distinct_texts:
                mentions_by_text[text] = self._link_text(text)
                advance(1)
        return [list(mentions_by_text[text]) for text in texts]

    def _link_text(self, text: str) -> list[Mention]:
        mentions = []
        for (start, end), entities in sorted(self._fetch_entities(text).items()):
            names = tuple(sorted(entities))
            # One mention per concept, merged later by the linker, so that a user's redirect overrides one concept only.
            for concept in sorted({concept for entity in entities for concept in self._fetch_concepts(entity)}):
                domains = tuple(sorted(self._domains_by_concept.get(concept, ())))
                mentions.append(Mention(start, end, text[start:end], (concept,), domains, 1.0, names, (self.name,)))
        return mentions

    def _fetch_entities(self, text: str) -> dict[tuple[int, int], set[str]]:
        entities_by_span: dict[tuple[int, int], set[str]] = {}
        for offset in range(0, len(text), MAX_QUERY_CHARACTERS):
            query = _NON_BMP_OR_SURROGATE.sub("\ufffd", text[offset : offset + MAX_QUERY_CHARACTERS])
            if query.isspace():
                continue
            request = Request(f"{self.url}/api/entitylinking/cutsegment", {"q": query})
            result = self._call_api(request, _SegmentResponse, partial(_parse_segments, query_length=len(query)))
            for (start, end), entity in result.entities:
                entities_by_span.setdefault((offset + start, offset + end), set()).add(entity)
        return entities_by_span

    def _fetch_concepts(self, entity: str) -> list[str]:
        request = Request(f"{self.url}/api/cnprobase/concept", {"q": entity})
        return [concept for concept, _ in self._call_api(request, _ConceptResponse).ret]

    def _call_api[T: BaseModel](
        self, request: Request, schema: type[T], parse: Callable[[Response], T] | None = None
    ) -> T:
        if (cached := self._client.get_cached_result(request, schema)) is not None:
            return cached
        if self._offline:
            raise KbgateError(
                f"The CN-Probase cache {self._cache.path} has no response for {request.params['q']!r}. "
                f"Run the same texts once with --cnprobase {self.url} to populate it."
            )
        self._cache.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # fetch_result checks the cache again, in case the previous lock holder made the same request.
        with FileLock(self._cache.path.with_suffix(".lock")):
            return self._client.fetch_result(request, schema, parse)


def _parse_segments(response: Response, query_length: int) -> _SegmentResponse:
    result = parse_json_response(response, _SegmentResponse)
    for (start, end), _ in result.entities:
        if not 0 <= start < end <= query_length:
            raise KbgateError(f"returned span [{start}, {end}) for a text of length {query_length}. Check the service.")
    return result
