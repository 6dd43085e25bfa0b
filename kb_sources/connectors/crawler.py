"""A web crawler that extracts names with CSS selectors and follows links and pagination."""

import logging
import re
from collections import Counter, deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urldefrag, urljoin

from lxml.html import HtmlElement
from pydantic import BaseModel, Field
from w3lib.url import safe_url_string

from kbgate.errors import KbgateError
from kbgate.kb.facts import Fact
from kbgate.kb_sources.base import FetchContext, NonEmptyStr, OneOrMore
from kbgate.kb_sources.http.client import HttpClient, Request, Response
from kbgate.kb_sources.http.errors import DisallowedUrlError, NotFoundError, RequestRejectedError
from kbgate.kb_sources.http.html import CssSelector, HtmlEncoding, decode_html, extract_text, parse_html
from kbgate.kb_sources.http.rate_limit import get_host
from kbgate.kb_sources.http.secrets import redact_secrets
from kbgate.kb_sources.web import Url, WebSource
from kbgate.progress import track_task

MAX_CONSECUTIVE_REJECTIONS = 50  # more indicate a ban, so the crawl stops sending requests
_HTML_MEDIA_TYPE = re.compile(r"\s*(?:text/|application/(?:xhtml\+)?xml)", re.IGNORECASE)

logger = logging.getLogger(__name__)


class _NotHtmlError(KbgateError):
    """The response is a document of another media type."""


_SKIP_REASONS: dict[type[KbgateError], str] = {
    NotFoundError: "not found",
    DisallowedUrlError: "disallowed by hosts or robots.txt",
    RequestRejectedError: "rejected by the server",
    _NotHtmlError: "not HTML",
}


class _SkippedLinks:
    """Counts of the followed links that gave no page, by error class."""

    def __init__(self) -> None:
        self._counts: Counter[type[KbgateError]] = Counter()
        self._last_failure: KbgateError | None = None
        self.consecutive_rejections = 0

    def add_error(self, error: KbgateError) -> None:
        self._counts[type(error)] += 1
        self.consecutive_rejections += type(error) is RequestRejectedError
        if type(error) in (RequestRejectedError, _NotHtmlError):
            self._last_failure = error
        if self.consecutive_rejections >= MAX_CONSECUTIVE_REJECTIONS:
            raise KbgateError(f"The server rejected {self.consecutive_rejections} links in a row. The last: {error}")

    def report_counts(self, source_name: str, page_count: int) -> None:
        """Log the counts, or raise if rejected and non-HTML links outnumber the ``page_count`` pages that were read."""
        if (failure_count := self._counts[RequestRejectedError] + self._counts[_NotHtmlError]) > page_count:
            raise KbgateError(
                f"{failure_count:,} followed links were rejected or are not HTML, and only {page_count:,} pages were "
                f"read. Restrict follow, or check the last failure: {self._last_failure}"
            )
        for error_class, count in self._counts.items():
            logger.warning("%s: links skipped as %s: %d.", source_name, _SKIP_REASONS[error_class], count)


class _CrawledPage(BaseModel):
    names: list[str]
    next_pages: list[str]
    links: list[str]


class _CrawlRequest(NamedTuple):
    url: str
    depth: int
    required: bool  # a missing start or next page would truncate the list, whereas a broken link is only skipped


class Crawler(WebSource):
    """``kind = "html"``: the elements that match ``select``, in a breadth-first crawl from ``url``."""

    url: OneOrMore[Url]
    type: NonEmptyStr
    select: CssSelector
    attribute: NonEmptyStr | None = None
    next: CssSelector | None = None
    follow: CssSelector | None = None
    depth: int = Field(1, ge=1)
    empty: CssSelector | None = None  # matches a valid page that has no names
    max_pages: int = Field(10_000, ge=1)
    encoding: HtmlEncoding | None = None

    def get_origin(self, base_directory: Path) -> str:
        return ", ".join(self.url)

    def read(self, visit: FetchContext) -> Iterator[Fact]:
        with self.create_client(visit, self.url) as client, track_task(f"Crawling {self.name}") as advance:
            for page in self._crawl_pages(client):
                yield from (Fact(name, self.type) for name in page.names)
                advance(1)

    def _crawl_pages(self, client: HttpClient) -> Iterator[_CrawledPage]:
        seen_urls = set(map(safe_url_string, self.url))
        queue = deque(_CrawlRequest(url, 0, required=True) for url in dict.fromkeys(self.url))
        skipped_links = _SkippedLinks()
        page_count = 0
        while queue:
            url, depth, required = queue.popleft()
            try:
                page = client.fetch_result(Request(url), _CrawledPage, partial(self._parse_page, depth=depth))
            except tuple(_SKIP_REASONS) as error:
                if required:
                    raise
                skipped_links.add_error(error)
                continue
            skipped_links.consecutive_rejections = 0
            if (page_count := page_count + 1) > self.max_pages:
                raise KbgateError(f"The crawl exceeds max_pages ({self.max_pages:,}). Increase it, or restrict follow.")
            yield page
            requests = [_CrawlRequest(link, depth, required=True) for link in page.next_pages]
            for request in requests + [_CrawlRequest(link, depth + 1, required=False) for link in page.links]:
                if request.url not in seen_urls:
                    seen_urls.add(request.url)
                    queue.append(request)
        skipped_links.report_counts(self.name, page_count)

    def _parse_page(self, response: Response, depth: int) -> _CrawledPage:
        content_type = response.headers.get("Content-Type")
        if not _HTML_MEDIA_TYPE.match(content_type or "text/html") or response.body.startswith(b"%PDF-"):
            raise _NotHtmlError(f"is not an HTML page (Content-Type: {content_type}). Check the URL.")
        encoding, html = decode_html(response.body, redact_secrets(response.url), self.encoding, content_type)
        tree = parse_html(html)
        values = [
            element.get(self.attribute, "").strip() if self.attribute else extract_text(element)
            for element in tree.cssselect(self.select)
        ]
        names = list(filter(None, values))
        if undecodable := next((name for name in names if "\ufffd" in name), None):
            raise KbgateError(f"does not match its declared encoding: got {undecodable!r}. Set encoding in the source.")
        links = _extract_links(tree, self.follow, response.url, encoding) if depth < self.depth else []
        if not names and not links and not (self.empty and tree.cssselect(self.empty)):
            raise KbgateError(
                f"has no match for select = {self.select!r}. It may be a block page, or its layout may have changed. "
                "Check the page, then correct select, or set empty to a selector that matches a page with no names."
            )
        next_pages = _extract_links(tree, self.next, response.url, encoding)
        return _CrawledPage(names=names, next_pages=next_pages, links=links)


def _extract_links(tree: HtmlElement, selector: str | None, page_url: str, encoding: str) -> list[str]:
    """Return the absolute HTTP URLs of the links that match ``selector`` or are inside a matching element."""
    if selector is None:
        return []
    base_urls = (_resolve_url(page_url, element.attrib["href"], encoding) for element in tree.cssselect("base[href]"))
    base_url = next(base_urls, "") or page_url
    anchors = [anchor for element in tree.cssselect(selector) for anchor in element.cssselect("[href]")]
    return [url for anchor in anchors if get_host(url := _resolve_url(base_url, anchor.attrib["href"], encoding))]


def _resolve_url(base_url: str, href: str, encoding: str) -> str:
    """Resolve ``href`` as a browser does, which encodes the query in the document's ``encoding``."""
    try:
        return safe_url_string(urldefrag(urljoin(base_url, href.strip())).url, encoding)
    except ValueError:
        return ""
