"""Wikidata's JSON dump."""

import logging
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import orjson
from pydantic import Field

from kbgate.errors import KbgateError
from kbgate.files.streams import open_text
from kbgate.kb.facts import Fact
from kbgate.kb_sources.base import FetchContext, NonEmptyStr, OneOrMore, select_aliases
from kbgate.kb_sources.connectors.wikidata import (
    DEFAULT_RELATED_PROPERTIES,
    ItemId,
    LanguageCode,
    PropertyId,
    build_item_aliases,
    get_label_languages,
    report_unlabeled_items,
)
from kbgate.kb_sources.documents import Document, FileSource

logger = logging.getLogger(__name__)


class WikidataDump(FileSource):
    """``kind = "wikidata-dump"``: one entity per line. ``types`` maps class IDs to types; by default the ID is used."""

    language: LanguageCode = "zh"
    types: dict[ItemId, NonEmptyStr] | None = None
    # Instance of, occupation, and form of creative work.
    properties: OneOrMore[PropertyId] = Field(default_factory=lambda: ["P31", "P106", "P7937"])
    encoding: NonEmptyStr | None = "utf-8"
    related: list[PropertyId] = Field(default_factory=lambda: list(DEFAULT_RELATED_PROPERTIES))

    def read_documents(self, documents: list[Document], context: FetchContext) -> Iterator[Fact]:
        if not (context.record_fields and self.related):
            yield from super().read_documents(documents, context)
            return
        items = (item for document in documents for item in self._read_items(document.path, document.origin))
        # A related item may come later in the dump. The join runs on disk, so that memory use is constant.
        with closing(sqlite3.connect(context.temporary_directory / "labels.sqlite")) as index:
            index.execute("CREATE TABLE labels (id TEXT PRIMARY KEY, label TEXT) WITHOUT ROWID")
            index.execute("CREATE TABLE pending (fields BLOB)")
            for item_id, label, facts in items:
                index.execute("INSERT OR IGNORE INTO labels VALUES (?, ?)", (item_id, label))
                for fact in facts:
                    if fact.related:
                        index.execute("INSERT INTO pending VALUES (?)", (orjson.dumps(tuple(fact)),))
                    else:
                        yield fact
            label_query = "SELECT label FROM labels WHERE id = ?"
            for (fields,) in index.execute("SELECT fields FROM pending"):
                fact = Fact(*orjson.loads(fields))
                rows = [index.execute(label_query, (item_id,)).fetchone() for item_id in fact.related]
                yield fact._replace(related=select_aliases(fact.name, [row[0] for row in rows if row]))

    def parse(self, path: Path) -> Iterator[Fact]:
        return (fact._replace(related=()) for _, _, facts in self._read_items(path, str(path)) for fact in facts)

    def _read_items(self, path: Path, origin: str) -> Iterator[tuple[str | None, str, list[Fact]]]:
        """Yield the ID, label and facts of each labeled item. ``Fact.related`` holds item IDs."""
        unlabeled_count, has_facts = 0, False
        is_array_open = False
        with open_text(path, self.encoding) as stream:
            for line_number, line in enumerate(stream, 1):
                record = line.strip().removesuffix(",")
                if record in ("[", "]"):
                    is_array_open = record == "["
                elif record:
                    try:
                        item_id, label, facts = self._parse_entity(orjson.loads(record))
                    except orjson.JSONDecodeError, AttributeError, LookupError, TypeError:
                        raise KbgateError(
                            f"{origin}, line {line_number}: not a valid Wikidata entity. "
                            "Check that the file is a JSON dump, and download it again if it is truncated."
                        ) from None
                    if label:
                        has_facts = has_facts or bool(facts)
                        yield item_id, label, facts
                    else:
                        unlabeled_count += bool(facts)
        report_unlabeled_items(self.name, self.language, unlabeled_count)
        if not has_facts:
            raise KbgateError(f"{origin} contains no names. Check the file and the source's settings.")
        if is_array_open:
            logger.warning("%s: the dump has no closing bracket, so it is an excerpt or is truncated.", self.name)

    def _parse_entity(self, entity: dict[str, Any]) -> tuple[str | None, str, list[Fact]]:
        if entity["type"] != "item":
            return None, "", []
        # The dump serializes an empty object as [].
        claims, labels, aliases = (entity.get(key) or {} for key in ("claims", "labels", "aliases"))
        classes = [item_id for key in self.properties for item_id in _extract_item_ids(claims.get(key, ()))]
        types = classes if self.types is None else [self.types[item] for item in classes if item in self.types]
        languages = get_label_languages(self.language)
        names = [labels[language]["value"].strip() for language in languages if language in labels]
        item_id, label = str(entity["id"]) if entity.get("id") else None, names[0] if names else ""
        if not types:
            return item_id, label, []
        names += [alias["value"] for language in languages for alias in aliases.get(language, ())]
        related_ids = [item for key in self.related for item in _extract_item_ids(claims.get(key, ()))]
        popularity = len(entity["sitelinks"]) if "sitelinks" in entity else None
        fields = build_item_aliases(label, names), item_id, popularity, related_ids
        return item_id, label, [Fact(label, type_, *fields) for type_ in dict.fromkeys(types)]


def _extract_item_ids(statements: list[dict[str, Any]]) -> Iterator[str]:
    for statement in statements:
        snak = statement["mainsnak"]
        if snak["snaktype"] == "value" and statement.get("rank") != "deprecated":
            value = snak["datavalue"]["value"]
            yield str(value.get("id") or f"Q{value['numeric-id']}")  # old dumps have only numeric-id
