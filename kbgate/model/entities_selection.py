"""Entities for a model without span labels: which KB mentions are slot values, and which types they may have."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, softmax

from kbgate.kb.redirects import RedirectTable
from kbgate.linking.mentions import MentionBatch, TypeSet, filter_mentions
from kbgate.model.calibration import FloatArray
from kbgate.model.components import Model, get_task_columns
from kbgate.model.gate_features import GateFeatures
from kbgate.model.mention_gate import apply_gate
from kbgate.model.type_features import get_distinct_type_set_ids
from kbgate.text.normalization import IndexArray

MIN_MENTION_PROBABILITY = 0.35
_AFFINITY_OFFSET = 0.02
_UNLEARNED_AFFINITY = 0.25  # between any domain and any label, for a model that learned no affinities
_MIN_PROBED_GAIN = 0.05  # a domain that changes the network's output by less is not scaled up to an affinity of 1
_CLEAR_AFFINITY = 0.5
_ARGUMENT_BONUS = 0.2  # on the affinity of a type, if none is clear
_MIN_TYPE_RATIO = 0.6  # of the best type's score


class SelectionFeatures[T](NamedTuple):
    """The inputs of the logistic model that gives the probability that a mention is a slot value."""

    bias: T
    log_affinity: T  # between the mention's domains and the predicted label
    breadth: T  # affinity with labels other than a domain's main one: places and people are arguments of many labels
    label_affinity: T  # the label's highest affinity with any domain, which is low for small talk
    log_type_count: T  # a name that many lists have is well known
    log_length: T  # in UTF-8 bytes
    score: T
    is_related: T
    gate: T
    mean_unigram_idf: T  # a phrase that is frequent in the training texts is rarely a value
    start_bigram_idf: T
    end_bigram_idf: T
    max_mention_logit: T


GATE_FEATURES = SelectionFeatures._fields[-5:]
# Fitted by benchmarks/mention_selection.py.
_WEIGHTS_WITH_GATE = SelectionFeatures(-7.95, 0.35, 1.3, 1.22, 0.87, 2.64, -0.5, 2.58, 0.73, 3.57, 1.93, -2.17, -0.64)
_WEIGHTS_WITHOUT_GATE = SelectionFeatures(-6.63, 0.44, 1.21, 1.04, 1.25, 2.72, -0.08, 2.84, 0.0, 0.0, 0.0, 0.0, 0.0)


class _DomainProfile(NamedTuple):
    affinities: FloatArray  # [label]
    breadth: float


class MentionSelector:
    """Scores mentions by what ``task`` of ``model`` learned from labels alone."""

    def __init__(self, model: Model, task: str) -> None:
        self._model, self._task_name, self._task = model, task, model.tasks[task]
        self._gate = self._task.linear.gate if self._task.linear else None
        self._get_profile = lru_cache(maxsize=16_384)(self._compute_profile)
        self.select_types = lru_cache(maxsize=16_384)(self._select_types)

    def compute_probabilities(self, batch: MentionBatch, label_ids: IndexArray) -> FloatArray:
        """Return the probability that each mention is a slot value, given each row's predicted label."""
        if not len(batch.rows):
            return np.zeros(0, np.float32)
        features, is_known = self.extract_features(batch, label_ids)
        weights = _WEIGHTS_WITH_GATE if self._gate else _WEIGHTS_WITHOUT_GATE
        log_odds = sum(weight * feature for weight, feature in zip(weights, features, strict=True))
        return np.asarray(expit(log_odds) * is_known, np.float32)

    def compute_affinities(self, batch: MentionBatch, label_ids: IndexArray) -> FloatArray:
        """Return the affinity of each mention's domains with its row's label. ``batch`` must have a mention."""
        type_sets, indices = _get_type_sets(batch)
        affinities = np.array([self._get_profile(type_set.domains).affinities for type_set in type_sets])
        return affinities[indices, label_ids[batch.rows]]

    def get_label_affinities(self) -> FloatArray:
        """Return each label's highest affinity with any domain."""
        return np.asarray(self._affinities.max(0, initial=0))

    def extract_features(
        self, batch: MentionBatch, label_ids: IndexArray
    ) -> tuple[SelectionFeatures[NDArray[Any]], NDArray[np.bool_]]:
        """Return the mentions' features, and a mask of the mentions that have a domain which the model can use."""
        type_sets, indices = _get_type_sets(batch)
        profiles = [self._get_profile(type_set.domains) for type_set in type_sets]
        is_known = np.array([self._is_known(type_set.domains) for type_set in type_sets])[indices]
        labels = label_ids[batch.rows]
        affinities = self.compute_affinities(batch, label_ids)
        byte_offsets = np.where(batch.normalized.code_points < 0x800, 1, 3).cumsum()
        gate_features = np.zeros((len(batch.rows), len(GATE_FEATURES)), np.float32)
        if self._task.linear and self._gate and is_known.any():
            ngram_model, known = self._task.linear.ngram_model, filter_mentions(batch, is_known)
            ngrams = ngram_model.table.transform(known.normalized)
            inputs = self._gate.featurizer.extract_features(known, ngram_model, ngrams)
            ngram_features = inputs.features[:, list(map(GateFeatures._fields.index, GATE_FEATURES[1:]))]
            gate_features[is_known] = np.column_stack([apply_gate(self._gate.weights, inputs).gates, ngram_features])
        features = SelectionFeatures[NDArray[Any]](
            bias=np.ones(len(batch.rows)),
            log_affinity=np.log(affinities + _AFFINITY_OFFSET),
            breadth=np.array([profile.breadth for profile in profiles])[indices],
            label_affinity=np.maximum(self.get_label_affinities()[labels], affinities),
            log_type_count=np.log([max(len(type_set.types), 1) for type_set in type_sets])[indices],
            log_length=np.log(byte_offsets[batch.normalized_ends - 1] - byte_offsets[batch.normalized_starts - 1]),
            score=batch.scores,
            is_related=batch.related_type_set_ids > 0,
            **dict(zip(GATE_FEATURES, gate_features.T, strict=True)),
        )
        return features, is_known

    def _select_types(self, type_set: TypeSet, label_id: int, redirects: RedirectTable) -> tuple[str, ...]:
        """Return the types of ``type_set`` that suit the label about equally well, best first."""
        domains = {name: redirects.get_domains(name) or type_set.domains for name in type_set.types}
        scores = {name: float(self._get_profile(domains[name]).affinities[label_id]) for name in domains}
        if max(scores.values()) < _CLEAR_AFFINITY:
            # A song or a station would have led to its own label, so the name is rather a place or a person.
            labels = set(map(str.casefold, self._task.labels))
            for name in (name for name in domains if labels.isdisjoint(map(str.casefold, domains[name]))):
                scores[name] += _ARGUMENT_BONUS
        threshold = _MIN_TYPE_RATIO * max(scores.values())
        return tuple(sorted((name for name in scores if scores[name] >= threshold), key=lambda name: -scores[name]))

    def _is_known(self, domains: Sequence[str]) -> bool:
        return self._model.knowledge is None or not self._domain_indices.keys().isdisjoint(domains)

    def _compute_profile(self, domains: tuple[str, ...]) -> _DomainProfile:
        rows = self._affinities[[self._domain_indices[name] for name in domains if name in self._domain_indices]]
        affinities = np.minimum(rows.sum(0), 1)
        if not self._gate:  # the gate's affinities already include the labels that are named after a domain
            names = {domain.casefold() for domain in domains}
            affinities[[label.casefold() in names for label in self._task.labels]] = 1
        if not self._affinities.any():
            affinities = np.maximum(affinities, _UNLEARNED_AFFINITY)
        return _DomainProfile(affinities, float((rows.sum(1) - rows.max(1)).max(initial=0)))

    @cached_property
    def _domain_indices(self) -> dict[str, int]:
        return {domain: index for index, domain in enumerate(self._model.domains)}

    @cached_property
    def _affinities(self) -> FloatArray:
        """``[domain, label]`` in [0, 1]. Without a gate, they are the network's response to each domain alone."""
        model, domain_count = self._model, len(self._model.domains)
        if self._gate:
            return self._gate.featurizer.affinities
        if model.neural is None or not domain_count:
            return np.zeros((domain_count, len(self._task.labels)), np.float32)
        type_vectors = np.eye(domain_count + 1, domain_count, dtype=np.float32)  # the last row has no domain
        logits, _ = model.neural.compute_logits(
            [""] * len(type_vectors), type_vectors, np.zeros(len(type_vectors), int)
        )
        label_counts = [len(task.labels) for task in model.tasks.values()]
        columns = get_task_columns(label_counts, list(model.tasks).index(self._task_name))
        changes = logits[:-1, columns] - logits[-1, columns]
        probabilities = softmax(changes, axis=1)
        gains = probabilities * np.log(np.maximum(probabilities * len(self._task.labels), 1))
        return np.asarray(gains / np.maximum(gains.max(1, keepdims=True), _MIN_PROBED_GAIN), np.float32)


def _get_type_sets(batch: MentionBatch) -> tuple[list[TypeSet], IndexArray]:
    """Return the distinct type sets of ``batch``, and the index of each mention's."""
    type_set_ids = get_distinct_type_set_ids(batch)
    return [batch.type_sets[index] for index in type_set_ids], np.searchsorted(type_set_ids, batch.type_set_ids)
