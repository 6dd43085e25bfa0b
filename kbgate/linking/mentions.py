"""The results of linking: one record per mention, or columns for a batch."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, make_dataclass, replace
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kbgate.linking.scoring import SCORE_SCALE
from kbgate.text.normalization import IndexArray, NormalizedTexts, normalize_batch

type MatchKind = Literal["exact", "variant", "phonetic", "typo"]

MATCH_KINDS: tuple[MatchKind, ...] = ("exact", "variant", "phonetic", "typo")  # best first
MAX_MENTION_ENTITIES = 20


@dataclass(frozen=True, slots=True)
class Mention:
    """A name matched at code points ``[start, end)`` of the original text."""

    start: int
    end: int
    text: str
    types: tuple[str, ...]
    domains: tuple[str, ...]
    score: float = 1.0
    entities: tuple[str, ...] = ()  # best first, and at most MAX_MENTION_ENTITIES
    sources: tuple[str, ...] = ()
    match: MatchKind = "exact"
    entity_count: int | None = None  # the total, if entities is truncated


class NearKey(NamedTuple):
    """A match key that a span resembles."""

    key: str
    match: MatchKind  # phonetic or typo
    log_odds: float  # that the span means this key, against a name that the KB lacks; 0 is an even chance


class TypeSet(NamedTuple):
    """A name's sorted raw types and the domains that they map to. Many names share one."""

    types: tuple[str, ...]
    domains: tuple[str, ...]


class Candidate(NamedTuple):
    """A type set with its provenance: the fields of a mention that do not depend on its span or score."""

    types: tuple[str, ...]
    domains: tuple[str, ...]
    entities: tuple[str, ...]  # empty for an exact match, unless an alias matched
    sources: tuple[str, ...]
    match: MatchKind = "exact"
    entity_count: int | None = None


@dataclass(slots=True)  # not frozen, which would add 5% to the time of linking one text
class MentionBatch:
    """The mentions of a batch as columns, ordered by row and then by start."""

    normalized: NormalizedTexts
    rows: IndexArray  # indices into normalized.texts
    normalized_starts: IndexArray  # positions in normalized.code_points
    normalized_ends: IndexArray
    scores: NDArray[np.float32]
    type_set_ids: IndexArray
    type_sets: Sequence[TypeSet]  # append-only and shared by all batches of a linker, so callers may cache by ID
    starts: IndexArray  # code point offsets in the row's original text
    ends: IndexArray
    candidate_ids: IndexArray
    candidates: Sequence[Candidate]  # append-only and shared, like type_sets
    match_ids: IndexArray  # indices into MATCH_KINDS
    related_type_set_ids: IndexArray  # the types that a relation to another mention supports; 0 is the empty type set


class MentionProvider(Protocol):
    """An external source of mentions, which the linker merges with the KB's."""

    name: str

    def link_many(self, texts: Sequence[str]) -> list[list[Mention]]:
        """Return the mentions of each of ``texts``, with raw types. On failure, raise instead of returning none."""
        ...


# A frozen dataclass calls object.__setattr__ for each field. Filling this class and changing __class__ is 3x as fast.
_UnfrozenMention = make_dataclass("_UnfrozenMention", [field.name for field in fields(Mention)], slots=True)


def convert_to_mentions(batch: MentionBatch) -> list[list[Mention]]:
    """Convert the columns of ``batch`` to one list of mentions per text."""
    texts, candidates = batch.normalized.texts, batch.candidates
    mentions: list[list[Mention]] = [[] for _ in texts]
    columns = batch.rows, batch.starts, batch.ends, batch.candidate_ids, batch.scores
    for row, start, end, candidate_id, raw_score in zip(*[column.tolist() for column in columns], strict=True):
        types, domains, entities, sources, match, count = candidates[candidate_id]
        score = round(raw_score * SCORE_SCALE) / SCORE_SCALE  # remove the float32 rounding error
        text = texts[row][start:end]
        mention = _UnfrozenMention(start, end, text, types, domains, score, entities, sources, match, count)
        mention.__class__ = Mention
        mentions[row].append(mention)
    return mentions


def filter_mentions(batch: MentionBatch, mask: NDArray[np.bool_]) -> MentionBatch:
    """Return ``batch`` with all its texts and only the mentions that ``mask`` selects."""
    values = {field.name: getattr(batch, field.name) for field in fields(batch)}
    values |= {name: value[mask] for name, value in values.items() if isinstance(value, np.ndarray)}
    return MentionBatch(**values)


def select_texts(batch: MentionBatch, mask: NDArray[np.bool_]) -> MentionBatch:
    """Return ``batch`` with only the texts that ``mask`` selects and their mentions, without linking them again."""
    texts = [batch.normalized.texts[row] for row in mask.nonzero()[0].tolist()]
    subset = filter_mentions(batch, mask[batch.rows])
    rows, normalized = (mask.cumsum() - 1)[subset.rows], normalize_batch(texts, batch.normalized.options)
    shifts = normalized.bounds[rows] - batch.normalized.bounds[subset.rows]
    starts, ends = subset.normalized_starts + shifts, subset.normalized_ends + shifts
    return replace(subset, normalized=normalized, rows=rows, normalized_starts=starts, normalized_ends=ends)
