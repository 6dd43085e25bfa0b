"""Training of the linear branch: an n-gram SVM, then the mention gate on the SVM's out-of-fold logits."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kbgate.linking.linker import Linker
from kbgate.model.fuzzy_mentions import get_fuzzy_mask
from kbgate.model.gate_features import MentionFeaturizer
from kbgate.model.linear import LinearBranch, MentionGate
from kbgate.model.ngrams import NgramConfig, NgramModel, NgramTable
from kbgate.model.type_features import TypeSetEncoder, get_distinct_type_set_ids
from kbgate.progress import track_task
from kbgate.text.language_detection import detect_dominant_script, detect_script
from kbgate.text.normalization import NORMALIZATION_VERSION, NormalizationOptions, normalize_batch
from kbgate.training.augmentation import Augmenter, EntitySampler, count_common_phrases, generate_keyboard_noise
from kbgate.training.dataset import NO_FOLD, LinkedDataset, assign_folds, concatenate_weights
from kbgate.training.distractors import DistractorGenerator
from kbgate.training.gate import (
    compress_inputs,
    concatenate_inputs,
    estimate_affinities,
    fit_gate,
    match_domains_to_labels,
)
from kbgate.training.hyperparameters import GATE, LINEAR
from kbgate.training.svm import fit_svm

_LABEL_WORD_BOUNDARY = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")
_SCRIPT_SAMPLE_ROWS = 1_000


def choose_ngram_config(texts: Sequence[str], normalization: NormalizationOptions) -> NgramConfig:
    """Return the n-gram order for the dominant script of ``texts``, with word features if it uses spaces."""
    order = {"han": LINEAR.han_ngram_order, "kana": LINEAR.kana_ngram_order}.get(detect_dominant_script(texts) or "")
    normalization = replace(normalization, version=NORMALIZATION_VERSION)  # also with a KB of an earlier format
    return NgramConfig(order or LINEAR.default_ngram_order, use_words=order is None, normalization=normalization)


@dataclass(frozen=True)
class LinearTrainer:
    """Fits the linear branch of one task."""

    labels: tuple[str, ...]
    config: NgramConfig
    domains: Mapping[str, str]  # display names by domain; empty for a text-only branch
    sampler: EntitySampler | None  # None without a KB
    local_linker: Linker
    seed: int
    judges_fuzzy: bool

    def fit(self, dataset: LinkedDataset) -> tuple[LinearBranch, Augmenter | None]:
        """Fit to ``dataset``, which has no out-of-scope rows. Also return the augmenter, if there is a KB."""
        ngram_model, mentions = self._fit_svm(dataset), dataset.mentions
        if not self.domains:
            return LinearBranch(ngram_model, None), None
        types = {name for index in get_distinct_type_set_ids(mentions) for name in mentions.type_sets[index].types}
        if self.sampler:
            types.update(*(self.sampler.types_by_domain[domain] for domain in self.domains))
        encoder = TypeSetEncoder(list(self.domains), sorted(types))
        matches = match_domains_to_labels(self.domains, self.labels)
        probabilities, affinities = estimate_affinities(mentions, dataset.labels, encoder, matches, len(self.labels))
        featurizer, augmenter = MentionFeaturizer(encoder, affinities), None
        if self.sampler:
            rng = np.random.default_rng(self.seed)
            phrase_counts = count_common_phrases(dataset.texts, rng)
            augmenter = Augmenter(self.sampler, self.local_linker, featurizer, probabilities, phrase_counts, rng)
        batches, parts, judges_fuzzy = [], [], self.judges_fuzzy and augmenter is not None
        for fold, model in self._iter_folds(dataset, ngram_model):
            fuzzy_parts = _iter_fuzzy_datasets(fold, model, augmenter) if judges_fuzzy and augmenter else ()
            for part in filter(len, [fold, *_augment_fold(fold, model, augmenter, len(dataset)), *fuzzy_parts]):
                part = self._limit_rows(part)
                ngrams = model.table.transform(part.mentions.normalized)
                batches.append(compress_inputs(featurizer.extract_features(part.mentions, model, ngrams)))
                parts.append(part)
        inputs, labels = concatenate_inputs(batches), np.concatenate([part.labels for part in parts])
        weights = fit_gate(inputs, labels, concatenate_weights(parts), domain_count=len(self.domains), seed=self.seed)
        return LinearBranch(ngram_model, MentionGate(featurizer, weights, judges_fuzzy)), augmenter

    def _limit_rows(self, part: LinkedDataset) -> LinkedDataset:
        """Sample ``part`` if there are many labels, since each step of the gate's fit costs rows x labels."""
        limit = GATE.max_part_logits // len(self.labels) // GATE.fold_count
        if len(self.labels) <= LINEAR.max_exhaustive_labels or len(part) <= limit:
            return part
        is_sampled = np.random.default_rng(self.seed).permutation(len(part)) < limit
        return replace(part.select(is_sampled), weight=part.weight)

    def _fit_svm(self, dataset: LinkedDataset) -> NgramModel:
        """Fit to ``dataset`` and the labels' names. Keyboard noise is a negative example of every label."""
        names, options = self._get_label_texts(dataset), self.local_linker.normalization
        noise = generate_keyboard_noise(dataset, LINEAR.noise_rows, np.random.default_rng(self.seed))
        texts = [*dataset.texts, *names.values()]
        table = NgramTable.fit(self.config, normalize_batch(texts, options))
        labels = np.r_[dataset.labels, list(names), noise.labels].astype(np.int64)
        weights = np.repeat([1, LINEAR.label_name_weight, LINEAR.noise_weight], [len(dataset), len(names), len(noise)])
        ngrams = table.transform(normalize_batch(texts + noise.texts, options))
        with track_task("Fitting n-grams"):
            return fit_svm(table, ngrams, labels, weights, label_count=len(self.labels), seed=self.seed)

    def _get_label_texts(self, dataset: LinkedDataset) -> dict[int, str]:
        """Return the words of the labels' names by label index, as further rows, if they are in the corpus's script."""
        script = detect_dominant_script(dataset.texts[:_SCRIPT_SAMPLE_ROWS])
        texts = (_LABEL_WORD_BOUNDARY.sub(" ", label) for label in self.labels)
        return {index: text for index, text in enumerate(texts) if script and detect_script(text) == script}

    def _iter_folds(self, dataset: LinkedDataset, full_model: NgramModel) -> Iterator[tuple[LinkedDataset, NgramModel]]:
        """Yield folds, up to about ``GATE.max_rows`` rows, each with an SVM that was fitted without it."""
        max_rows = min(GATE.max_rows, GATE.max_part_logits // len(self.labels))
        fold_count = max(GATE.fold_count, len(dataset) // max_rows)
        folds = assign_folds(dataset, fold_count, self.seed)
        if (folds == NO_FOLD).all():  # one row per label
            yield dataset, full_model
        used_folds = np.unique(folds[folds != NO_FOLD])[: max(1, max_rows * fold_count // len(dataset))]
        with track_task("Preparing the mention gate's rows", len(used_folds)) as advance:
            for fold in used_folds:
                yield dataset.select(folds == fold), self._fit_svm(dataset.select(folds != fold))
                advance(1)


def _augment_fold(
    fold: LinkedDataset, model: NgramModel, augmenter: Augmenter | None, corpus_size: int
) -> Iterator[LinkedDataset]:
    if augmenter:
        yield augmenter.substitute_gate_entities(fold, model)
        yield augmenter.substitute_mistyped_entities(fold, model)
        yield augmenter.substitute_phrases(fold, model)
        yield from DistractorGenerator(augmenter, corpus_size).iter_datasets(fold, model)


def _iter_fuzzy_datasets(fold: LinkedDataset, model: NgramModel, augmenter: Augmenter) -> Iterator[LinkedDataset]:
    """Yield the rows that have a fuzzy mention: real ones, in which most are coincidences, and misrecognized names."""
    for part in filter(len, [fold, augmenter.substitute_gate_entities(fold, model, misrecognized=True)]):
        part = part.add_fuzzy_mentions()
        fuzzy_counts = np.bincount(part.mentions.rows[get_fuzzy_mask(part.mentions)], minlength=len(part))
        yield replace(part.select(fuzzy_counts > 0), weight=part.weight)
