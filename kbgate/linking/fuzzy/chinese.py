"""Chinese matching by pinyin. Signatures are built from classes of near syllables, and scores from the syllables."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kbgate.linking.fuzzy.alignment import Slices, get_aligners
from kbgate.linking.fuzzy.odds import OddsModel
from kbgate.linking.fuzzy.signatures import (
    HashArray,
    RollingHash,
    Signatures,
    SignatureTable,
    StringArray,
    compute_edit_signatures,
    compute_whole_signatures,
)
from kbgate.linking.fuzzy.spans import CHINESE, FloatArray, Hits, SearchText
from kbgate.text.code_points import IndexArray, expand_ranges
from kbgate.text.phonetics.pinyin import TABLE_SIZE, PinyinTable

MAX_KEY_LENGTH = 24
_MAX_DELETION_LENGTH = 6
# Longer keys are selective without these signatures, and their edit signatures cover one heteronym.
_MAX_SHORT_LENGTH = 3
_MIN_SCAN_GAP_LENGTH = 4  # outside a slot, a shorter key with a dropped or inserted syllable is a coincidence
_EXACT_SYLLABLE_SALT = 1
_BUILD_BATCH_SIZE = 50_000
_INNER_COHESION_WEIGHT = 0.2  # a span of common words is likely in ordinary text
_EDGE_COHESION_WEIGHT = 0.5  # a name rarely starts or ends inside a common word
_MIN_EDIT_COST = 3.0  # about the least that a gap, or a syllable of another class, costs


@dataclass(frozen=True)
class ChineseMatcher:
    """Finds keys that sound like a span in Mandarin."""

    pinyin: PinyinTable
    table: SignatureTable
    length_counts: IndexArray  # the number of keys of each length

    @property
    def key_count(self) -> int:
        """The number of indexed keys."""
        return int(self.length_counts.sum())

    @classmethod
    def from_keys(cls, keys: StringArray, key_ids: IndexArray, pinyin: PinyinTable) -> Self:
        """Index the ``keys`` with the ascending ``key_ids``."""
        parts: list[HashArray] = []
        for offset in range(0, len(key_ids), _BUILD_BATCH_SIZE):
            ids = key_ids[offset : offset + _BUILD_BATCH_SIZE]
            starts, lengths = keys.get_ranges(ids)
            sounds = _Sounds(keys.units[expand_ranges(starts, lengths)], pinyin)
            starts = lengths.cumsum() - lengths
            edit = compute_edit_signatures(sounds.class_hasher, starts, lengths, lengths, _MAX_DELETION_LENGTH)
            parts += sounds.compute_whole_signatures(starts, lengths).pack_entries(ids), edit.pack_entries(ids)
        length_counts = np.bincount(keys.get_ranges(key_ids)[1], minlength=MAX_KEY_LENGTH + 3)
        return cls(pinyin, SignatureTable.from_entries(parts), length_counts)

    def find_hits(self, text: SearchText, keys: StringArray, odds: OddsModel) -> Iterator[Hits]:
        """Yield the spans of ``text`` that resemble ``keys``, including those that are equal to one."""
        source = text.normalized.code_points.clip(max=TABLE_SIZE - 1)
        is_han = self.pinyin.syllables[0, source] > 0
        if not (is_han & (source > ord("9"))).any():
            return
        cohesions = self.pinyin.get_cohesions(text.code_points)
        cohesions[:-1] *= text.clauses[1:] == text.clauses[:-1]
        information, (aligner, sound_aligner) = text.information[CHINESE], get_aligners(self.pinyin)
        information[is_han] = aligner.score_identity(source[is_han])
        information[text.starts] -= _INNER_COHESION_WEIGHT * cohesions * is_han[text.starts]

        positions = ((text.code_points > 0) & ~np.append(text.is_japanese, True)[text.rows]).nonzero()[0]
        characters, cohesions = text.code_points[positions], np.append(0, cohesions[positions])  # with the previous one
        sounds, character_hasher = _Sounds(characters, self.pinyin), RollingHash(characters)
        identity_sums = np.cumulative_sum(aligner.score_identity(characters), include_initial=True)
        sound_sums = np.cumulative_sum(sound_aligner.score_identity(characters), include_initial=True)
        inner_sums = _INNER_COHESION_WEIGHT * cohesions.cumsum()
        is_near_length = np.convolve(self.length_counts, (1, 1, 1), "same") > 0
        for starts, lengths in text.iter_spans(text.clauses[positions], int(self.length_counts.nonzero()[0][-1]) + 1):
            ends = starts + lengths
            inner_costs = inner_sums[ends - 1] - inner_sums[starts]
            edge_costs = _EDGE_COHESION_WEIGHT * (cohesions[starts] + cohesions[ends])
            bounds = identity_sums[ends] - identity_sums[starts] - inner_costs
            is_plausible = bounds - edge_costs > odds.compute_min_information(0)
            kept = (is_plausible & is_near_length[lengths] & (lengths > 1)).nonzero()[0]
            # Utterances repeat phrases, so each distinct span is scored once.
            hashes = character_hasher.hash_slices(starts[kept], lengths[kept])
            order = hashes.argsort()
            kept, hashes = kept[order], hashes[order]
            firsts = np.append(len(hashes) > 0, hashes[1:] != hashes[:-1]).nonzero()[0]
            distinct = kept[firsts]
            allows_edit = bounds[distinct] > odds.compute_min_information(_MIN_EDIT_COST)
            groups, key_ids, ratios, sound_ratios = self._score_spans(
                sounds, starts[distinct], lengths[distinct], allows_edit, keys, text, odds
            )
            counts = np.diff(firsts, append=len(hashes))[groups]
            spans = kept[expand_ranges(firsts[groups], counts)]
            yield Hits(
                text.starts[positions[starts[spans]]],
                text.ends[positions[ends[spans] - 1]],
                key_ids.repeat(counts),
                ratios.repeat(counts) - inner_costs[spans] - edge_costs[spans],
                sound_sums[ends[spans]] - sound_sums[starts[spans]] - sound_ratios.repeat(counts),
                np.zeros(len(spans), np.bool_),
            )

    def _score_spans(
        self,
        sounds: _Sounds,
        starts: IndexArray,
        lengths: IndexArray,
        allows_edit: NDArray[np.bool_],
        keys: StringArray,
        text: SearchText,
        odds: OddsModel,
    ) -> tuple[IndexArray, IndexArray, FloatArray, FloatArray]:
        """Return the span index, key ID and log-likelihood ratios, with and without rarity, of each plausible pair."""
        targets = lengths + np.array([[0], [-1], [1]])
        is_queried = (self.length_counts[targets] > 0) & allows_edit
        if not text.is_slot:
            is_queried[1:] &= targets[1:] >= _MIN_SCAN_GAP_LENGTH
        queried = is_queried.nonzero()[1]
        edit = compute_edit_signatures(
            sounds.class_hasher, starts[queried], lengths[queried], targets[is_queried], _MAX_DELETION_LENGTH
        )
        whole = sounds.compute_whole_signatures(starts, lengths)
        spans, key_ids = self.table.find_pairs(whole, edit._replace(indices=queried[edit.indices]), text.bucket_limit)
        said, heard = (
            Slices(keys.units, *keys.get_ranges(key_ids)),
            Slices(sounds.characters, starts, lengths).take(spans),
        )
        aligner, sound_aligner = get_aligners(self.pinyin)
        ratios = aligner.score_pairs(said, heard, allow_edge_gaps=text.is_slot)
        kept = (ratios > odds.compute_min_information(0)).nonzero()[0]
        # The cost measures only the difference in sound, however rare the characters are.
        sound_ratios = sound_aligner.score_pairs(said.take(kept), heard.take(kept), allow_edge_gaps=text.is_slot)
        return spans[kept], key_ids[kept], ratios[kept], sound_ratios


class _Sounds:
    """The syllables of ``characters``, ready for hashing. A character with no reading stands for itself."""

    def __init__(self, characters: NDArray[Any], pinyin: PinyinTable) -> None:
        self.characters = characters
        self._syllables = pinyin.syllables.take(characters, axis=1, mode="clip")
        self._classes = pinyin.sound_classes.take(self._syllables) + 1
        symbols = np.where(self._syllables[0] > 0, 0, characters.astype(np.int64) << 10)
        self.class_hasher = RollingHash(symbols + self._classes[0])
        self._syllable_hasher = RollingHash(symbols + self._syllables[0])

    def compute_whole_signatures(self, starts: IndexArray, lengths: IndexArray) -> Signatures:
        """Return the signatures of the slices' sound classes and, if they are short, syllables and heteronyms."""
        short = (lengths <= _MAX_SHORT_LENGTH).nonzero()[0]
        syllable_hashes = self._syllable_hasher.hash_slices(starts[short], lengths[short])
        positions = expand_ranges(starts[short], lengths[short])
        classes = self._classes[:, positions]
        ranks, cells = ((self._syllables[:, positions] > 0) & (classes != classes[0])).nonzero()
        indices, increments = short.repeat(lengths[short])[cells], classes[ranks, cells] - classes[0, cells]
        heteronyms = self.class_hasher.hash_substitutions(
            starts[indices], lengths[indices], positions[cells], increments
        )
        return Signatures.concatenate(
            (
                compute_whole_signatures(self.class_hasher, starts, lengths),
                Signatures.from_hashes(short, syllable_hashes, _EXACT_SYLLABLE_SALT),
                Signatures.from_hashes(indices, heteronyms, 0),
            )
        )
