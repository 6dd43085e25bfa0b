"""Baidu Baike: saved or fetched entry pages in the old or current layout, and the conversion of entries to facts."""

import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from lxml import etree
from lxml.html import HtmlElement
from pydantic import AliasPath, BaseModel, Field, ValidationError

from kbgate.errors import KbgateError
from kbgate.kb.facts import Fact
from kbgate.kb_sources.base import FetchContext, ManifestTable, NonEmptyStr, select_aliases
from kbgate.kb_sources.connectors.infobox import NAME_FIELDS, RELATED_FIELDS, extract_infobox_values
from kbgate.kb_sources.documents import Document, FileSource
from kbgate.kb_sources.http.client import Request, Response
from kbgate.kb_sources.http.html import HtmlEncoding, decode_html, extract_text, parse_html
from kbgate.kb_sources.http.secrets import redact_secrets

MAX_TABLE_COLUMNS = 100
DEFAULT_RATE = 0.5
_MAX_SPAN_DIGITS = 6
_MISSING_ENTRY_NOTICE = "百度百科尚未收录"
_OLD_TITLE_SELECTOR = "dd.lemmaWgt-lemmaTitle-title"
_PAGE_DATA_ASSIGNMENT = re.compile(r"window\.PAGE_DATA\s*=\s*")
_TRAILING_NOTE = re.compile(r"(?<=\S)\s*（[^（）]*）$")

logger = logging.getLogger(__name__)


class BaikeEntry(BaseModel):
    """The names in an entry, as cached: no editor data is kept. ``title`` is empty if the entry does not exist."""

    title: str = ""
    aliases: tuple[str, ...] = ()
    id: int | None = None
    related: tuple[str, ...] = ()
    senses: tuple[str, ...] = ()  # the labels of this entry
    homonyms: tuple[tuple[str, int | None], ...] = ()  # the sense label and ID of other entries with this title
    tags: tuple[str, ...] = ()
    columns: tuple[tuple[str, ...], ...] = ()  # each column of each table, header first


class _PageDataItem(BaseModel):
    name: str = ""
    from_title: str = Field("", alias="fromTitle")
    sense: str = Field("", alias="lemmaDesc")
    id: int | None = Field(None, alias="lemmaId")


class _PageData(BaseModel):
    id: int | None = Field(default=None, alias="lemmaId")
    redirects: list[_PageDataItem] | None = Field(default=None, validation_alias=AliasPath("extData", "redirectFrom"))
    classes: list[_PageDataItem] | None = Field(default=None, validation_alias=AliasPath("extData", "classify"))
    topics: list[_PageDataItem] | None = Field(default=None, validation_alias=AliasPath("extData", "kpdClassify"))
    senses: list[_PageDataItem] | None = Field(default=None, validation_alias=AliasPath("navigation", "lemmas"))


class EntryTypeRules(ManifestTable):
    """An entry's types are ``type``, or else its tags, plus those of ``senses`` that match one of its sense labels."""

    type: NonEmptyStr | None = None
    senses: dict[re.Pattern[str], NonEmptyStr] = Field(default_factory=dict)
    columns: dict[NonEmptyStr, NonEmptyStr] = Field(default_factory=dict)

    def extract_facts(self, entry: BaikeEntry, origin: str) -> Iterator[Fact]:
        if not entry.title:
            logger.warning("Baike has no entry for %s.", origin)
            return
        own_types = dict.fromkeys([*([self.type] if self.type else entry.tags), *self._match_senses(entry.senses)])
        for type_ in own_types:
            yield Fact(entry.title, type_, entry.aliases, _format_id(entry.id), related=entry.related)
        for label, homonym_id in entry.homonyms:
            for type_ in self._match_senses([label]):
                if type_ not in own_types or homonym_id not in (None, entry.id):
                    yield Fact(entry.title, type_, entry.aliases, _format_id(homonym_id))
        for header, *cells in entry.columns:
            for header_prefix, type_ in self.columns.items():
                if "".join(header.split()).startswith(header_prefix):
                    names = (_TRAILING_NOTE.sub("", cell).strip("《》-— ") for cell in cells if cell != header)
                    yield from (Fact(name, type_, related=[entry.title]) for name in names if name)

    def _match_senses(self, labels: Sequence[str]) -> list[str]:
        return [type_ for pattern, type_ in self.senses.items() if any(map(pattern.search, labels))]


