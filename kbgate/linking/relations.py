"""Related mentions: pairs of matches in one text whose records the KB relates, such as a song and its singer."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kbgate.linking.candidates import CandidateTable, Matches
from kbgate.linking.overlaps import resolve_overlaps
from kbgate.text.code_points import CodePoints, IndexArray, encode_code_points, expand_ranges
from kbgate.text.normalization import NormalizedTexts

type Hashes = NDArray[np.uint64]

MAX_PAIR_DISTANCE = 32  # in matches that have any relation, which keeps the cost of a long text linear
_MULTIPLIERS = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9)


@dataclass(frozen=True, slots=True)
class RelationIndex:
    """Hashes of (subject key, object key) pairs, each with the type of a subject record that names the object."""

    member_hashes: Hashes  # of the subjects and objects, sorted
    pair_hashes: Hashes  # sorted; a pair repeats for each of its types
    type_ids: NDArray[np.uint32]
    types: Sequence[str]

    @classmethod
    def from_batches(cls, batches: Iterable[Sequence[Sequence[str]]]) -> Self | None:
        """Index ``batches`` of three columns: key, type and related key. Return None if there are none."""
        members, pairs, type_ids = list[Hashes](), [], []
        id_by_type: dict[str, int] = {}
        for keys, types, related_keys in batches:
            subjects, objects = hash_keys(keys), hash_keys(related_keys)
            members += subjects, objects
            pairs.append(_hash_pairs(subjects, objects))
            type_ids.append(np.array([id_by_type.setdefault(name, len(id_by_type)) for name in types], np.uint32))
        if not pairs:
            return None
        pair_hashes, pair_types = np.concatenate(pairs), np.concatenate(type_ids)
        order = np.lexsort((pair_types, pair_hashes))
        pair_hashes, pair_types = pair_hashes[order], pair_types[order]
        is_first = np.append(True, (pair_hashes[1:] != pair_hashes[:-1]) | (pair_types[1:] != pair_types[:-1]))
        member_hashes = np.sort(np.concatenate(members))  # np.unique hashes first, which is 50 times slower here
        return cls(
            member_hashes[np.append(True, member_hashes[1:] != member_hashes[:-1])],
            pair_hashes[is_first],
            pair_types[is_first],
            list(id_by_type),
        )


class RelationLayer(NamedTuple):
    """A relation index, without the subjects in ``stale_hashes``, which a later layer replaces."""

    relations: RelationIndex
    stale_hashes: Hashes


class _Pairs(NamedTuple):
    subjects: IndexArray  # indices of matches
    objects: IndexArray
    types: list[str]


class RelationMatcher:
    """Finds the related matches of one batch."""

    def __init__(self, layers: Sequence[RelationLayer], normalized: NormalizedTexts, table: CandidateTable) -> None:
        self._layers, self._bounds, self._table = layers, normalized.bounds, table
        key_text = normalized.key_text
        code_points = (key_text or normalized).code_points
        kept = (code_points != ord(" ")).nonzero()[0]
        self._code_points, self._positions = code_points[kept], key_text.starts[kept] if key_text else kept

    def prefer_related(
        self, matches: Matches, starts: IndexArray, ends: IndexArray, selected: IndexArray
    ) -> IndexArray:
        """Revise the ``selected`` indices of ``matches``, whose compacted spans are ``starts`` and ``ends``.

        A related pair displaces the names that overlap it, except a longer title around one member that is separate
        from the other: 王菲的红豆 is a pair despite the name 的红豆, but 王菲的红豆生南国 keeps the name 红豆生南国.
        """
        subjects, objects, _ = self._find_pairs(matches)
        if not len(subjects):
            return selected
        pairs = np.array((subjects, objects))
        covers = selected[np.maximum(starts[selected].searchsorted(starts[pairs], "right") - 1, 0)]
        is_nested = (covers != pairs) & (starts[covers] <= starts[pairs]) & (ends[covers] >= ends[pairs])
        is_outside = (starts[covers] < starts[pairs].min(0)) | (ends[covers] > ends[pairs].max(0))
        is_separate = (starts[covers] > ends[pairs[::-1]]) | (ends[covers] < starts[pairs[::-1]])
        members = np.unique(pairs[:, ~(is_nested & (is_outside | is_separate)).any(0)], sorted=True)
        if not len(members):
            return selected
        length = int(ends[-1]) + 1
        members = members[resolve_overlaps(starts[members], ends[members], length)]
        following = np.minimum(ends[members].searchsorted(starts, "right"), len(members) - 1)
        others = ((starts[members][following] >= ends) | (ends[members][following] <= starts)).nonzero()[0]
        return np.sort(np.append(members, others[resolve_overlaps(starts[others], ends[others], length)]))

    def compute_type_set_ids(self, matches: Matches) -> IndexArray:
        """Return the type set that relations support for each of ``matches``, which is empty for most."""
        table, supported = self._table, defaultdict[int, set[str]](set)
        subjects, objects, types = self._find_pairs(matches)
        object_ids = matches.ids[objects].tolist()
        for subject, target, target_id, raw_type in zip(
            subjects.tolist(), objects.tolist(), object_ids, types, strict=True
        ):
            supported[subject].add(raw_type)
            # A relation names its object without a type, so the types in the subject's domains stand in for it.
            domains = set(table.redirects.get_domains(raw_type))
            target_types = table.candidates[target_id].types
            supported[target].update(
                name for name in target_types if domains.intersection(table.redirects.get_domains(name))
            )
        type_set_ids = np.zeros(len(matches.starts), np.int64)
        type_set_ids[list(supported)] = [table.intern_type_set(frozenset(names)) for names in supported.values()]
        return type_set_ids

    def _find_pairs(self, matches: Matches) -> _Pairs:
        """Return each pair of disjoint ``matches`` in one text whose subject has a related record that links."""
        starts, ends = self._positions.searchsorted(matches.starts), self._positions.searchsorted(matches.ends)
        hashes = _hash_spans(self._code_points, starts, ends)
        members = np.logical_or.reduce(
            [_is_in(hashes, layer.relations.member_hashes) for layer in self._layers]
        ).nonzero()[0]
        rows = self._bounds.searchsorted(matches.starts[members])
        empty = np.empty(0, np.int64)
        subject_parts, object_parts, types = [empty], [empty], list[str]()
        for distance in range(1, MAX_PAIR_DISTANCE + 1):
            if not len(same_row := (rows[distance:] == rows[:-distance]).nonzero()[0]):
                break
            first, second = members[same_row], members[same_row + distance]
            is_disjoint = (matches.ends[first] <= matches.starts[second]) & (hashes[first] != hashes[second])
            first, second = first[is_disjoint], second[is_disjoint]
            subjects, objects = np.concatenate((first, second)), np.concatenate((second, first))
            pair_hashes = _hash_pairs(hashes[subjects], hashes[objects])
            for index, stale_hashes in self._layers:
                lefts = index.pair_hashes.searchsorted(pair_hashes)
                found = (index.pair_hashes.take(lefts, mode="clip") == pair_hashes).nonzero()[0]
                found = found[~_is_in(hashes[subjects[found]], stale_hashes)]
                counts = index.pair_hashes.searchsorted(pair_hashes[found], "right") - lefts[found]
                subject_parts.append(subjects[found].repeat(counts))
                object_parts.append(objects[found].repeat(counts))
                types += map(index.types.__getitem__, index.type_ids[expand_ranges(lefts[found], counts)].tolist())
        subjects, objects, candidates = (
            np.concatenate(subject_parts),
            np.concatenate(object_parts),
            self._table.candidates,
        )
        subject_ids = matches.ids[subjects].tolist()
        linked = [index for index, raw_type in enumerate(types) if raw_type in candidates[subject_ids[index]].types]
        return _Pairs(subjects[linked], objects[linked], [types[index] for index in linked])


def hash_keys(keys: Sequence[str]) -> Hashes:
    """Return a 64-bit hash of each of ``keys`` that ignores spaces and is the same in every process."""
    code_points = encode_code_points("\0".join(("", *keys, "")).replace(" ", ""))
    bounds = (code_points == 0).nonzero()[0][: len(keys) + 1]
    return _hash_spans(code_points, bounds[:-1] + 1, bounds[1:])


def _hash_spans(code_points: CodePoints, starts: IndexArray, ends: IndexArray) -> Hashes:
    lengths = ends - starts
    positions = expand_ranges(starts, lengths)
    terms = _mix_bits(((positions - starts.repeat(lengths)) << 32 | code_points[positions]).view(np.uint64))
    sums, offsets = np.append(np.uint64(0), terms.cumsum(dtype=np.uint64)), lengths.cumsum()
    return sums[offsets] - sums[offsets - lengths]


def _hash_pairs(subjects: Hashes, objects: Hashes) -> Hashes:
    return _mix_bits(subjects) + objects


def _mix_bits(values: Hashes) -> Hashes:
    for multiplier in _MULTIPLIERS:
        values = values * multiplier
        values ^= values >> np.uint64(31)
    return values


def _is_in(hashes: Hashes, sorted_hashes: Hashes) -> NDArray[np.bool_]:
    if not len(sorted_hashes):
        return np.zeros(len(hashes), np.bool_)
    return sorted_hashes.take(sorted_hashes.searchsorted(hashes), mode="clip") == hashes
