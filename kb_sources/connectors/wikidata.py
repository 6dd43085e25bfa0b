"""Wikidata's SPARQL query service."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, StringConstraints, model_validator

from kbgate.errors import KbgateError
from kbgate.kb.facts import Fact
from kbgate.kb_sources.base import FetchContext, NonEmptyStr, OneOrMore, select_aliases, strip_disambiguation
from kbgate.kb_sources.connectors.mediawiki import WikimediaSource
from kbgate.kb_sources.http.client import HttpClient, HttpPolicy
from kbgate.kb_sources.http.errors import NotFoundError, UnavailableError
from kbgate.kb_sources.http.sparql import RdfTerm, SparqlRow, parse_error_body, run_query
from kbgate.kb_sources.web import Url

logger = logging.getLogger(__name__)
ItemId = Annotated[str, StringConstraints(pattern=r"^Q\d+$")]
PropertyId = Annotated[str, StringConstraints(pattern=r"^P\d+$")]
LanguageCode = Annotated[str, StringConstraints(pattern=r"^[a-z]+(-[a-z]+)*$")]

# Wikimedia is replacing the first, Blazegraph, with the second, QLever.
DEFAULT_ENDPOINTS = ("https://query.wikidata.org/sparql", "https://query-next.wikidata.org/sparql")
# Performer, author, director, cast member, and the administrative area that contains a place.
DEFAULT_RELATED_PROPERTIES = ("P175", "P50", "P57", "P161", "P131")
_TRADITIONAL_CHINESE = ("zh-hant", "zh-tw", "zh-hk", "zh-mo")
_CHINESE_LANGUAGES = ("zh-cn", "zh-hans", "zh", "zh-sg", "zh-my", *_TRADITIONAL_CHINESE, "mul")

# Standard SPARQL: no label service or query hint. QLever optimizes LANG(...) IN only on a plain predicate.
_QUERY_TEMPLATE = """\
PREFIX wd: <http://www.wikidata.org/entity/>
PREFIX wdt: <http://www.wikidata.org/prop/direct/>
PREFIX wikibase: <http://wikiba.se/ontology#>
PREFIX rdfs: <http://www.w3.org/2000/01/rdf-schema#>
PREFIX skos: <http://www.w3.org/2004/02/skos/core#>
PREFIX schema: <http://schema.org/>
SELECT * WHERE {{
  {{ SELECT DISTINCT ?item WHERE {{ VALUES ?class {{ {classes} }} ?item {path} ?class . {where} }}
    ORDER BY ?item LIMIT {limit} OFFSET {offset} }}
  {patterns}
}}"""
# These are OPTIONAL, so only the last page can be short.
_NAME_PATTERNS = """OPTIONAL {{ ?item rdfs:label ?name . FILTER(LANG(?name) IN ({languages})) }}
  OPTIONAL {{ ?item skos:altLabel ?alias . FILTER(LANG(?alias) IN ({languages})) }}
  OPTIONAL {{ ?item wikibase:sitelinks ?popularity }}"""
# A separate query, because the join would multiply the rows of labels and aliases by those of related items.
_RELATED_PATTERNS = "?item {path} ?other . ?other rdfs:label ?related . FILTER(LANG(?related) IN ({languages}))"

type _Page = dict[str, list[SparqlRow]]  # rows by item


class WikidataQuery(WikimediaSource):
    """``kind = "wikidata"``: the members of ``classes``, or the rows of a custom ``query``."""

    type: NonEmptyStr
    language: LanguageCode = "zh"
    classes: OneOrMore[ItemId] | None = None
    property: PropertyId = "P31"
    subclasses: bool = False
    where: str = ""
    page_size: int = Field(10_000, ge=1)
    query: NonEmptyStr | None = None
    variable: NonEmptyStr = "name"
    url: Url | None = None
    related: list[PropertyId] = Field(default_factory=lambda: list(DEFAULT_RELATED_PROPERTIES))

    @model_validator(mode="after")
    def _validate_selection(self) -> Self:
        if (self.classes is None) == (self.query is None):
            raise ValueError('set exactly one of classes, such as ["Q7366"], and query')
        return self

    def get_origin(self, base_directory: Path) -> str:
        return self.url or "Wikidata"

    def create_policy(self, context: FetchContext, urls: Iterable[str]) -> HttpPolicy:
        return replace(super().create_policy(context, urls), parse_error_body=parse_error_body)

    def read(self, visit: FetchContext) -> Iterator[Fact]:
        configured_url = self.url or visit.wikidata_url
        urls = (configured_url,) if configured_url else DEFAULT_ENDPOINTS
        unlabeled_count = 0
        with self.create_client(visit, urls) as client:
            for page in self._fetch_with_failover(client, urls, include_related=visit.record_fields):
                facts = list(filter(None, map(self._build_fact, page.values())))
                unlabeled_count += len(page) - len(facts)
                yield from facts
        report_unlabeled_items(self.name, self.language, unlabeled_count)

    def _fetch_with_failover(
        self, client: HttpClient, urls: Sequence[str], *, include_related: bool
    ) -> Iterator[_Page]:
        """Return the pages of the first available endpoint. Engines sort differently, so their pages are not mixed."""
        pages = self._fetch_pages(client, urls[0], include_related=include_related)
        try:
            return chain([next(pages)], pages)
        except (UnavailableError, NotFoundError) as error:
            if len(urls) == 1:
                raise
            logger.warning("%s: using %s, because %s", self.name, urls[1], error)
            return self._fetch_with_failover(client, urls[1:], include_related=include_related)

    def _fetch_pages(self, client: HttpClient, url: str, *, include_related: bool) -> Iterator[_Page]:
        if self.query:
            yield self._group_rows(run_query(client, url, self.query))
            return
        previous_items: set[str] = set()
        for offset in count(0, self.page_size):
            page = self._group_rows(run_query(client, url, self._build_query(_NAME_PATTERNS, offset)))
            if page and page.keys() == previous_items:
                raise KbgateError(f"{url} returned the same page twice. Check that it is a SPARQL endpoint.")
            if page and include_related and self.related:
                related_page = self._group_rows(run_query(client, url, self._build_query(_RELATED_PATTERNS, offset)))
                page = {item: rows + related_page.get(item, []) for item, rows in page.items()}
            yield page
            if len(page) < self.page_size:
                return
            previous_items = set(page)

    def _build_query(self, patterns: str, offset: int) -> str:
        languages = ", ".join(f'"{language}"' for language in get_label_languages(self.language))
        return _QUERY_TEMPLATE.format(
            classes=" ".join(f"wd:{item}" for item in self.classes or ()),
            path=f"wdt:{self.property}" + "/wdt:P279*" * self.subclasses,
            where=self.where,
            limit=self.page_size,
            offset=offset,
            patterns=patterns.format(languages=languages, path="|".join(f"wdt:{key}" for key in self.related)),
        )

    def _group_rows(self, rows: Iterable[SparqlRow]) -> _Page:
        page: _Page = {}
        for row in rows:
            if item := row.get("item") or row.get(self.variable):
                page.setdefault(item.value, []).append(row)
        return page

    def _build_fact(self, rows: list[SparqlRow]) -> Fact | None:
        if not (names := self._sort_labels(row[self.variable] for row in rows if self.variable in row)):
            return None
        aliases = build_item_aliases(names[0], names + sorted(row["alias"].value for row in rows if "alias" in row))
        labels_by_related_item: dict[str, list[RdfTerm]] = {}
        for row in (row for row in rows if "related" in row):
            labels_by_related_item.setdefault(row.get("other", row["related"]).value, []).append(row["related"])
        related = sorted(self._sort_labels(labels)[0] for labels in labels_by_related_item.values())
        item_id = rows[0]["item"].value.rpartition("/entity/")[2] if "item" in rows[0] else None
        counts = [row["popularity"].value for row in rows if "popularity" in row]
        popularity = max((float(value) for value in counts if value.isdecimal()), default=None)
        return Fact(names[0], self.type, aliases, item_id, popularity, select_aliases(names[0], related))

    def _sort_labels(self, labels: Iterable[RdfTerm]) -> list[str]:
        ranks = {language: rank for rank, language in enumerate(get_label_languages(self.language))}
        ranked_labels = {(ranks.get(label.language, len(ranks)), label.value) for label in labels}
        return [value for _, value in sorted(ranked_labels)]


def get_label_languages(language: str) -> tuple[str, ...]:
    """Return label languages by preference. A ``zh`` label may be in either script; ``mul`` applies to any language."""
    fallbacks: tuple[str, ...] = (language.partition("-")[0],)
    if language == "zh":
        return _CHINESE_LANGUAGES
    if language in _TRADITIONAL_CHINESE:
        fallbacks = (*_TRADITIONAL_CHINESE, "zh", *_CHINESE_LANGUAGES)
    elif language.startswith("zh-"):
        fallbacks = _CHINESE_LANGUAGES
    return tuple(dict.fromkeys((language, *fallbacks, "mul")))


def build_item_aliases(name: str, labels: Sequence[str]) -> tuple[str, ...]:
    """Return the ``labels`` other than ``name``, and all of them without a suffix copied from a Wikipedia title."""
    return select_aliases(name, [*labels, *map(strip_disambiguation, labels)])


def report_unlabeled_items(source_name: str, language: str, item_count: int) -> None:
    """Log the number of selected items that were skipped, if there are any."""
    if item_count:
        logger.warning("%s: items skipped with no label in %s: %d.", source_name, language, item_count)
