"""Streaming readers for dumps of CN-DBpedia, OwnThink and isA pairs."""

import csv
import logging
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import ClassVar

from pydantic import Field

from kbgate.errors import KbgateError
from kbgate.files.streams import UNDECODABLE, open_text
from kbgate.kb.facts import Fact
from kbgate.kb_sources.base import FetchContext, NonEmptyStr, OneOrMore, select_aliases, strip_disambiguation
from kbgate.kb_sources.connectors.infobox import NAME_FIELDS, RELATED_FIELDS, extract_infobox_values
from kbgate.kb_sources.documents import Document, FileLocation, FileSource
from kbgate.kb_sources.http.rate_limit import get_host
from kbgate.limits import MAX_ID_LENGTH

logger = logging.getLogger(__name__)


class _DumpSource(FileSource):
    """A dump whose tags or concepts become raw types. If set, ``types`` lists those to keep."""

    types: OneOrMore[NonEmptyStr] | None = None
    encoding: NonEmptyStr | None = "utf-8"

    def read_rows(self, path: Path, split_line: Callable[[str], list[str]], *field_counts: int) -> Iterator[list[str]]:
        """Yield the fields of each line. Published dumps have some malformed lines, which are counted and skipped."""
        valid_count = malformed_count = 0
        with open_text(path, self.encoding) as stream:
            for _, block in stream.iter_blocks():
                lines = list(filter(None, block.split("\n")))
                decodable = [line for line in lines if UNDECODABLE not in line] if UNDECODABLE in block else lines
                rows = [row for row in map(split_line, decodable) if len(row) in field_counts and row[0]]
                valid_count, malformed_count = valid_count + len(rows), malformed_count + len(lines) - len(rows)
                yield from rows
        if malformed_count > valid_count:
            raise KbgateError(
                f"{path}: {malformed_count:,} lines do not have {field_counts[0]} fields of {self.encoding} text. "
                "Check the source's kind and encoding."
            )
        if malformed_count:
            logger.warning("%s: malformed lines skipped: %d.", self.name, malformed_count)


def _get_record_id(entity: str) -> str | None:
    return entity if len(entity) <= MAX_ID_LENGTH else None  # one overlong key must not fail a dump


def _split_tsv_line(line: str) -> list[str]:
    # A CSV reader would misparse names that start with an unmatched quote.
    return line.split("\t")


def _split_csv_line(line: str) -> list[str]:
    # Each line is parsed separately, so that an unclosed quote cannot consume the following lines.
    try:
        return next(csv.reader([line], strict=True)) if '"' in line else line.split(",")
    except csv.Error:
        return line.split(",")


class IsADump(_DumpSource):
    """``kind = "isa"``: tab-separated entity, concept and optional count."""

    min_count: int = Field(0, ge=0)

    def parse(self, path: Path) -> Iterator[Fact]:
        types = frozenset(self.types or ())
        for entity, concept, *count in self.read_rows(path, _split_tsv_line, 2, 3):
            if self.min_count and count and count[0].isdecimal() and float(count[0]) < self.min_count:
                continue
            if (concept := concept.strip()) and (not types or concept in types):
                yield Fact(strip_disambiguation(entity), concept, (), _get_record_id(entity))


class _TripleDump(_DumpSource):
    """Rows of entity, attribute and value, grouped by entity."""

    tag_attribute: ClassVar[str]

    def extract_facts(
        self, rows: Iterable[list[str]], get_mentions: Callable[[str], list[str]] = lambda _entity: []
    ) -> Iterator[Fact]:
        """Yield one fact per entity and tag in ``rows``. ``get_mentions`` returns an entity's additional aliases.

        The ID is the dump's own key: the entity's name with its sense label.
        """
        tag_attribute, types = self.tag_attribute, frozenset(self.types or ())
        stored_fields = NAME_FIELDS | RELATED_FIELDS
        for entity, triples in groupby(rows, itemgetter(0)):
            tags, infobox = [], []
            for _, attribute, value in triples:
                if attribute == tag_attribute:
                    if (tag := value.strip()) and (not types or tag in types):
                        tags.append(tag)
                elif attribute in stored_fields and value != entity:
                    infobox.append((attribute, value))
            if tags:
                name = self.extract_name(entity)
                aliases = get_mentions(entity)
                related: tuple[str, ...] = ()
                if infobox:
                    aliases = extract_infobox_values(infobox, NAME_FIELDS) + aliases
                    related = select_aliases(name, extract_infobox_values(infobox, RELATED_FIELDS))
                distinct_aliases = select_aliases(name, aliases) if aliases else ()
                for tag in tags:
                    yield Fact(name, tag, distinct_aliases, _get_record_id(entity), None, related)

    def extract_name(self, entity: str) -> str:
        return strip_disambiguation(entity)


class OwnThinkDump(_TripleDump):
    """``kind = "ownthink"``: ownthink_v2.csv."""

    tag_attribute = "标签"

    def parse(self, path: Path) -> Iterator[Fact]:
        return self.extract_facts(self.read_rows(path, _split_csv_line, 3))

    def extract_name(self, entity: str) -> str:
        # OwnThink disambiguates with square brackets: 苹果[蔷薇科苹果属果实].
        return (entity.partition("[")[0] if entity.endswith("]") else "") or strip_disambiguation(entity)


class CnDbpediaDump(_TripleDump):
    """``kind = "cndbpedia"``: baike_triples.txt, and optionally m2e.txt as ``mentions``."""

    tag_attribute = "BaiduTAG"

    mentions: NonEmptyStr | None = None

    def list_locations(self, context: FetchContext) -> list[FileLocation]:
        if self.mentions is None:
            return super().list_locations(context)
        url_or_path = self.mentions if get_host(self.mentions) else str(context.base_directory / self.mentions)
        return [*super().list_locations(context), FileLocation(url_or_path, url_or_path)]

    def parse(self, path: Path) -> Iterator[Fact]:
        return self.extract_facts(self.read_rows(path, _split_tsv_line, 3))

    def read_documents(self, documents: list[Document], context: FetchContext) -> Iterator[Fact]:
        if self.mentions is None:
            yield from super().read_documents(documents, context)
            return
        *dumps, mentions = documents
        # The join runs in SQLite on disk, so that memory use is independent of the number of mentions.
        with closing(sqlite3.connect(context.temporary_directory / "mentions.sqlite")) as index:
            index.execute("CREATE TABLE mentions (mention TEXT, entity TEXT)")
            index.executemany("INSERT INTO mentions VALUES (?, ?)", self.read_rows(mentions.path, _split_tsv_line, 2))
            index.execute("CREATE INDEX by_entity ON mentions (entity, mention)")

            def get_mentions(entity: str) -> list[str]:
                return [row[0] for row in index.execute("SELECT mention FROM mentions WHERE entity = ?", (entity,))]

            for dump in dumps:
                yield from self.extract_facts(self.read_rows(dump.path, _split_tsv_line, 3), get_mentions)
