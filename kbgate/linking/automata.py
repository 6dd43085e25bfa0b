"""Two Aho-Corasick automata behind one interface. They report every occurrence of a key, including overlaps."""

import operator
import struct
from collections.abc import Sequence
from functools import reduce
from typing import Protocol, Self

import ahocorasick
import daachorse
import numpy as np
from numpy.typing import NDArray


class Automaton(Protocol):
    """A matcher for a fixed list of distinct keys."""

    def find_keys(self, text: str) -> NDArray[np.int64]:
        """Return ``[3, n]``: the start, end and key index of each match in ``text``, ordered by end and then start."""
        ...


class CompiledAutomaton(Automaton):
    """A daachorse automaton: fast to search and to deserialize, for the cached index."""

    def __init__(self, automaton: daachorse.CharwiseDoubleArrayAhoCorasick | None) -> None:
        self._automaton = automaton

    @classmethod
    def from_keys(cls, keys: list[str]) -> Self:
        """Compile ``keys``."""
        return cls(daachorse.CharwiseDoubleArrayAhoCorasick(keys) if keys else None)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Deserialize the result of ``to_bytes``."""
        return cls(daachorse.CharwiseDoubleArrayAhoCorasick.deserialize(data) if data else None)

    def to_bytes(self) -> bytes:
        """Serialize the automaton."""
        return self._automaton.serialize() if self._automaton else b""

    def find_keys(self, text: str) -> NDArray[np.int64]:
        matches = self._automaton.find_overlapping(text) if self._automaton else []
        return _convert_to_columns(matches, 3)


class OverlayAutomaton(Automaton):
    """A pyahocorasick automaton: fast to build, for edited and per-request names."""

    def __init__(self, keys: list[str]) -> None:
        self._key_lengths = np.fromiter(map(len, keys), np.int64, len(keys))
        self._automaton = ahocorasick.Automaton(ahocorasick.STORE_INTS)
        for key_index, key in enumerate(keys):
            self._automaton.add_word(key, key_index)
        self._automaton.make_automaton()

    def find_keys(self, text: str) -> NDArray[np.int64]:
        matches = list(self._automaton.iter(text)) if len(self._key_lengths) else []
        if not matches:
            return np.empty((3, 0), np.int64)
        columns = _convert_to_columns(matches, 2)
        ends, key_indices = columns[0] + 1, columns[1]
        return np.array((ends - self._key_lengths[key_indices], ends, key_indices))


def _convert_to_columns(rows: Sequence[tuple[int, ...]], width: int) -> NDArray[np.int64]:
    # struct converts Python integers about twice as fast as np.fromiter.
    array = np.empty((len(rows), width), np.int64)
    if rows:
        struct.pack_into(f"{array.size}q", array, 0, *reduce(operator.iadd, rows, []))
    return array.T
