"""Input records that files and sources pass to a knowledge base."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

NO_ATTRIBUTES: Mapping[str, str] = {}  # a dict, because a MappingProxyType cannot be pickled


class _FactFields(NamedTuple):
    name: str
    type: str
    aliases: tuple[str, ...]
    id: str | None
    popularity: float | None
    related: tuple[str, ...]
    attributes: Mapping[str, str]
    reading: str | None


class Fact(_FactFields):
    """An entity's canonical ``name``, its raw ``type`` and its ``aliases``.

    ``id`` is unique within a source and type; without one, the entity is identified by ``name``. ``popularity`` is any
    non-negative number, ``related`` holds the names of related entities, and ``reading`` is how ``name`` is pronounced.
    """

    __slots__ = ()

    def __new__(
        cls,
        name: str,
        type: str,
        aliases: Iterable[str] = (),
        id: str | None = None,
        popularity: float | None = None,
        related: Iterable[str] = (),
        attributes: Mapping[str, str] = NO_ATTRIBUTES,
        reading: str | None = None,
    ) -> Self:
        if isinstance(aliases, str) or isinstance(related, str):
            field, value = ("aliases", aliases) if isinstance(aliases, str) else ("related", related)
            raise TypeError(f"{field} must be a sequence of names, got the str {value!r}. Pass [{value!r}].")
        return tuple.__new__(cls, (name, type, tuple(aliases), id, popularity, tuple(related), attributes, reading))

    def __hash__(self) -> int:
        return hash((self.name, self.type, self.aliases, self.id))  # attributes is not hashable


class Redirect(NamedTuple):
    """A type-to-domain mapping rule. ``display`` is the text that represents ``domain`` to a language model."""

    type: str
    domain: str
    display: str | None = None
