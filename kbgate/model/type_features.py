"""Multi-hot features of mentions' domains and raw types. A model never receives a name's identity."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from kbgate.linking.mentions import Mention, MentionBatch, TypeSet

# A relation between two mentions weakens their other types, but does not delete them: a KB's relations are incomplete.
UNRELATED_TYPE_WEIGHT = 0.3


class TypeVectorizer:
    """Encodes the union of a sentence's mention domains as a multi-hot vector over ``vocabulary``."""

    def __init__(self, vocabulary: Iterable[str]) -> None:
        self.vocabulary = tuple(dict.fromkeys(vocabulary))
        self._columns = {domain: column for column, domain in enumerate(self.vocabulary)}

    @classmethod
    def fit(cls, sentences: Iterable[Iterable[Mention]]) -> Self:
        """Build the vocabulary from the domains of the mentions in ``sentences``."""
        return cls(sorted({domain for mentions in sentences for mention in mentions for domain in mention.domains}))

    def transform(self, sentences: Sequence[Iterable[Mention]]) -> NDArray[np.float32]:
        """Return one row for the mentions of each of ``sentences``. Out-of-vocabulary domains are ignored."""
        domains = [[domain for mention in mentions for domain in mention.domains] for mentions in sentences]
        return self.encode_multi_hot(domains)

    def encode_multi_hot(self, term_sets: Sequence[Iterable[str]]) -> NDArray[np.float32]:
        """Return one row for each of ``term_sets``, with 1 in the column of each term that is in the vocabulary."""
        vectors = np.zeros((len(term_sets), len(self.vocabulary)), np.float32)
        for vector, terms in zip(vectors, term_sets, strict=True):
            vector[[self._columns[term] for term in terms if term in self._columns]] = 1
        return vectors


class TypeSetEncoder:
    """Encodes a type set as a multi-hot vector over ``domains`` followed by one over raw ``types``."""

    def __init__(self, domains: Sequence[str], types: Sequence[str] = ()) -> None:
        self.domain_vectorizer, self.type_vectorizer = TypeVectorizer(domains), TypeVectorizer(types)
        self.n_domains, self.width = len(domains), len(domains) + len(types)
        self._encode_cached = lru_cache(maxsize=16_384)(self._encode_type_set)

    def encode_type_sets(self, batch: MentionBatch) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """Return a vector for each distinct weighted type set in ``batch``, and the index of each mention's vector."""
        vectors, indices = self._encode_ids(batch.type_sets, batch.type_set_ids)
        if not len(related := batch.related_type_set_ids.nonzero()[0]):
            return vectors, indices
        supported, supported_indices = self._encode_ids(batch.type_sets, batch.related_type_set_ids[related])
        pairs, pair_indices = np.unique(indices[related] * len(supported) + supported_indices, return_inverse=True)
        own, supported = vectors[pairs // len(supported)], supported[pairs % len(supported)]
        is_usable = supported[:, : self.n_domains].any(1, keepdims=True)
        indices[related] = len(vectors) + pair_indices
        weighted = np.where(is_usable, np.maximum(supported, UNRELATED_TYPE_WEIGHT * own), own)
        return np.concatenate([vectors, weighted]), indices

    def compute_type_vectors(self, batch: MentionBatch) -> NDArray[np.float32]:
        """Return each text's domain vector. Without relations, it equals the result of ``TypeVectorizer.transform``."""
        vectors, indices = self.encode_type_sets(batch)
        type_vectors = np.zeros((len(batch.normalized.texts), self.n_domains), np.float32)
        np.maximum.at(type_vectors, batch.rows, vectors[indices, : self.n_domains])
        return type_vectors

    def _encode_ids(
        self, type_sets: Sequence[TypeSet], ids: NDArray[np.int64]
    ) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        distinct_ids = np.bincount(ids).nonzero()[0].tolist()
        indices = np.zeros(len(type_sets), np.int64)
        indices[distinct_ids] = np.arange(len(distinct_ids))
        vectors = np.array([self._encode_cached(type_sets[i]) for i in distinct_ids], np.float32)
        return vectors.reshape(len(distinct_ids), self.width), indices[ids]

    def _encode_type_set(self, type_set: TypeSet) -> NDArray[np.float32]:
        domain_vector = self.domain_vectorizer.encode_multi_hot([type_set.domains])[0]
        return np.concatenate([domain_vector, self.type_vectorizer.encode_multi_hot([type_set.types])[0]])


def get_distinct_type_set_ids(batch: MentionBatch) -> list[int]:
    """Return the sorted IDs of the type sets that occur in ``batch``."""
    return np.bincount(batch.type_set_ids).nonzero()[0].tolist()
