"""Span-labeled rows as tokens, KB matches and BIO tags."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple

import numpy as np

from kbgate.linking.linker import Linker
from kbgate.linking.overlaps import resolve_overlaps
from kbgate.model.slot_features import MatchEncoder, TokenMatches
from kbgate.model.slot_tokens import TokenBatch, tokenize_texts
from kbgate.text.normalization import NormalizationOptions
from kbgate.training.dataset import IntArray

UNKNOWN_TAG = -1  # a token of a row without span labels
_BATCH_SIZE = 2_000


class Span(NamedTuple):
    """A slot value at code points ``[start, end)``."""

    start: int
    end: int
    slot: str


class SlotRow(NamedTuple):
    """A training row. ``spans`` is None if they are unknown."""

    text: str
    label_id: int
    spans: Sequence[Span] | None
    hidden_spans: Collection[Span] = ()  # their KB matches are withheld, as if the KB lacked the names


class TaggedBatch(NamedTuple):
    """Rows as the tagger's inputs and targets."""

    tokens: TokenBatch
    matches: TokenMatches
    label_ids: IntArray
    tags: IntArray  # for each token
    weight: float


@dataclass(frozen=True)
class RowEncoder:
    """Links and tokenizes rows, and converts their spans to tags."""

    linker: Linker
    match_encoder: MatchEncoder
    slot_ids: Mapping[str, int]
    normalization: NormalizationOptions

    def encode_rows(self, rows: Sequence[SlotRow], weight: float = 1.0) -> list[TaggedBatch]:
        """Return ``rows`` in batches whose loss has ``weight``."""
        return [self._encode_batch(batch, weight) for batch in batched(rows, _BATCH_SIZE)]

    def _encode_batch(self, rows: Sequence[SlotRow], weight: float) -> TaggedBatch:
        texts = [row.text for row in rows]
        tokens = tokenize_texts(texts, self.normalization)
        matches = self.match_encoder.align_matches(tokens, *self.linker.link_with_overlaps(texts))
        tags = np.array([UNKNOWN_TAG * (row.spans is None) for row in rows], np.int64)[tokens.rows]
        for start, end, slot_id in self._find_spans(tokens, [row.spans or () for row in rows]):
            tags[start:end] = 2 * slot_id + 2
            tags[start] -= 1
        if hidden := self._find_spans(tokens, [row.hidden_spans for row in rows]):
            matches = _hide_matches(matches, np.array(hidden), len(tokens))
        return TaggedBatch(tokens, matches, np.array([row.label_id for row in rows], np.int64), tags, weight)

    def _find_spans(self, tokens: TokenBatch, spans: Sequence[Collection[Span]]) -> list[tuple[int, int, int]]:
        """Return the token range and the slot ID of each span that has a token, in text order."""
        columns = [
            (row, start, end, self.slot_ids[slot]) for row, part in enumerate(spans) for start, end, slot in part
        ]
        rows, starts, ends, slot_ids = np.array(sorted(columns), np.int64).reshape(-1, 4).T
        ranges = zip(*(values.tolist() for values in (*tokens.find_tokens(rows, starts, ends), slot_ids)), strict=True)
        return [(start, end, slot_id) for start, end, slot_id in ranges if end > start]


def _hide_matches(matches: TokenMatches, hidden: IntArray, token_count: int) -> TokenMatches:
    """Remove the matches whose range is in ``hidden``, and resolve the overlaps again."""
    kept = (~np.isin(matches.starts << 32 | matches.ends, hidden[:, 0] << 32 | hidden[:, 1])).nonzero()[0]
    kept = kept[np.lexsort((matches.starts[kept], matches.ends[kept]))]
    matches = matches.select_indices(kept)
    is_selected = np.zeros(len(kept), bool)
    is_selected[resolve_overlaps(matches.starts, matches.ends, token_count + 1)] = True
    return matches._replace(is_selected=is_selected)
