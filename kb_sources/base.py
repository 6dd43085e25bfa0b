"""The base class of all sources: manifest keys as fields, and a ``read`` method that yields facts.

A knowledge base stores a hash of each source's fields as JSON. Renaming or reordering a field changes that hash,
which discards the source's stored checksums.
"""

import logging
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints

from kbgate.kb.facts import Fact
from kbgate.kb_sources.http.rate_limit import HostPool

NonEmptyStr = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
type OneOrMore[Item] = Annotated[
    list[Item], BeforeValidator(lambda value: value if isinstance(value, list) else [value]), Field(min_length=1)
]

logger = logging.getLogger(__name__)
_DISAMBIGUATION_SUFFIX = re.compile(r"(?<=\S)(?:（(?:[^（）]|（[^（）]*）)*）| \([^()]*\))$")


class ManifestTable(BaseModel):
    """A TOML table of a manifest. An unknown key or a value of the wrong type is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class NameRules(ManifestTable):
    """Rules that convert a raw value to names, applied in field order."""

    split: re.Pattern[str] | None = None  # splits one value into several names
    strip: re.Pattern[str] | None = None  # matches are removed from the name
    exclude: re.Pattern[str] | None = None  # a name that contains a match is skipped
    min_length: int = Field(1, ge=1)
    shorten: re.Pattern[str] | None = None  # matches are removed from the name to derive an alias

    def apply_rules(self, facts: Iterable[Fact]) -> Iterable[Fact]:
        """Return ``facts`` with the rules applied, or ``facts`` itself if no rule is set."""
        if self.split or self.strip or self.exclude or self.shorten or self.min_length > 1:
            return self._transform_facts(facts)
        return facts

    def _transform_facts(self, facts: Iterable[Fact]) -> Iterator[Fact]:
        for fact in facts:
            parts = list(filter(None, self.split.split(fact.name))) if self.split else [fact.name]
            # The parts of a split value are different entities, so an ID or a reading fits none of them.
            record_id, reading = (fact.id, fact.reading) if len(parts) == 1 else (None, None)
            for part in parts:
                name = (self.strip.sub("", part) if self.strip else part).strip()
                if len(name) < self.min_length or (self.exclude and self.exclude.search(name)):
                    continue
                alias = self.shorten.sub("", name).strip() if self.shorten else name
                aliases = (*fact.aliases, alias) if alias and alias != name else fact.aliases
                yield Fact(name, fact.type, aliases, record_id, fact.popularity, fact.related, fact.attributes, reading)


@dataclass(frozen=True)
class FetchContext:
    """The paths, shared host state and checksums for one fetch of one source."""

    base_directory: Path  # relative paths are resolved against it
    temporary_directory: Path  # initially empty; deleted after the fetch
    crawl_cache_path: Path  # caches responses until the crawl completes, so that a failed crawl can resume
    hosts: HostPool = field(default_factory=HostPool)
    mirror: str | None = None
    contact: str | None = None
    previous_checksums: dict[str, Any] = field(default_factory=dict)  # ``checksums`` of the last applied fetch
    checksums: dict[str, Any] = field(default_factory=dict)  # filled by the source; must be JSON-serializable
    wikidata_url: str | None = None
    record_fields: bool = True  # whether to keep the IDs, popularity and relations that the manifest does not name


class Source(NameRules):
    """One ``[[source]]`` table of a manifest. A subclass declares its keys as fields and implements ``read``."""

    name: NonEmptyStr
    kind: str
    allow_shrink: bool = False
    credit: str | None = None
    max_turnover: float | None = Field(None, ge=0, le=1)
    record_fields: bool | None = None  # by default, False only for a source that was stored without them

    @abstractmethod
    def read(self, visit: FetchContext) -> Iterable[Fact] | None:
        """Return all of the source's facts, or None if ``visit.previous_checksums`` shows that it is unchanged."""

    def get_origin(self, base_directory: Path) -> str:
        """Return the source's URLs or paths for display, with relative paths resolved against ``base_directory``."""
        return self.kind

    def drop_implicit_fields(self, facts: Iterable[Fact]) -> Iterable[Fact]:
        """Return ``facts`` with only their names, types and aliases, and the fields that manifest keys select."""
        has_dropped_fields = False
        for fact in facts:
            yield (bare_fact := Fact(fact.name, fact.type, fact.aliases))
            has_dropped_fields = has_dropped_fields or bare_fact != fact
        if has_dropped_fields and self.record_fields is None:
            logger.info("%s: IDs and related names are not stored. To store them, pass --record-fields.", self.name)


def select_aliases(name: str, candidates: Iterable[str]) -> tuple[str, ...]:
    """Return the distinct, stripped, non-empty ``candidates`` that differ from ``name``."""
    return tuple(alias for alias in dict.fromkeys(map(str.strip, candidates)) if alias and alias != name)


def strip_disambiguation(title: str) -> str:
    """Remove the bracketed suffix from a ``title`` such as ``李娜（网球运动员）`` or ``Mercury (planet)``."""
    return _DISAMBIGUATION_SUFFIX.sub("", title) if title.endswith(("）", ")")) else title
