"""The search of a batch in the name indexes, in chunks of bounded size."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kbgate.errors import KbgateError
from kbgate.linking.automata import Automaton
from kbgate.linking.candidates import NO_MATCHES, Matches
from kbgate.linking.entries import UNPARSED, EntryTable
from kbgate.linking.index import NameIndex
from kbgate.text.code_points import CodePoints, IndexArray, decode_code_points
from kbgate.text.normalization import NormalizedTexts

MAX_MATCHES_PER_TEXT = 1_000_000
# Nested names can match hundreds of times at each position, and an automaton returns one Python tuple for each match.
_WINDOW_LENGTH = 4_096
_CHUNK_MATCH_COUNT = 250_000
_MAX_PRESCAN_LENGTH = 256  # up to this length, a scan for literal keys is faster than extracting their possible spans


class TooManyMatchesError(KbgateError):
    """One text has more than ``MAX_MATCHES_PER_TEXT`` matches."""


class IndexMatcher:
    """Searches one name index. Its entries are parsed on first match, to keep loading fast."""

    def __init__(self, index: NameIndex, table: EntryTable, *, is_additive: bool = False) -> None:
        self.index = index
        self._table = table
        self._merge_ids = table.intern_union if is_additive else None
        self._table_ids = np.zeros(len(index.entries), np.int64)  # indexed by the entry IDs of index

    def merge_matches(self, base: Matches, columns: NDArray[np.int64], text: str) -> Matches:
        """Add the automaton's ``columns`` for ``text`` to ``base``, whose entries they replace unless additive."""
        starts, ends, key_indices = columns[0], columns[1], columns[2]  # unpacking an array is slower
        entry_ids = self.index.entry_ids.take(key_indices)
        table_ids = self._table_ids.take(entry_ids)
        if table_ids.item(table_ids.argmin()) == UNPARSED:
            unparsed = (table_ids == UNPARSED).nonzero()[0]
            for entry_id, index in dict(zip(entry_ids[unparsed].tolist(), unparsed.tolist(), strict=True)).items():
                key = text[starts[index] : ends[index]]
                self._table_ids[entry_id] = self._table.intern_entry(self.index.entries[entry_id], key)
            table_ids = self._table_ids.take(entry_ids)
        matches = Matches(starts, ends, table_ids, self.index.weights.take(key_indices))
        return matches if base is NO_MATCHES else base.merge_overlay(matches, self._merge_ids)


class Chunk(NamedTuple):
    """The unverified matches of consecutive texts, with entry IDs."""

    key_matches: Matches  # positions in the key text
    literal_matches: Matches = NO_MATCHES  # positions in the normalized text


def search_batch(matchers: Sequence[IndexMatcher], normalized: NormalizedTexts) -> Iterator[Chunk]:
    """Yield every match in ``normalized``, or raise KbgateError if a text has more than ``MAX_MATCHES_PER_TEXT``."""
    bounds, key_text = normalized.bounds, normalized.key_text
    if key_text is None:
        searches = [_Search(matchers, normalized.code_points, bounds)]
    else:
        searches = [_Search(matchers, key_text.code_points, (key_text.code_points == 0).nonzero()[0])]
        if _may_have_literal_keys(matchers, normalized):
            code_points, positions = _extract_changed_runs(normalized.code_points, key_text.is_changed)
            searches.append(_Search(matchers, code_points, positions.searchsorted(bounds), positions))
    row, row_count, chunk_match_count = 0, len(bounds) - 1, 0
    while row < row_count:
        end_row = row_count
        if len(normalized.code_points) > _WINDOW_LENGTH:
            end_row = max(row + 1, int(bounds.searchsorted(bounds[row] + _WINDOW_LENGTH)) - 1)
        for search in searches:
            chunk_match_count += search.scan_rows(row, end_row)
        row = end_row
        if chunk_match_count and (row == row_count or chunk_match_count >= _CHUNK_MATCH_COUNT):
            yield Chunk(*[search.pop_matches() for search in searches])
            chunk_match_count = 0


def _may_have_literal_keys(matchers: Sequence[IndexMatcher], normalized: NormalizedTexts) -> bool:
    automata = [automaton for matcher in matchers if (automaton := matcher.index.literal_automaton)]
    if not automata or len(normalized.code_points) > _MAX_PRESCAN_LENGTH:
        return bool(automata)
    text = normalized.decode_joined()
    return any(automaton.find_keys(text).size for automaton in automata)


def _extract_changed_runs(code_points: CodePoints, is_changed: NDArray[np.bool_]) -> tuple[CodePoints, IndexArray]:
    """Return the changed characters with their neighbors, which contain all literal keys, and their positions."""
    is_extracted = is_changed.copy()
    is_extracted[1:] |= is_changed[:-1]
    is_extracted[:-1] |= is_changed[1:]
    is_extracted[:-2] |= is_changed[2:]  # the space after a word is unchanged if another word follows
    needs_separator = is_extracted.copy()
    needs_separator[1:] |= is_extracted[:-1]
    positions = needs_separator.nonzero()[0]
    return code_points[positions] * is_extracted[positions], positions


class _Search:
    """Collects the matches in a batch's key text or, given ``positions`` in the normalized text, its literal keys."""

    def __init__(
        self,
        matchers: Sequence[IndexMatcher],
        code_points: CodePoints,
        bounds: IndexArray,
        positions: IndexArray | None = None,
    ) -> None:
        self._text, self._bounds, self._positions = decode_code_points(code_points), bounds, positions
        self._scans: list[tuple[IndexMatcher, Automaton, list[NDArray[np.int64]]]] = [
            (matcher, automaton, [])
            for matcher in matchers
            if (automaton := matcher.index.automaton if positions is None else matcher.index.literal_automaton)
        ]

    def scan_rows(self, first_row: int, end_row: int) -> int:
        """Search the texts from ``first_row`` to before ``end_row``, and return the number of matches."""
        first, last, match_count = self._bounds.item(first_row), self._bounds.item(end_row), 0
        for matcher, automaton, parts in self._scans:
            for start in range(first, last, _WINDOW_LENGTH):
                offset = max(first, start - matcher.index.max_key_length)
                columns = automaton.find_keys(self._text[offset : min(start + _WINDOW_LENGTH, last)])
                if offset < start:
                    columns = columns[:, columns[1] > start - offset]
                if columns.size:
                    if offset:
                        columns[0] += offset  # row by row, since columns is transposed and [:2] is slower
                        columns[1] += offset
                    parts.append(columns)
                    match_count += columns.shape[1]
                if match_count > MAX_MATCHES_PER_TEXT and end_row == first_row + 1:
                    raise TooManyMatchesError(
                        f"A text has more than {MAX_MATCHES_PER_TEXT:,} overlapping matches, which is the limit, near "
                        f"{self._text[start + 1 : start + 21]!r}. Split it, or remove nested names."
                    )
        return match_count

    def pop_matches(self) -> Matches:
        """Return the matches that were found since the last call."""
        matches = NO_MATCHES
        for matcher, _, parts in self._scans:
            if parts:
                columns = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
                parts.clear()
                if self._positions is not None:
                    columns[2] = matcher.index.literal_key_indices[columns[2]]
                matches = matcher.merge_matches(matches, columns, self._text)
        if self._positions is None or matches is NO_MATCHES:
            return matches
        return matches._replace(starts=self._positions[matches.starts], ends=self._positions[matches.ends - 1] + 1)
