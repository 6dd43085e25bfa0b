"""The slot tagger at inference: a CRF for every row, and a network for the rows that the CRF leaves uncertain."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kbgate.linking.mentions import MentionBatch, TypeSet, select_texts
from kbgate.model.calibration import FloatArray, get_row_maxima
from kbgate.model.slot_crf import Crf, TokenSpans, find_likely_spans, run_forward_backward
from kbgate.model.slot_features import MatchEncoder
from kbgate.model.slot_network import SlotNetwork
from kbgate.model.slot_tokens import tokenize_texts
from kbgate.text.normalization import IndexArray, NormalizationOptions

CASCADE_THRESHOLD = 0.92  # the network runs on a row if the CRF gives a token's best tag a lower probability
CRF_WEIGHT, NETWORK_WEIGHT = 0.48, 0.32  # their sum is under 1, since both models are overconfident
MAX_NETWORK_TOKENS = 512
MAX_LATTICE_SIZE = 8_000_000  # characters times tags in one pass, at about 20 bytes each
_NO_TYPES = TypeSet((), ())


class SlotSpans(NamedTuple):
    """Candidate slot values, which may overlap, ordered by row and then by descending probability."""

    rows: IndexArray
    starts: IndexArray  # code point offsets in the row's original text
    ends: IndexArray
    slot_ids: IndexArray
    probabilities: FloatArray


@dataclass(frozen=True)
class SlotTagger:
    """Finds slot values from a text, its predicted label and its KB matches."""

    slot_names: tuple[str, ...]
    # The KB types of each slot by label ID. A slot that is absent under a label has those of its other labels.
    type_sets: Sequence[Mapping[int, TypeSet]]
    slotless_label_ids: Sequence[int]
    normalization: NormalizationOptions
    match_encoder: MatchEncoder
    crf: Crf
    network: SlotNetwork | None = None

    def get_slot_types(self, slot_id: int, label_id: int) -> tuple[str, ...]:
        """Return the raw types that can fill the slot, which are none if it is not tied to the KB."""
        return self._get_type_set(slot_id, label_id).types

    def get_slot_domains(self, slot_id: int, label_id: int) -> tuple[str, ...]:
        """Return the domains of ``get_slot_types``."""
        return self._get_type_set(slot_id, label_id).domains

    def tag(self, matches: MentionBatch, selected: NDArray[np.bool_], label_ids: IndexArray) -> SlotSpans:
        """Return the likely spans of a batch, given ``Linker.link_with_overlaps`` and each row's predicted label."""
        bounds = matches.normalized.bounds
        if len(label_ids) < 2 or bounds[-1] * len(self.crf.transitions) <= MAX_LATTICE_SIZE:
            return self._tag_batch(matches, selected, label_ids)
        is_first_half = np.arange(len(label_ids)) < len(label_ids) // 2
        first, second = (
            self.tag(select_texts(matches, mask), selected[mask[matches.rows]], label_ids[mask])
            for mask in (is_first_half, ~is_first_half)
        )
        second = second._replace(rows=second.rows + len(label_ids) // 2)
        return SlotSpans._make(np.append(first[index], second[index]) for index in range(len(first)))

    def _tag_batch(self, matches: MentionBatch, selected: NDArray[np.bool_], label_ids: IndexArray) -> SlotSpans:
        has_slots = ~np.isin(label_ids, self.slotless_label_ids)
        # An empty text has no tokens, so it costs nothing and keeps the row numbers.
        texts = [text * keep for text, keep in zip(matches.normalized.texts, has_slots.tolist(), strict=True)]
        tokens = tokenize_texts(texts, self.normalization)
        token_matches = self.match_encoder.align_matches(tokens, matches, selected)
        features = self.match_encoder.hash_features(tokens, token_matches, label_ids)
        match_features = self.match_encoder.encode_tokens(len(tokens), token_matches)
        emissions = self.crf.compute_emissions(features, match_features)
        lattice = run_forward_backward(emissions, self.crf.transitions, tokens.bounds)
        spans = find_likely_spans(lattice, tokens.rows)
        if self.network:
            is_uncertain = get_row_maxima(lattice.forward * lattice.backward) < CASCADE_THRESHOLD
            is_deferred = np.bincount(tokens.rows[is_uncertain], minlength=len(texts)) > 0
            is_deferred &= np.diff(tokens.bounds) <= MAX_NETWORK_TOKENS
            if len(rows := is_deferred.nonzero()[0]):
                indices, scores = self.network.compute_log_probabilities(tokens, match_features, label_ids, rows)
                emissions[indices] = CRF_WEIGHT * emissions[indices] + NETWORK_WEIGHT * scores
                lattice = run_forward_backward(emissions, CRF_WEIGHT * self.crf.transitions, tokens.bounds)
                spans = _replace_rows(spans, find_likely_spans(lattice, tokens.rows), is_deferred[tokens.rows])
        first_tokens, last_tokens, slot_ids, probabilities = spans
        order = np.lexsort((-probabilities, tokens.rows[first_tokens]))
        starts, ends = tokens.to_original_spans(first_tokens[order], last_tokens[order])
        return SlotSpans(tokens.rows[first_tokens[order]], starts, ends, slot_ids[order], probabilities[order])

    def _get_type_set(self, slot_id: int, label_id: int) -> TypeSet:
        by_label = self.type_sets[slot_id]
        if label_id in by_label:
            return by_label[label_id]
        return TypeSet(
            *(tuple(sorted(set().union(*parts))) for parts in zip(_NO_TYPES, *by_label.values(), strict=True))
        )


def _replace_rows(old: TokenSpans, new: TokenSpans, is_replaced: NDArray[np.bool_]) -> TokenSpans:
    """Return the ``new`` spans that start at a token where ``is_replaced``, and the ``old`` spans elsewhere."""
    keeps_old, keeps_new = ~is_replaced[old.first_tokens], is_replaced[new.first_tokens]
    return TokenSpans._make(
        np.append(np.compress(keeps_old, old[i]), np.compress(keeps_new, new[i])) for i in range(len(old))
    )
