"""The titles in a category of a MediaWiki site, and the base class for sources that use Wikimedia APIs."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import batched
from pathlib import Path

from pydantic import BaseModel, Field

from kbgate.errors import KbgateError
from kbgate.kb.facts import Fact
from kbgate.kb_sources.base import FetchContext, NonEmptyStr, OneOrMore, select_aliases, strip_disambiguation
from kbgate.kb_sources.http.client import HttpClient, HttpPolicy, Request, Response, parse_json_response
from kbgate.kb_sources.http.errors import RetryableError, parse_retry_after
from kbgate.kb_sources.web import MAX_TIMEOUT_SECONDS, Url, WebSource

MAX_LAG_SECONDS = 5
DEFAULT_RETRY_AFTER_SECONDS = 60
TITLES_PER_REQUEST = 50
MEMBERS_PER_REQUEST = 500
_ARTICLE_NAMESPACE, _CATEGORY_NAMESPACE = 0, 14
_TRANSIENT_ERROR_PREFIXES = ("maxlag", "ratelimited", "readonly", "internal_api_error")

logger = logging.getLogger(__name__)

type _QueryParams = dict[str, str | int]


class _WikiPage(BaseModel):
    title: str = ""  # absent for some invalid titles
    pageid: int | None = None
    ns: int = _ARTICLE_NAMESPACE
    varianttitles: dict[str, str] = {}


class _WikiQueryResult(BaseModel):
    categorymembers: list[_WikiPage] | None = None
    pages: list[_WikiPage] | None = None
    interwiki: list[_WikiPage] | None = None  # the only result for a title such as wikt:name


class _WikiErrorDetails(BaseModel):
    code: str
    info: str = ""


class _WikiResponse(BaseModel):
    query: _WikiQueryResult = _WikiQueryResult()
    continuation: _QueryParams = Field({}, alias="continue")
    error: _WikiErrorDetails | None = None


class WikimediaSource(WebSource):
    """Follows Wikimedia's API policy: a contact, under 200 requests per minute, and a 60 s pause after HTTP 429."""

    obeys_robots = False

    rate: float = Field(2.0, gt=0)
    timeout: float = Field(70.0, gt=0, le=MAX_TIMEOUT_SECONDS)  # the query service's own timeout is 60 seconds

    def create_policy(self, context: FetchContext, urls: Iterable[str]) -> HttpPolicy:
        if not context.contact:
            raise KbgateError(
                "Wikimedia requires contact details in the User-Agent header. Set KBGATE_CONTACT, "
                "or contact at the top of the manifest, to your email address or URL."
            )
        return replace(super().create_policy(context, urls), default_retry_after=DEFAULT_RETRY_AFTER_SECONDS)


class MediaWikiCategory(WikimediaSource):
    """``kind = "mediawiki"``: the articles in ``category`` and in its subcategories down to ``depth``."""

    url: Url
    category: OneOrMore[NonEmptyStr]
    type: NonEmptyStr
    depth: int = Field(0, ge=0)
    variant: NonEmptyStr | None = None

    def get_origin(self, base_directory: Path) -> str:
        return self.url

    def read(self, visit: FetchContext) -> Iterator[Fact]:
        with self.create_client(visit, [self.url]) as client:
            page_ids = {page.title: page.pageid for page in self._fetch_articles(client)}
            variant_titles = self._fetch_variant_titles(client, page_ids, self.variant.lower()) if self.variant else {}
        for title, page_id in page_ids.items():
            name = strip_disambiguation(variant_titles.get(title, title))
            aliases = select_aliases(name, [strip_disambiguation(title)])
            yield Fact(name, self.type, aliases, str(page_id) if page_id else None)

    def _fetch_articles(self, client: HttpClient) -> Iterator[_WikiPage]:
        roots = [self._resolve_category(client, name) for name in self.category]
        seen_categories = set(roots)
        queue = deque((root, 0) for root in roots)
        while queue:
            category, depth = queue.popleft()
            members = list(self._fetch_members(client, category))
            if not members and depth == 0:
                raise KbgateError(f"{category} is empty or does not exist at {self.url}. Check its spelling.")
            for page in members:
                if page.ns == _ARTICLE_NAMESPACE:
                    yield page
                elif page.ns == _CATEGORY_NAMESPACE and depth < self.depth and page.title not in seen_categories:
                    seen_categories.add(page.title)
                    queue.append((page.title, depth + 1))

    def _fetch_members(self, client: HttpClient, category: str) -> Iterator[_WikiPage]:
        params: _QueryParams = {"list": "categorymembers", "cmtitle": category, "cmlimit": MEMBERS_PER_REQUEST}
        continuations: list[_QueryParams] = [{}]
        while True:
            result = self._call_api(client, params | continuations[-1])
            yield from result.query.categorymembers or ()
            if not result.continuation:
                return
            if result.continuation in continuations:
                raise KbgateError(f"{self.url} returned the same page of {category} twice. Check the URL.")
            continuations.append(result.continuation)

    def _resolve_category(self, client: HttpClient, name: str) -> str:
        """Return the title of the category ``name``, which may have a local prefix or be in another script variant."""
        prefixed_title = f"Category:{name.removeprefix('Category:')}"
        # Only the wiki knows whether the text before a colon is its name for the category namespace.
        candidates = [name] if ":" in name and name != prefixed_title else []
        for title in candidates + ([prefixed_title] if self.variant else []):
            for page in self._call_api(client, {"titles": title, "converttitles": 1}).query.pages or ():
                if page.ns == _CATEGORY_NAMESPACE:
                    return page.title
        return prefixed_title

    def _fetch_variant_titles(self, client: HttpClient, titles: Iterable[str], variant: str) -> dict[str, str]:
        # The API's variant parameter converts page text, but not the titles in a list.
        variant_titles: dict[str, str] = {}
        for batch in batched(titles, TITLES_PER_REQUEST):
            params: _QueryParams = {"prop": "info", "inprop": "varianttitles", "titles": "|".join(batch)}
            pages = self._call_api(client, params, use_post=True).query.pages or ()  # too long for a URL
            variant_titles |= {page.title: title for page in pages if (title := page.varianttitles.get(variant))}
        if not variant_titles:
            logger.warning("%s: the wiki converts no title to variant %r. Check its spelling.", self.name, variant)
        return variant_titles

    def _call_api(self, client: HttpClient, params: _QueryParams, *, use_post: bool = False) -> _WikiResponse:
        params = {"action": "query", "format": "json", "formatversion": 2, "maxlag": MAX_LAG_SECONDS, **params}
        request = Request(self.url, form=params) if use_post else Request(self.url, params)
        return client.fetch_result(request, _WikiResponse, _parse_response)


def _parse_response(response: Response) -> _WikiResponse:
    result = parse_json_response(response, _WikiResponse)
    if result.error and result.error.code.startswith(_TRANSIENT_ERROR_PREFIXES):
        retry_after = parse_retry_after(response.headers) or MAX_LAG_SECONDS
        raise RetryableError(f"returned error {result.error.code}", retry_after)
    if result.error:
        raise KbgateError(f"returned error {result.error.code}: {result.error.info} Check the source's settings.")
    if result.query == _WikiQueryResult():
        raise KbgateError("returned no page list. Set url to the wiki's api.php.")
    return result