class BaikePages(EntryTypeRules, FileSource):
    """``kind = "baike"``: entry pages saved at ``path`` or fetched from ``url``."""

    encoding: HtmlEncoding | None = None
    rate: float = Field(DEFAULT_RATE, gt=0)

    def read(self, visit: FetchContext) -> Iterable[Fact] | None:
        return self._fetch_facts(visit, self.url) if self.url else super().read(visit)

    def validate_document(self, document: Document) -> None:
        """Accept HTML, which is this source's format. ``parse`` detects block pages."""

    def read_documents(self, documents: list[Document], context: FetchContext) -> Iterator[Fact]:
        # An entry with no facts is valid: it may have no tags, or no table that matches ``columns``.
        for document in documents:
            yield from self.parse(document.path)

    def parse(self, path: Path) -> Iterator[Fact]:
        try:
            entry = _parse_entry(decode_html(path.read_bytes(), path.absolute().as_uri(), self.encoding)[1])
        except KbgateError as error:
            raise KbgateError(f"{path} {error}") from None
        return self.extract_facts(entry, str(path))

    def _fetch_facts(self, context: FetchContext, urls: list[str]) -> Iterator[Fact]:
        with self.create_client(context, urls) as client:
            for url in urls:
                yield from self.extract_facts(client.fetch_result(Request(url), BaikeEntry, self._parse_page), url)

    def _parse_page(self, response: Response) -> BaikeEntry:
        if urlsplit(response.url).path == "/error.html":
            return BaikeEntry()
        url, content_type = redact_secrets(response.url), response.headers.get("Content-Type")
        return _parse_entry(decode_html(response.body, url, self.encoding, content_type)[1])


def _parse_entry(html: str) -> BaikeEntry:
    """Parse ``html``. A page that is neither an entry nor a missing-entry notice is an error."""
    page = parse_html(html)
    etree.strip_elements(page, "sup", with_tail=False)
    for citation in page.cssselect("a.sup-anchor"):
        citation.drop_tree()
    titles = _select_texts(page, f"{_OLD_TITLE_SELECTOR} h1, h1.J-lemma-title")
    if not titles:
        if _MISSING_ENTRY_NOTICE in html:
            return BaikeEntry()
        raise KbgateError("is not a Baike entry; it may be a block page. Save the entry's page from a browser.")
    page_data = _parse_page_data(html)
    infobox = [
        (extract_text(field), extract_text(value))
        for field in page.cssselect("div.basic-info dt, div.J-basic-info dt")
        if (value := field.getnext()) is not None
    ]
    aliases = extract_infobox_values(infobox, NAME_FIELDS) + [item.from_title for item in page_data.redirects or ()]
    labels = _select_labels(page, f"{_OLD_TITLE_SELECTOR} h2, #lemmaDesc, ul.polysemantList-wrapper li span.selected")
    homonyms: list[tuple[str, int | None]] = [(item.sense, item.id) for item in page_data.senses or ()]
    homonyms += [(label, None) for label in _select_labels(page, "ul.polysemantList-wrapper li")]
    classes = [item.name for item in (page_data.classes or []) + (page_data.topics or []) if item.name != "其他"]
    tables = page.cssselect("table[log-set-param=table_view], [data-module-type=table] table")
    return BaikeEntry(
        title=titles[0],
        aliases=select_aliases(titles[0], aliases),
        id=page_data.id,
        related=select_aliases(titles[0], extract_infobox_values(infobox, RELATED_FIELDS)),
        senses=labels,
        homonyms=tuple(homonyms),
        tags=select_aliases("", _select_texts(page, "#open-tag-item span.taglist") + classes),
        columns=tuple(column for table in tables for column in _extract_columns(table)),
    )


def _select_texts(page: HtmlElement, selector: str) -> list[str]:
    return list(filter(None, map(extract_text, page.cssselect(selector))))


def _select_labels(page: HtmlElement, selector: str) -> tuple[str, ...]:
    return select_aliases("", [label.strip("▪（） ") for label in _select_texts(page, selector)])


def _format_id(lemma_id: int | None) -> str | None:
    return str(lemma_id) if lemma_id else None


def _parse_page_data(html: str) -> _PageData:
    if not (assignment := _PAGE_DATA_ASSIGNMENT.search(html)):
        return _PageData()
    try:
        return _PageData.model_validate(json.JSONDecoder().raw_decode(html, assignment.end())[0])
    except json.JSONDecodeError, ValidationError, RecursionError:
        raise KbgateError("has PAGE_DATA that is truncated or in an unknown format. Save the page again.") from None


def _extract_columns(table: HtmlElement) -> Iterator[tuple[str, ...]]:
    """Return the columns of ``table``. A cell with a colspan belongs to its first column; caption rows are skipped."""
    columns: dict[int, list[str]] = {}
    next_free_row: dict[int, int] = {}  # by column index; accounts for rowspan
    for row_index, row in enumerate(table.xpath("tr | */tr")):
        column_index = 0
        cells = row.xpath("th | td")
        for cell in cells:
            while next_free_row.get(column_index, 0) > row_index:
                column_index += 1
            width, height = min(_get_span(cell, "colspan"), MAX_TABLE_COLUMNS), _get_span(cell, "rowspan")
            if width == 1 or len(cells) > 1:
                columns.setdefault(column_index, []).append(extract_text(cell))
            next_free_row |= dict.fromkeys(range(column_index, column_index + width), row_index + height)
            column_index += width
    return map(tuple, columns.values())


def _get_span(cell: HtmlElement, attribute: str) -> int:
    value = cell.get(attribute, "")[:_MAX_SPAN_DIGITS]
    return max(1, int(value)) if value.isdecimal() else 1
