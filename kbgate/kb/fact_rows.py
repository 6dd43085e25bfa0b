"""Conversion of facts to keyed rows: one for each canonical name, alias and derived alias."""

import re
import zlib
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

from kbgate.errors import KbgateError
from kbgate.kb.facts import Fact
from kbgate.limits import MAX_ID_LENGTH, MAX_NAME_LENGTH
from kbgate.text.aliases import derive_aliases
from kbgate.text.normalization import NormalizationOptions, normalize_names
from kbgate.text.word_frequency import get_zipf_frequencies

SAMPLE_HASH_MODULUS = 8_388_593  # a prime that SQLite stores in three bytes
# SQLite cannot store lone surrogates, and the index reserves control characters as separators.
_INVALID_CHARACTER = re.compile("[\x00-\x08\x0e-\x1f\ud800-\udfff]")


class FactRows(NamedTuple):
    """Parallel columns of ``schema.facts``. The rows of the canonical names are first, in the order of their facts."""

    keys: list[str]
    types: list[str]
    entities: list[str]
    aliases: list[str]
    ids: list[str]
    origin_keys: list[str]


def sanitize_text(text: str) -> str:
    """Strip ``text``, remove its control characters, and replace its lone surrogates with U+FFFD."""
    return _INVALID_CHARACTER.sub(lambda match: "\ufffd" if match[0] > " " else "", text).strip()


def sanitize_batch(texts: list[str]) -> list[str]:
    """Apply ``sanitize_text`` to each of ``texts``."""
    joined = "".join(texts)
    is_valid = joined.isprintable() or not _INVALID_CHARACTER.search(joined)  # isprintable is faster
    return list(map(str.strip if is_valid else sanitize_text, texts))


def build_fact_rows(facts: Sequence[Fact], options: NormalizationOptions, skipped: Counter[str]) -> FactRows:
    """Convert ``facts`` to rows with normalized keys. Invalid facts are omitted, and counted in ``skipped``."""
    return convert_facts(facts, options, skipped)[0]


def convert_facts(
    facts: Sequence[Fact], options: NormalizationOptions, skipped: Counter[str]
) -> tuple[FactRows, Sequence[Fact], list[int]]:
    """Return the result of ``build_fact_rows``, the valid facts, and each row's index in those facts."""
    entities = sanitize_batch([fact.name for fact in facts])
    types = sanitize_batch([fact.type for fact in facts])
    keys = normalize_names(entities, options)
    if not (all(keys) and all(types) and max(map(len, entities), default=0) <= MAX_NAME_LENGTH):
        reasons = list(map(_get_skip_reason, keys, entities, types, strict=True))
        skipped.update(filter(None, reasons))
        valid_mask = [reason is None for reason in reasons]
        facts = list(compress(facts, valid_mask))
        keys, types, entities = (list(compress(column, valid_mask)) for column in (keys, types, entities))
    ids = sanitize_batch(["" if fact.id is None else str(fact.id) for fact in facts])
    if len(longest_id := max(ids, key=len, default="")) > MAX_ID_LENGTH:
        name = entities[ids.index(longest_id)]
        raise KbgateError(f"The ID of {name!r} has {len(longest_id):,} characters, and the limit is {MAX_ID_LENGTH}.")
    rows = FactRows(keys, types, entities, [""] * len(keys), ids, [""] * len(keys))
    fact_indices = list(range(len(facts)))
    if alias_indices := [index for index, fact in enumerate(facts) if fact.aliases for _ in fact.aliases]:
        aliases = sanitize_batch([alias for fact in facts for alias in fact.aliases])
        for index, alias, key in zip(alias_indices, aliases, normalize_names(aliases, options), strict=True):
            if key and alias != entities[index] and len(alias) <= MAX_NAME_LENGTH:
                _append_row(rows, index, key, alias, "")
                fact_indices.append(index)
    fact_indices += [fact_indices[index] for index in append_derived_rows(rows, options)]
    return rows, facts, fact_indices


def append_derived_rows(rows: FactRows, options: NormalizationOptions) -> list[int]:
    """Append the derived aliases of ``rows``, and return the index of the origin of each. Version-1 keys have none."""
    if options.version < 2:
        return []
    names = [alias or entity for entity, alias in zip(rows.entities, rows.aliases, strict=True)]
    derived = [(index, alias) for index, aliases in enumerate(map(derive_aliases, names)) for alias in aliases]
    keys = normalize_names([alias for _, alias in derived], options)
    origin_indices = []
    for index, key in dict.fromkeys(zip((index for index, _ in derived), keys, strict=True)):
        if key and key != rows.keys[index]:
            _append_row(rows, index, key, rows.aliases[index], rows.keys[index])
            origin_indices.append(index)
    return origin_indices


def build_stored_columns(rows: FactRows) -> list[Sequence[object]]:
    """Return the columns of ``rows``, followed by their Zipf frequencies and their sample hashes."""
    sample_hashes = [zlib.crc32(key.encode()) % SAMPLE_HASH_MODULUS for key in rows.keys]
    return [*rows, get_zipf_frequencies(rows.keys), sample_hashes]


def _append_row(rows: FactRows, index: int, key: str, alias: str, origin_key: str) -> None:
    values = key, rows.types[index], rows.entities[index], alias, rows.ids[index], origin_key
    for column, value in zip(rows, values, strict=True):
        column.append(value)


def _get_skip_reason(key: str, entity: str, raw_type: str) -> str | None:
    if not key:
        return "blank name"
    if not raw_type:
        return "blank type"
    return f"name over {MAX_NAME_LENGTH} characters" if len(entity) > MAX_NAME_LENGTH else None
