"""Hard negatives for the mention gate: rows whose label must not change when a larger, noisier KB adds mentions."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import compress

import numpy as np

from kbgate.kb.facts import Fact
from kbgate.model.ngrams import NgramModel
from kbgate.text.word_frequency import get_zipf_frequencies
from kbgate.training.augmentation import Augmenter, compute_label_margins, iter_phrases
from kbgate.training.dataset import Dataset, LinkedDataset
from kbgate.training.hyperparameters import AUGMENTATION


@dataclass(frozen=True)
class DistractorGenerator:
    """Links real rows with synthetic names. It shares the linker and the random generator of ``augmenter``."""

    augmenter: Augmenter
    corpus_size: int  # a small corpus gets more passes, or the gate's prior would outweigh its rows

    def iter_datasets(self, dataset: LinkedDataset, model: NgramModel) -> Iterator[LinkedDataset]:
        """Yield each kind of hard negative for ``dataset``. ``model`` must have been fitted without its rows."""
        if not self.augmenter.type_lists:
            return
        for _ in range(AUGMENTATION.hard_negative_passes):
            yield self.add_common_phrases(dataset, model)
        yield self.add_request_titles(dataset)
        for _ in range(min(AUGMENTATION.min_distractor_rows // self.corpus_size + 1, AUGMENTATION.max_passes)):
            yield self.add_coincidences(dataset)
            yield self.join_messages(dataset)

    def add_common_phrases(self, dataset: LinkedDataset, model: NgramModel) -> LinkedDataset:
        """Link ``dataset`` as if the corpus's common phrases, and some clearly worded texts, were names."""
        augmenter = self.augmenter
        names = augmenter.sample_phrases(min(AUGMENTATION.hard_negative_phrases, len(augmenter.phrase_counts) // 2))
        margins = compute_label_margins(dataset.mentions.normalized, dataset.labels, model)
        is_sampled = augmenter.rng.random(len(dataset)) < AUGMENTATION.hard_negative_text_ratio
        names += compress(dataset.texts, is_sampled & (margins > AUGMENTATION.decisive_margin))
        return self._link_with_names(dataset, names, AUGMENTATION.hard_negative_weight)

    def add_request_titles(self, dataset: LinkedDataset) -> LinkedDataset:
        """Link ``dataset`` as if each of its texts were a name, however unclear its wording is."""
        return self._link_with_names(dataset, dataset.texts, self._scale_weight(AUGMENTATION.request_title_weight))

    def add_coincidences(self, dataset: LinkedDataset) -> LinkedDataset:
        """Link ``dataset`` as if a large catalogue had been imported: it has most words, and a few other substrings."""
        augmenter, texts = self.augmenter, dataset.mentions.normalized.decode_texts()
        window = AUGMENTATION.max_coincidence_tokens
        phrases = list(dict.fromkeys(phrase for text in texts for phrase in iter_phrases(text, window)))
        is_word = np.array(get_zipf_frequencies(phrases)) > 0
        probabilities = np.where(is_word, AUGMENTATION.word_match_probability, AUGMENTATION.substring_match_probability)
        # A catalogue has few types, so its mentions in one text agree with each other.
        types = [augmenter.sample_type() for _ in range(AUGMENTATION.coincidence_type_count)]
        names = compress(phrases, augmenter.rng.random(len(phrases)) < probabilities)
        linker = augmenter.linker.with_names([Fact(name, augmenter.choose_item(types)) for name in names])
        # A large corpus has real coincidences, and synthetic ones only make its gate distrust new entities.
        return dataset.link(linker, self._scale_weight(AUGMENTATION.coincidence_weight, exponent=2))

    def join_messages(self, dataset: LinkedDataset) -> LinkedDataset:
        """Return long messages, each of which joins a log-uniform number of rows of one label."""
        rng, texts = self.augmenter.rng, []
        first_rows = rng.integers(len(dataset), size=math.ceil(AUGMENTATION.long_message_ratio * len(dataset)))
        for label in dataset.labels[first_rows]:
            row_count = round(2 * (AUGMENTATION.max_long_message_rows / 2) ** rng.random())
            rows = rng.permutation((dataset.labels == label).nonzero()[0])[:row_count]
            texts.append(", ".join(dataset.texts[row] for row in rows)[: AUGMENTATION.max_long_message_length])
        messages = Dataset(texts, dataset.labels[first_rows], dataset.languages[first_rows])
        return messages.link(self.augmenter.linker, self._scale_weight(AUGMENTATION.long_message_weight))

    def _scale_weight(self, weight: float, exponent: int = 1) -> float:
        """Bound the total weight of a kind, or in a large corpus it would outweigh the substituted entities."""
        return weight * min(1, AUGMENTATION.min_distractor_rows / self.corpus_size) ** exponent

    def _link_with_names(self, dataset: LinkedDataset, names: Iterable[str], weight: float) -> LinkedDataset:
        names = (name for name in dict.fromkeys(names) if len(name) <= AUGMENTATION.max_phrase_text_length)
        facts = [Fact(name, self.augmenter.sample_type()) for name in names]
        return dataset.link(self.augmenter.linker.with_names(facts), weight)
