"""Candidate retrieval for symbol sequences that are equal or one edit apart.

A short sequence is indexed under itself and under each of its single-symbol deletions, as in SymSpell. A long one is
indexed under its two halves, of which one edit leaves one intact. A *signature* is the hash of such a subsequence.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kbgate.text.code_points import IndexArray, expand_ranges

type HashArray = NDArray[np.uint64]

_BASE = np.uint64(0x9E37_79B9_7F4A_7C15)  # odd, so it is invertible modulo 2 ** 64
_INVERSE_BASE = np.uint64(pow(int(_BASE), -1, 1 << 64))
_MIXER = np.uint64(0xD6E8_FEB8_6659_FD93)
_ID_MASK = np.uint64(0xFFFF_FFFF)
_MIN_DELETION_LENGTH = 3
_FILTER_BITS = 22


@dataclass(frozen=True)
class StringArray:
    """Strings as concatenated UTF-16 code units, which take half the space of code points."""

    units: NDArray[np.uint16]
    offsets: NDArray[np.uint32]

    @classmethod
    def from_strings(cls, strings: Sequence[str]) -> Self:
        """Concatenate ``strings``, each followed by a NUL."""
        units = np.frombuffer("\0".join((*strings, "")).encode("utf-16-le", "surrogatepass"), np.uint16)
        return cls(units, np.append(0, (units == 0).nonzero()[0] + 1).astype(np.uint32))

    def get_ranges(self, ids: IndexArray) -> tuple[IndexArray, IndexArray]:
        """Return the start in ``units`` and the length of each of the strings ``ids``."""
        starts = self.offsets[ids].astype(np.int64)
        return starts, self.offsets[ids + 1] - starts - 1

    def get_strings(self, ids: IndexArray) -> list[str]:
        """Return the strings ``ids``."""
        starts, lengths = self.get_ranges(ids)
        return str(self.units[expand_ranges(starts, lengths + 1)].data, "utf-16-le", "surrogatepass").split("\0")[:-1]


class RollingHash:
    """Polynomial hashes of any slice of ``symbols``, each in constant time."""

    def __init__(self, symbols: NDArray[Any]) -> None:
        self._powers = np.full(len(symbols), _BASE).cumprod()
        self._inverse_powers = np.full(len(symbols) + 1, _INVERSE_BASE).cumprod()
        self._sums = np.zeros(len(symbols) + 1, np.uint64)
        np.cumsum(symbols.astype(np.uint64) * self._powers, out=self._sums[1:])

    def hash_slices(self, starts: IndexArray, lengths: IndexArray) -> HashArray:
        """Return the hash of each slice."""
        return (self._sums[starts + lengths] - self._sums[starts]) * self._inverse_powers[starts]

    def hash_deletions(self, starts: IndexArray, lengths: IndexArray) -> HashArray:
        """Return the hash of each slice without each one of its symbols: ``lengths.sum()`` values."""
        sums, positions = self._sums, expand_ranges(starts, lengths)
        tails = (sums[starts + lengths].repeat(lengths) - sums[positions + 1]) * _INVERSE_BASE
        return (sums[positions] - sums[starts].repeat(lengths) + tails) * self._inverse_powers[starts].repeat(lengths)

    def hash_substitutions(
        self, starts: IndexArray, lengths: IndexArray, positions: IndexArray, increments: NDArray[Any]
    ) -> HashArray:
        """Return the hash of each slice after adding ``increments`` to the symbols at ``positions``."""
        changes = increments.astype(np.int64).view(np.uint64) * self._powers[positions] * self._inverse_powers[starts]
        return self.hash_slices(starts, lengths) + changes


class Signatures(NamedTuple):
    """Signatures in the upper 32 bits of ``hashes``, and the index of the slice that each belongs to."""

    indices: IndexArray
    hashes: HashArray

    @classmethod
    def from_hashes(cls, indices: IndexArray, hashes: HashArray, salts: IndexArray | int) -> Self:
        """Mix ``hashes`` with ``salts``, so that only signatures with the same salt are equal."""
        return cls(indices, ((hashes ^ hashes >> np.uint64(29)) + np.asarray(salts, np.uint64)) * _MIXER & ~_ID_MASK)

    @classmethod
    def concatenate(cls, parts: Sequence[Signatures]) -> Self:
        """Join ``parts``."""
        return cls(np.concatenate([part.indices for part in parts]), np.concatenate([part.hashes for part in parts]))

    def pack_entries(self, ids: IndexArray) -> HashArray:
        """Return entries for a ``SignatureTable``, given the ID of each slice."""
        return self.hashes | ids[self.indices].astype(np.uint64)


def compute_whole_signatures(hasher: RollingHash, starts: IndexArray, lengths: IndexArray) -> Signatures:
    """Return one signature for each slice, which it shares with equal sequences."""
    return Signatures.from_hashes(np.arange(len(starts)), hasher.hash_slices(starts, lengths), 0)


def compute_edit_signatures(
    hasher: RollingHash, starts: IndexArray, lengths: IndexArray, targets: IndexArray, max_deletion_length: int
) -> Signatures:
    """Return the signatures that each slice shares with the sequences of length ``targets`` that are one edit away.

    ``targets`` equals ``lengths`` for indexing. A target of 0 skips the slice.
    """
    is_short = (targets >= _MIN_DELETION_LENGTH) & (targets <= max_deletion_length)
    shorter = (is_short & (lengths == targets - 1)).nonzero()[0]
    others = (is_short & (lengths == targets)).nonzero()[0]
    longer = (is_short & (lengths == targets + 1)).nonzero()[0]
    halved = (targets > max_deletion_length).nonzero()[0]
    halves = (targets[halved] - 1) // 2  # the gap in the middle allows for a transposition there
    deleted = np.concatenate((others, longer))
    indices = np.concatenate((deleted.repeat(lengths[deleted]), shorter, halved, halved))
    slice_starts = np.concatenate((starts[shorter], starts[halved], starts[halved] + lengths[halved] - halves))
    hashes = (
        hasher.hash_deletions(starts[deleted], lengths[deleted]),
        hasher.hash_slices(slice_starts, np.concatenate((lengths[shorter], halves, halves))),
    )
    # A longer slice without one symbol equals the whole target, which is indexed with a salt of 0.
    salts = np.where(is_short & (lengths > targets), 0, targets)[indices]
    return Signatures.from_hashes(indices, np.concatenate(hashes), salts)


@dataclass(frozen=True)
class SignatureTable:
    """A multimap from signatures to IDs, as sorted 64-bit entries."""

    entries: HashArray

    @classmethod
    def from_entries(cls, parts: Sequence[HashArray]) -> Self:
        """Build a table from the results of ``Signatures.pack_entries``."""
        entries = np.concatenate((np.empty(0, np.uint64), *parts))
        entries.sort()
        return cls(entries)

    def find_pairs(self, whole: Signatures, partial: Signatures, limit: int) -> tuple[IndexArray, IndexArray]:
        """Return the distinct pairs of slice index and ID that share a signature.

        A ``whole`` signature yields its lowest ``limit`` IDs. A ``partial`` one with more IDs than that identifies no
        name, and yields none.
        """
        indices, hashes = Signatures.concatenate((whole, partial))
        order = self._filter_hashes(hashes) if len(self.entries) else indices[:0]
        order = order[hashes[order].argsort()]  # sorted queries reuse cache lines
        starts = self.entries.searchsorted(hashes[order])
        is_present = self.entries.take(starts, mode="clip") ^ hashes[order] <= _ID_MASK
        order, starts = order[is_present], starts[is_present]
        counts = self.entries.searchsorted(hashes[order] | _ID_MASK) - starts
        counts = np.where(counts > limit, limit * (order < len(whole.indices)), counts)
        ids = (self.entries[expand_ranges(starts, counts)] & _ID_MASK).view(np.int64)
        pairs = indices[order].repeat(counts) << 32 | ids
        pairs.sort()
        pairs = pairs[np.diff(pairs, prepend=-1) != 0]
        return pairs >> 32, pairs & int(_ID_MASK)

    def _filter_hashes(self, hashes: HashArray) -> IndexArray:
        """Return the indices of the ``hashes`` that may be present, which is faster than a binary search for each."""
        if len(self.entries) > 1 << _FILTER_BITS - 1 or len(hashes) < 1_000:
            return np.arange(len(hashes))
        shift, is_present = self._presence_filter
        return is_present[(hashes >> shift).view(np.int64)].nonzero()[0]

    @cached_property
    def _presence_filter(self) -> tuple[np.uint64, NDArray[np.bool_]]:
        bit_count = min(len(self.entries).bit_length() + 5, _FILTER_BITS)
        shift, is_present = np.uint64(64 - bit_count), np.zeros(1 << bit_count, np.bool_)
        is_present[self.entries >> shift] = True
        return shift, is_present
