"""The slot tagger's features of each token: its context, the predicted label, and the KB matches that cover it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from kbgate.linking.mentions import MentionBatch
from kbgate.model.calibration import FloatArray
from kbgate.model.slot_tokens import HashArray, TokenBatch, enumerate_ranges, mix_hashes
from kbgate.model.type_features import TypeSetEncoder
from kbgate.text.normalization import IndexArray

CONTEXT_WINDOW = 6  # tokens on each side that are also features without their distance
CONTEXT_WEIGHT, MATCH_WEIGHT, NEIGHBOR_MATCH_WEIGHT = 0.4, 0.7, 0.5
_LENGTH_BUCKETS = 6
_POSITION_COUNT = 3  # the first token of a match, an inner one, or the last
_BOUNDARY_HASH = 1


class TokenMatches(NamedTuple):
    """KB matches as half-open token ranges."""

    starts: IndexArray
    ends: IndexArray
    weights: FloatArray
    is_selected: NDArray[np.bool_]  # the match won its overlaps
    vectors: csr_array  # [match, term] multi-hot: domains, raw types, "any", "related" and a length bucket

    def select_indices(self, indices: IndexArray) -> TokenMatches:
        """Return the matches at ``indices``."""
        return TokenMatches(
            self.starts[indices],
            self.ends[indices],
            self.weights[indices],
            self.is_selected[indices],
            self.vectors[indices],
        )


class HashedFeatures(NamedTuple):
    """The CRF's features: a fixed number for each token, then a variable number that come from selected matches."""

    token_hashes: HashArray  # [token, template]
    template_weights: FloatArray
    match_tokens: IndexArray
    match_hashes: HashArray
    match_weights: FloatArray


