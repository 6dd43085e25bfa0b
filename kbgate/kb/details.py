"""The stored form of an entity's details: its popularity, related names, attributes and reading."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence

import numpy as np
import orjson
from numpy.typing import ArrayLike
from sqlalchemy import Connection, func, select, true

from kbgate.errors import KbgateError
from kbgate.kb.fact_rows import sanitize_batch, sanitize_text
from kbgate.kb.facts import NO_ATTRIBUTES, Fact
from kbgate.kb.records import DETAIL_ROLES, DetailSummary
from kbgate.kb.schema import LIST_SEPARATOR, entities
from kbgate.limits import MAX_ATTRIBUTE_COUNT, MAX_ATTRIBUTE_LENGTH

type StoredDetails = tuple[str, str, str, str]  # the values of schema.DETAIL_COLUMNS

NO_DETAILS: StoredDetails = ("", "", "", "")
MEDIAN_PERCENTILE = 0.5
_MAX_QUANTILE_COUNT = 256


def encode_details(facts: Sequence[Fact]) -> tuple[list[str], list[str], list[str], list[str]]:
    """Return the columns ``schema.DETAIL_COLUMNS`` for ``facts``. Raise if a value is invalid or past its limit."""
    related_lists = [fact.related for fact in facts]
    names = [name for related in related_lists for name in related]
    if not all(names) or sanitize_batch(names) != names:
        related_lists = [tuple(filter(None, map(sanitize_text, related))) for related in related_lists]
    return (
        _encode_popularities(facts),
        list(map(LIST_SEPARATOR.join, related_lists)),
        [_encode_attributes(fact) if fact.attributes else "" for fact in facts],
        sanitize_batch([fact.reading or "" for fact in facts]),
    )


def decode_details(
    popularity: str, related: str, attributes: str, reading: str
) -> tuple[float | None, tuple[str, ...], Mapping[str, str], str | None]:
    """Convert stored details to the corresponding fields of ``Fact``."""
    return (
        float(popularity) if popularity else None,
        tuple(related.split(LIST_SEPARATOR)) if related else (),
        orjson.loads(attributes) if attributes else NO_ATTRIBUTES,
        reading or None,
    )


def merge_details(rows: Sequence[StoredDetails]) -> StoredDetails:
    """Merge the ``rows`` of one entity: the maximum popularity, all related names, and the first of other values."""
    if len(rows) == 1:
        return rows[0]
    popularities, related_lists, attribute_objects, readings = (
        list(dict.fromkeys(filter(None, column))) for column in zip(*rows, strict=True)
    )
    related = dict.fromkeys(name for related_list in related_lists for name in related_list.split(LIST_SEPARATOR))
    attributes = {name: value for stored in reversed(attribute_objects) for name, value in orjson.loads(stored).items()}
    popularity = max(popularities, key=float, default="")
    return popularity, LIST_SEPARATOR.join(related), _dump_attributes(attributes), next(iter(readings), "")


def has_conflicting_attributes(rows: Sequence[StoredDetails]) -> bool:
    """Return True if two of ``rows`` have different values for one attribute, so that a merge discards one."""
    items = {item for row in rows if row[2] for item in orjson.loads(row[2]).items()}
    return len(items) > len(dict(items))


def summarize_details(connection: Connection, source: str) -> DetailSummary:
    """Summarize the current entities of ``source``."""
    scope = entities.c.source == source, entities.c.until.is_(None)
    names = *DETAIL_ROLES, "attributes"
    aggregates = [func.max(entities.c[name] != "") for name in names]
    query = select(*aggregates, func.group_concat(func.nullif(entities.c.popularity, ""), " ")).where(*scope)
    *flags, joined_popularities = connection.execute(query).one()
    roles = tuple(name for name, is_present in zip(DETAIL_ROLES, flags, strict=False) if is_present)
    attribute_names: list[str] = []
    if flags[-1]:
        items = func.json_each(entities.c.attributes).table_valued("key")
        keys = select(items.c.key).select_from(entities.join(items, true())).distinct()
        attribute_names = sorted(connection.scalars(keys.where(*scope, entities.c.attributes != "")))
    popularities = np.fromstring(joined_popularities or "", sep=" ")
    return DetailSummary(roles, tuple(attribute_names), *compute_quantiles(popularities))


def compute_quantiles(popularities: ArrayLike) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return evenly ranked distinct values of ``popularities``, and the percentile of each from 0 to 1."""
    values = np.sort(np.asarray(popularities, np.float64))
    if not len(values):
        return (), ()
    quantiles = np.unique(values[np.linspace(0, len(values) - 1, _MAX_QUANTILE_COUNT).round().astype(int)])
    # Mid-ranks, so that a source whose values are all equal is at the median.
    ranks = (values.searchsorted(quantiles) + values.searchsorted(quantiles, "right")) / 2
    return tuple(quantiles.tolist()), tuple((ranks / len(values)).tolist())


def get_percentile(popularity: float | None, summary: DetailSummary) -> float:
    """Interpolate the percentile of ``popularity`` in its source. None is the median."""
    quantiles, percentiles = summary.quantiles, summary.percentiles
    if popularity is None or len(quantiles) < 2:
        return MEDIAN_PERCENTILE
    upper = bisect_left(quantiles, popularity, 1, len(quantiles) - 1)
    ratio = (popularity - quantiles[upper - 1]) / (quantiles[upper] - quantiles[upper - 1])
    return percentiles[upper - 1] + ratio * (percentiles[upper] - percentiles[upper - 1])


def _encode_popularities(facts: Sequence[Fact]) -> list[str]:
    values = [fact.popularity for fact in facts]
    if set(map(type, values)) == {float}:  # encode each distinct value once
        encoded = {value: _encode_popularity(fact) for value, fact in dict(zip(values, facts, strict=True)).items()}
        return list(map(encoded.__getitem__, values))
    return ["" if fact.popularity is None else _encode_popularity(fact) for fact in facts]


def _encode_popularity(fact: Fact) -> str:
    try:
        if 0 <= (popularity := float(fact.popularity)) < math.inf:  # type: ignore[arg-type]
            return repr(popularity + 0.0).removesuffix(".0")  # the addition converts -0.0 to 0.0
    except TypeError, ValueError, OverflowError:
        pass
    raise KbgateError(f"The popularity of {fact.name!r} must be a non-negative number, got {fact.popularity!r:.40}.")


def _encode_attributes(fact: Fact) -> str:
    pairs = ((name, value) for name, value in fact.attributes.items() if value is not None)
    attributes = {sanitize_text(str(name)): text for name, value in pairs if (text := sanitize_text(str(value)))}
    if len(attributes) > MAX_ATTRIBUTE_COUNT:
        raise KbgateError(
            f"{fact.name!r} has {len(attributes):,} attributes, and the limit is {MAX_ATTRIBUTE_COUNT}. Store fewer."
        )
    for name, value in attributes.items():
        if (length := max(len(name), len(value))) > MAX_ATTRIBUTE_LENGTH:
            raise KbgateError(
                f"The attribute {name[:40]!r} of {fact.name!r} has {length:,} characters, and the limit is "
                f"{MAX_ATTRIBUTE_LENGTH:,}. Shorten it, or look it up by the entity's ID."
            )
    return _dump_attributes(attributes)


def _dump_attributes(attributes: Mapping[str, str]) -> str:
    return orjson.dumps(attributes, option=orjson.OPT_SORT_KEYS).decode() if attributes else ""
