"""Result records of knowledge base queries and changes. Each ``to_json`` defines a ``kb ... --json`` output."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

type LinkStatus = Literal["linked", "blocked", "removed", "unredirected", "too short"]

DETAIL_ROLES = ("id", "popularity", "related", "reading")


@dataclass(frozen=True, slots=True)
class DetailSummary:
    """Which details the entities of a source have. ``percentiles[i]`` is that of the popularity ``quantiles[i]``."""

    roles: tuple[str, ...] = ()  # those of DETAIL_ROLES that any entity has
    attribute_names: tuple[str, ...] = ()
    quantiles: tuple[float, ...] = ()
    percentiles: tuple[float, ...] = ()

    def to_json(self) -> dict[str, Any]:
        return {
            "roles": self.roles,
            "attribute_names": self.attribute_names,
            "quantiles": self.quantiles,
            "percentiles": self.percentiles,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Parse the result of ``to_json``. A missing key is empty."""
        return cls(*(tuple(stored.get(key, ())) for key in ("roles", "attribute_names", "quantiles", "percentiles")))


@dataclass(frozen=True, slots=True)
class SourceRecord:
    """A stored source. ``counts`` maps each raw type to its name count, including aliases."""

    name: str
    origin: str
    counts: dict[str, int]
    refreshed_at: str  # ISO 8601 time of the last accepted update
    state: dict[str, Any]
    digest: str
    details: DetailSummary = field(default_factory=DetailSummary)
    max_turnover: float | None = None  # None is the default of the shrink check
    from_format_1: bool = False  # such a source reads IDs and details only from columns that an option names

    @property
    def names(self) -> int:
        """The name count over all types."""
        return sum(self.counts.values())

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "origin": self.origin,
            "names": self.names,
            "counts": self.counts,
            "refreshed_at": self.refreshed_at,
            "max_turnover": self.max_turnover,
        }


@dataclass(frozen=True, slots=True)
class SourceReport:
    """The result of ``replace_source``. The counts ``names``, ``added`` and ``removed`` include aliases."""

    source: str
    status: Literal["changed", "unchanged", "rolled back"]
    names: int
    added: int
    removed: int
    facts_read: int
    facts_kept: int
    skipped: dict[str, int]  # fact counts by reason
    unredirected: dict[str, int]  # name counts by raw type
    details_changed: int = 0  # the entities whose ID, popularity, related names, attributes or reading changed

    def to_json(self) -> dict[str, Any]:
        return {
            "source": self.source,
            "status": self.status,
            "names": self.names,
            "added": self.added,
            "removed": self.removed,
            "facts_read": self.facts_read,
            "facts_kept": self.facts_kept,
            "skipped": self.skipped,
            "unredirected": self.unredirected,
            "details_changed": self.details_changed,
        }


@dataclass(frozen=True, slots=True)
class VersionRecord:
    """A row of ``schema.versions``, in column order. ``added`` and ``removed`` are name counts."""

    number: int
    commit_id: str
    created_at: str
    description: str
    added: int
    removed: int
    edits: int
    undo_to: int | None


@dataclass(frozen=True, slots=True)
class KnowledgeBaseStats:
    """Counts for one version. ``names`` counts the distinct keys that are neither removed nor blocked."""

    names: int
    version: int
    facts: int
    aliases: int
    sources: int
    blocked: int
    removed: int
    types: dict[str, int]
    domains: dict[str, int]
    unredirected: dict[str, int]
    normalization: dict[str, Any]

    def to_json(self) -> dict[str, Any]:
        return {
            "names": self.names,
            "version": self.version,
            "facts": self.facts,
            "aliases": self.aliases,
            "sources": self.sources,
            "blocked": self.blocked,
            "removed": self.removed,
            "types": self.types,
            "domains": self.domains,
            "unredirected": self.unredirected,
            "folding": self.normalization,
        }


@dataclass(frozen=True, slots=True)
class LookupEntry:
    """A stored fact that matches a name. ``status`` is "linked", or the reason why it does not link."""

    name: str
    entity: str
    type: str
    domains: tuple[str, ...]
    source: str
    status: LinkStatus
    id: str | None = None
    popularity: float | None = None
    related: tuple[str, ...] = ()
    attributes: Mapping[str, str] = field(default_factory=dict, hash=False)
    reading: str | None = None
    is_derived: bool = False  # the match is an undecorated form of name

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "entity": self.entity,
            "type": self.type,
            "domains": self.domains,
            "source": self.source,
            "status": self.status,
            "id": self.id,
            "popularity": self.popularity,
            "related": self.related,
            "attributes": self.attributes,
            "reading": self.reading,
            "derived": self.is_derived,
        }


class DiffEntry(NamedTuple):
    """A row that exists in only one of two versions. ``fields`` holds its non-empty columns."""

    change: Literal["added", "removed"]
    kind: Literal["name", "detail", "redirect", "block", "removal", "setting"]
    fields: dict[str, Any]
