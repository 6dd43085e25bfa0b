"""Overlap resolution for fuzzy matches, which compete by evidence instead of length."""

import numpy as np
from numpy.typing import NDArray

from kbgate.linking.candidates import Matches, concatenate_matches
from kbgate.linking.fuzzy.spans import FloatArray, SearchText
from kbgate.linking.overlaps import resolve_overlaps
from kbgate.text.code_points import IndexArray, expand_ranges

_EXACT_MATCH_BONUS = 2.0  # or 的晴天 would displace 晴天 for the name 大晴天


def select_spans(
    starts: IndexArray,
    ends: IndexArray,
    ratios: FloatArray,
    languages: NDArray[np.int8],
    exact: Matches,
    text: SearchText,
) -> IndexArray:
    """Return the ascending indices of the spans that win their overlaps, by descending log-likelihood ratio."""
    exact_lengths, lengths = exact.ends - exact.starts, ends - starts
    limits, exact_ratios = np.zeros(len(starts)), np.zeros(text.information.shape[1])
    for language in set(languages.tolist()):
        exact_sums = text.sum_information(language, exact.starts, exact.ends)
        exact_ratios[expand_ranges(exact.starts, exact_lengths)] = exact_sums.repeat(exact_lengths)
        maxima = np.maximum.reduceat(exact_ratios[expand_ranges(starts, lengths)], lengths.cumsum() - lengths)
        limits = np.where(languages == language, maxima, limits)
    # A span inside an exact match never wins, however common the words of that match are.
    containers = np.append(0, exact.ends)[exact.starts.searchsorted(starts, "right")]
    order = ((ratios > limits + _EXACT_MATCH_BONUS * (limits > 0)) & (ends > containers)).nonzero()[0]
    order = order[(-ratios[order]).round(3).argsort(kind="stable")]
    coverage, selected = bytearray(len(exact_ratios)), []
    for index, start, end in zip(order.tolist(), starts[order].tolist(), ends[order].tolist(), strict=True):
        if coverage.find(1, start, end) < 0:
            coverage[start:end] = b"\1" * (end - start)
            selected.append(index)
    return np.array(sorted(selected), np.int64)


def merge_fuzzy_matches(
    selected: Matches, others: Matches, fuzzy: Matches, text_length: int
) -> tuple[Matches, Matches]:
    """Add ``fuzzy`` to ``selected``, and move the matches that it overlaps to ``others``. Return both.

    Those of ``others`` that overlapped only a displaced match become selected.
    """
    is_kept = _find_uncovered(selected, fuzzy, text_length)
    kept = concatenate_matches([selected.take(is_kept.nonzero()[0]), fuzzy])
    others = concatenate_matches([others, selected.take((~is_kept).nonzero()[0])])
    freed = _find_uncovered(others, kept, text_length).nonzero()[0]
    freed = freed[np.lexsort((others.starts[freed], others.ends[freed]))]
    freed = freed[resolve_overlaps(others.starts[freed], others.ends[freed], text_length)]
    kept = concatenate_matches([kept, others.take(freed)])
    return kept.take(kept.ends.argsort()), others.take(np.delete(np.arange(len(others.ids)), freed))


def _find_uncovered(matches: Matches, covers: Matches, text_length: int) -> NDArray[np.bool_]:
    is_covered = np.zeros(text_length, np.bool_)
    is_covered[expand_ranges(covers.starts, covers.ends - covers.starts)] = True
    counts = np.cumulative_sum(is_covered, include_initial=True)
    return counts[matches.ends] == counts[matches.starts]