@dataclass(frozen=True)
class MatchEncoder:
    """Encodes KB matches by their types, length and score, and never by their names."""

    type_encoder: TypeSetEncoder

    @property
    def term_count(self) -> int:
        """The width of ``TokenMatches.vectors``."""
        return self.type_encoder.width + 2 + _LENGTH_BUCKETS

    @property
    def width(self) -> int:
        """The number of columns of ``encode_tokens``."""
        return 2 * _POSITION_COUNT * self.term_count

    def align_matches(self, tokens: TokenBatch, matches: MentionBatch, selected: NDArray[np.bool_]) -> TokenMatches:
        """Return the ``matches`` that have a known domain, as ranges of ``tokens``. Rows without tokens are skipped."""
        type_vectors, indices = self.type_encoder.encode_type_sets(matches)
        has_domain = type_vectors[:, : self.type_encoder.n_domains].any(1)[indices]
        kept = (has_domain & (np.diff(tokens.bounds) > 0)[matches.rows]).nonzero()[0]
        starts, ends = tokens.find_tokens(matches.rows[kept], matches.starts[kept], matches.ends[kept])
        kept, starts, ends = (column[ends > starts] for column in (kept, starts, ends))
        width = self.type_encoder.width
        vectors = np.zeros((len(kept), self.term_count), bool)
        vectors[:, :width] = type_vectors.astype(bool)[indices[kept]]
        vectors[:, width], vectors[:, width + 1] = True, matches.related_type_set_ids[kept] > 0
        vectors[np.arange(len(kept)), width + 1 + np.clip(ends - starts, 1, _LENGTH_BUCKETS)] = True
        return TokenMatches(starts, ends, np.sqrt(matches.scores[kept]), selected[kept], csr_array(vectors))

    def encode_tokens(self, token_count: int, matches: TokenMatches) -> csr_array:
        """Return ``[token, width]``: the highest weight of each term, by position in the match and by selection."""
        tokens, indices, positions = _expand_matches(matches)
        entries, pairs, _ = enumerate_ranges(matches.vectors.indptr[indices], matches.vectors.indptr[indices + 1])
        groups = (tokens * 2 + matches.is_selected[indices]) * _POSITION_COUNT + positions
        cells = groups[pairs] * self.term_count + matches.vectors.indices[entries]
        # A non-negative float sorts like its bits, so the last key of each cell has its highest weight.
        keys = np.sort(cells << 31 | matches.weights.view(np.int32)[indices[pairs]])
        keys = keys[np.diff(keys >> 31, append=-1) != 0]
        rows, columns = np.divmod(keys >> 31, self.width)
        weights = (keys & 0x7FFFFFFF).astype(np.int32).view(np.float32)
        return csr_array((weights, columns, rows.searchsorted(np.arange(token_count + 1))), (token_count, self.width))

    def hash_features(self, tokens: TokenBatch, matches: TokenMatches, label_ids: IndexArray) -> HashedFeatures:
        """Return the CRF's lexical features, and those that combine a selected match with its context."""
        labels = label_ids.astype(np.uint32)[tokens.rows]
        window = _gather_window(tokens, tokens.hashes, CONTEXT_WINDOW)
        left2, left, center, right, right2 = window[CONTEXT_WINDOW - 2 : CONTEXT_WINDOW + 3]
        templates: list[tuple[HashArray, ...]] = [
            *((values,) for values in (left2, left, center, right, right2, tokens.classes, labels, labels * 0)),
            *((left2, left), (left, center), (center, right), (right, right2), (left, right), (left, center, right)),
            *((labels, left), (labels, center), (labels, right), (*_gather_window(tokens, tokens.classes + 2, 1),)),
        ]
        lexical = [mix_hashes(*template, salt) for salt, template in enumerate(templates)]
        if (is_word := tokens.ends - tokens.starts > 1).any():  # a zero hash is an absent feature
            lexical += [mix_hashes(tokens.prefix_hashes, 50) * is_word, mix_hashes(tokens.suffix_hashes, 51) * is_word]
        sides = window[:CONTEXT_WINDOW], window[CONTEXT_WINDOW + 1 :]
        context = [mix_hashes(side, 100 + index) * (side != _BOUNDARY_HASH) for index, side in enumerate(sides)]
        weights = np.repeat(np.float32([1, CONTEXT_WEIGHT]), [len(lexical), 2 * CONTEXT_WINDOW])
        columns = zip(*self._hash_match_contexts(tokens, matches, labels, left, right), strict=True)
        return HashedFeatures(np.vstack([*lexical, *context]).T, weights, *map(np.concatenate, columns))

    def _hash_match_contexts(
        self, tokens: TokenBatch, matches: TokenMatches, labels: HashArray, left: HashArray, right: HashArray
    ) -> list[tuple[IndexArray, HashArray, FloatArray]]:
        """Return tokens, hashes and weights. They carry a match's neighbors and domains to each of its tokens."""
        matches = matches.select_indices(matches.is_selected.nonzero()[0])
        covered, indices, positions = _expand_matches(matches)
        weights, is_inside = matches.weights[indices], (positions > 0).astype(np.uint32)
        by_label = mix_hashes(labels[covered], positions.astype(np.uint32), 200)
        features = [
            (covered, mix_hashes(left[matches.starts][indices], is_inside, 201), weights),
            (covered, mix_hashes(right[matches.ends - 1][indices], is_inside, 202), weights),
            (covered, by_label, weights),
        ]
        domains = matches.vectors[:, : self.type_encoder.n_domains]
        entries, pairs, _ = enumerate_ranges(domains.indptr[indices], domains.indptr[indices + 1])
        domain_ids = domains.indices.astype(np.uint32)
        features.append((covered[pairs], mix_hashes(by_label[pairs], domain_ids[entries]), weights[pairs]))
        owners = np.arange(len(matches.starts)).repeat(np.diff(domains.indptr))
        for salt, edges, step, neighbors in ((203, matches.starts, -1, left), (204, matches.ends - 1, 1, right)):
            exists = neighbors[edges[owners]] != _BOUNDARY_HASH
            neighbor_weights = matches.weights[owners[exists]] * np.float32(NEIGHBOR_MATCH_WEIGHT)
            features.append((edges[owners[exists]] + step, mix_hashes(domain_ids[exists], salt), neighbor_weights))
        return features


def _expand_matches(matches: TokenMatches) -> tuple[IndexArray, IndexArray, IndexArray]:
    """Return each covered token, the index of its match, and its position there: 0 first, 1 inner or 2 last."""
    tokens, indices, offsets = enumerate_ranges(matches.starts, matches.ends)
    return tokens, indices, np.where(offsets == 0, 0, 1 + (tokens == matches.ends[indices] - 1))


def _gather_window(tokens: TokenBatch, values: HashArray, radius: int) -> HashArray:
    """Return ``[2 * radius + 1, token]``: the ``values`` around each token, or ``_BOUNDARY_HASH`` outside its text."""
    positions = np.arange(len(tokens)) + radius * (tokens.rows + 1)
    padded = np.full(len(tokens) + radius * len(tokens.bounds), _BOUNDARY_HASH, np.uint32)
    padded[positions] = values
    return padded[positions + np.arange(-radius, radius + 1)[:, None]]
