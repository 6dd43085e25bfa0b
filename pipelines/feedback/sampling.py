"""Active learning: a bounded sample of a log's uncertain texts, and a diverse subset of that sample."""

import hashlib
import heapq
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from kbgate.evaluation.batches import LogBatch
from kbgate.model.ngrams import N_RESERVED, NgramTable
from kbgate.text.normalization import DEFAULT_NORMALIZATION, normalize_batch, normalize_names
from kbgate.training.linear import choose_ngram_config

MAX_TEXT_LENGTH = 1_000  # a longer text is no utterance, and would make the sample's memory follow text length
_FEATURE_CHARACTERS = 100
_COVERED_WEIGHT = 0.3  # the factor on an n-gram's weight each time that a chosen text has it
_MIN_UNCERTAINTY = 1e-6


@dataclass(slots=True)
class Candidate:
    """A distinct text of the log. ``count`` includes the rows that differ from it only in spelling."""

    text: str
    line: int
    count: int
    uncertainty: float
    priority: float


class CandidatePool:
    """Samples ``capacity`` distinct texts without replacement, weighted by uncertainty (Efraimidis and Spirakis).

    A text's priority comes from its hash, so repeats do not raise its probability, and the sample is deterministic.
    """

    def __init__(self, capacity: int, excluded_keys: Collection[str]) -> None:
        self._capacity, self._excluded_keys = capacity, excluded_keys
        self._candidates: dict[str, Candidate] = {}
        self._max_priority = math.inf

    def add_batch(self, batch: LogBatch, probabilities: NDArray[np.float32]) -> None:
        """Add ``batch``, given its ``[text, label]`` probabilities. Uncertainty is 1 less the top two's margin."""
        second, first = np.partition(probabilities, -2, axis=1)[:, -2:].T
        uncertainties = np.maximum(1 - (first - second), _MIN_UNCERTAINTY).tolist()
        for key, text, count, line, uncertainty in zip(
            normalize_names(batch.texts), *batch, uncertainties, strict=True
        ):
            if candidate := self._candidates.get(key):
                candidate.count += count
            elif key and key not in self._excluded_keys and len(text) <= MAX_TEXT_LENGTH:
                priority = -math.log(_hash_to_unit_interval(key)) / uncertainty
                if priority < self._max_priority:
                    self._candidates[key] = Candidate(text, line, count, uncertainty, priority)
        if len(self._candidates) > 2 * self._capacity:
            self._prune_candidates()

    def list_candidates(self) -> list[Candidate]:
        """Return the sample, in the order of the log."""
        self._prune_candidates()
        return list(self._candidates.values())

    def _prune_candidates(self) -> None:
        if len(self._candidates) > self._capacity:
            self._max_priority = sorted(item.priority for item in self._candidates.values())[self._capacity]
            self._candidates = {
                key: item for key, item in self._candidates.items() if item.priority < self._max_priority
            }


def choose_diverse(candidates: Sequence[Candidate], count: int) -> list[Candidate]:
    """Return up to ``count`` of ``candidates``, best first, by lazy greedy maximization of n-gram coverage.

    An n-gram weighs as much as the uncertainty of the texts that have it. So an uncertain text that resembles many
    others comes first, while an outlier, or a text that resembles a chosen one, comes late.
    """
    if not candidates:
        return []
    features = _build_features([candidate.text[:_FEATURE_CHARACTERS] for candidate in candidates])
    uncertainties, lengths = np.array([(candidate.uncertainty, len(candidate.text)) for candidate in candidates]).T
    weights = features.T @ uncertainties
    factors = uncertainties / np.maximum(1, lengths / (2 * np.median(lengths)))  # a long text takes longer to label
    columns = np.split(features.indices, features.indptr[1:-1])

    def compute_priority(row: int) -> tuple[float, int]:
        return -factors[row] * weights[columns[row]].sum(), row

    heap = sorted(map(compute_priority, range(len(candidates))))
    chosen: list[Candidate] = []
    while heap and len(chosen) < count:
        # Gains only decrease, so a row whose updated gain still leads the stored ones is the best.
        entry = compute_priority(row := heapq.heappop(heap)[1])
        if heap and entry > heap[0]:
            heapq.heappush(heap, entry)
        else:
            chosen.append(candidates[row])
            weights[columns[row]] *= _COVERED_WEIGHT
    return chosen


def _build_features(texts: Sequence[str]) -> csr_array:
    """Return the squared TF-IDF weights of ``texts`` as ``[text, n-gram]``, with rows that sum to at most 1."""
    normalized = normalize_batch(texts)
    table = NgramTable.fit(choose_ngram_config(texts, DEFAULT_NORMALIZATION), normalized)
    features = table.transform(normalized).to_sparse_matrix(len(table.idf_weights))
    features.sum_duplicates()
    features = features.power(2)
    features.data /= np.maximum(features.sum(1), np.finfo(np.float32).tiny).repeat(np.diff(features.indptr))
    return features[:, N_RESERVED:]


def _hash_to_unit_interval(key: str) -> float:
    return (int.from_bytes(hashlib.blake2b(key.encode(), digest_size=6).digest()) + 1) / 2**48
