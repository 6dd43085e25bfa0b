"""Data augmentation: entity substitution and synthetic out-of-scope examples."""

import re
import string
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, cycle, islice
from typing import NamedTuple

import numpy as np

from kbgate.kb.facts import Fact
from kbgate.kb.redirects import RedirectTable
from kbgate.kb.store import KnowledgeBase
from kbgate.linking.linker import Linker
from kbgate.model.calibration import FloatArray, get_row_maxima
from kbgate.model.gate_features import MentionFeaturizer
from kbgate.model.ngrams import NgramModel
from kbgate.text.normalization import NormalizedTexts, normalize_batch, normalize_text
from kbgate.text.phonetics import misrecognize
from kbgate.training.dataset import NO_LABEL, Dataset, IntArray, LinkedDataset, Mask
from kbgate.training.gate import compute_mention_coverage, count_name_occurrences
from kbgate.training.hyperparameters import AUGMENTATION

_TOKEN_PATTERN = re.compile(r"[^\W\u2e80-\uffff]+|\w")  # a word, or one character of a script without spaces
_MASKED_SLOT = "\ufffd" * 3


class Template(NamedTuple):
    """A training row with a slot in place of its entity."""

    prefix: str
    suffix: str
    label: int
    language: int
    types: Sequence[str]  # the raw types that may fill the slot
    is_short: bool  # the entity covered most of the text


class EntitySampler:
    """A random sample of the names of each raw type in a KB."""

    def __init__(self, kb: KnowledgeBase, seed: int) -> None:
        self.names = kb.sample_names(AUGMENTATION.names_per_type, seed)
        self.types_by_domain = defaultdict[str, list[str]](list)
        redirects = RedirectTable(kb.get_redirects())
        for raw_type in sorted(filter(self.names.get, self.names)):
            for domain in redirects.get_domains(raw_type):
                self.types_by_domain[domain].append(raw_type)


@dataclass
class Augmenter:
    """Generates rows that simulate future KB additions. The order of its random draws determines the trained model."""

    sampler: EntitySampler
    linker: Linker  # has no providers, so synthetic texts reach no external service
    featurizer: MentionFeaturizer
    label_probabilities: FloatArray  # [domain, label]
    phrase_counts: Counter[str]
    rng: np.random.Generator

    def substitute_entities(self, dataset: LinkedDataset, model: NgramModel, limit: int | None = None) -> LinkedDataset:
        """Return up to ``limit`` rows with a new entity: of the same domain, or of any if the context is neutral."""
        templates = self._sample_templates(dataset)
        is_neutral = ~self._has_decisive_context(templates, model)
        templates = self._add_neutral_templates(dataset, templates, is_neutral, AUGMENTATION.neutral_template_ratio)
        templates = [templates[index] for index in self.rng.permutation(len(templates))[:limit]]
        facts = self._sample_entities(templates)
        return self._fill_templates(templates, facts, AUGMENTATION.entity_substitution_weight)

    def substitute_gate_entities(
        self, dataset: LinkedDataset, model: NgramModel, *, misrecognized: bool = False
    ) -> LinkedDataset:
        """Return rows like those of ``substitute_entities`` with more neutral contexts, optionally misrecognized."""
        templates = self._sample_templates(dataset)
        is_neutral = ~self._has_decisive_wording(templates, model)
        templates = self._add_neutral_templates(dataset, templates, is_neutral, AUGMENTATION.gate_neutral_ratio)
        facts = self._sample_entities(templates)
        names = [misrecognize(fact.name, self.rng) if misrecognized else fact.name for fact in facts]
        weight = AUGMENTATION.misrecognition_weight if misrecognized else AUGMENTATION.entity_substitution_weight
        return self._fill_templates(templates, facts, weight, names)

    def substitute_mistyped_entities(self, dataset: LinkedDataset, model: NgramModel) -> LinkedDataset:
        """Return rows whose wording determines the label, and whose entity the KB lists under a random type only."""
        templates = self._sample_templates(dataset)
        templates = list(compress(templates, self._has_decisive_wording(templates, model)))
        names = [self._splice_names(self.choose_item(template.types)) for template in templates]
        facts = [Fact(name, self.sample_type()) for name in names]
        return self._fill_templates(templates, facts, AUGMENTATION.mistyped_entity_weight)

    def substitute_phrases(self, dataset: LinkedDataset, model: NgramModel) -> LinkedDataset:
        """Return rows whose entity is a common phrase, in contexts that determine the label."""
        templates = self._sample_templates(dataset)[::2] if self.phrase_counts else []
        templates = list(compress(templates, self._has_decisive_context(templates, model)))
        pairs = zip(self.sample_phrases(len(templates)), templates, strict=True)
        facts = [Fact(phrase, self.choose_item(template.types)) for phrase, template in pairs]
        return self._fill_templates(templates, facts, AUGMENTATION.phrase_substitution_weight)

    @cached_property
    def type_lists(self) -> list[list[str]]:
        """The raw types of each of the model's domains that has names in the KB."""
        domains = self.featurizer.encoder.domain_vectorizer.vocabulary
        return [types for domain in domains if (types := self.sampler.types_by_domain[domain])]

    def sample_type(self) -> str:
        """Return a raw type of a uniformly sampled domain."""
        return self.choose_item(self.choose_item(self.type_lists))

    def sample_phrases(self, count: int) -> list[str]:
        """Return ``count`` of the corpus's common phrases, weighted by frequency and length."""
        if not count:
            return []
        phrases = list(self.phrase_counts)
        weights = np.array([len(phrase) * frequency for phrase, frequency in self.phrase_counts.items()])
        return [phrases[index] for index in self.rng.choice(len(phrases), count, p=weights / weights.sum())]

    def choose_item[T](self, items: Sequence[T]) -> T:
        """Return a random one of ``items``."""
        return items[int(self.rng.integers(len(items)))]

    def _add_neutral_templates(
        self, dataset: LinkedDataset, templates: list[Template], is_neutral: Mask, ratio: float
    ) -> list[Template]:
        """Return ``templates`` and ``ratio`` times as many neutral ones, whose label follows their entity's domain."""
        neutral = [template for template in compress(templates, is_neutral) if template.is_short]
        empty = Template("", "", NO_LABEL, int(dataset.languages[0]), (), True)
        neutral += [empty] * (1 + len(neutral) // AUGMENTATION.neutral_templates_per_empty)
        routes = self._routes * max(1, round(ratio * len(templates) / max(len(self._routes), 1)))
        return templates + [self.choose_item(neutral)._replace(label=label, types=types) for label, types in routes]

    def _sample_entities(self, templates: Sequence[Template]) -> list[Fact]:
        return [self._sample_entity(self.choose_item(template.types)) for template in templates]

    def _has_decisive_wording(self, templates: Sequence[Template], model: NgramModel) -> Mask:
        """Return which ``templates`` determine their label by their own n-grams, without the label prior."""
        texts = [template.prefix + _MASKED_SLOT[0] + template.suffix for template in templates]
        labels = np.array([template.label for template in templates], np.int64)
        normalized = normalize_batch(texts or [""], self.linker.normalization)
        margins = compute_label_margins(normalized, labels, replace(model, bias=0 * model.bias))
        return margins > AUGMENTATION.decisive_wording_margin

    def _has_decisive_context(self, templates: Sequence[Template], model: NgramModel) -> Mask:
        """Return which ``templates`` determine their label when the slot is masked."""
        texts = [template.prefix + _MASKED_SLOT + template.suffix for template in templates]
        labels = np.array([template.label for template in templates], np.int64)
        margins = compute_label_margins(normalize_batch(texts or [""], self.linker.normalization), labels, model)
        return margins > AUGMENTATION.decisive_margin

    def _sample_templates(self, dataset: LinkedDataset) -> list[Template]:
        """Make a template from each row's likeliest entity, and oversample rare (domain, label) pairs."""
        mentions, encoder = dataset.mentions, self.featurizer.encoder
        vectors, indices = encoder.encode_type_sets(mentions)
        label_affinities = self.featurizer.affinities[:, dataset.labels[mentions.rows]].T
        affinities = vectors[indices, : encoder.n_domains] * label_affinities
        coverage, top_affinities = compute_mention_coverage(mentions), get_row_maxima(affinities)
        is_eligible = (top_affinities > AUGMENTATION.min_slot_affinity) & (coverage >= AUGMENTATION.min_slot_coverage)
        is_eligible &= count_name_occurrences(mentions) <= AUGMENTATION.max_slot_frequency
        priorities, slots = top_affinities * (mentions.ends - mentions.starts) * mentions.scores, {}
        for mention in sorted(is_eligible.nonzero()[0], key=priorities.__getitem__):
            name = dataset.texts[mentions.rows[mention]][mentions.starts[mention] : mentions.ends[mention]]
            if self.phrase_counts[normalize_text(name)] <= AUGMENTATION.max_slot_frequency:
                slots[mentions.rows[mention]] = mention
        groups = defaultdict[tuple[str, int], list[Template]](list)
        for row, mention in slots.items():
            domain, text = encoder.domain_vectorizer.vocabulary[affinities[mention].argmax()], dataset.texts[row]
            if types := self.sampler.types_by_domain[domain]:
                raw_types = mentions.type_sets[mentions.type_set_ids[mention]].types
                slot_types = [raw_type for raw_type in raw_types if raw_type in types]
                context = text[: mentions.starts[mention]], text[mentions.ends[mention] :]
                is_short = coverage[mention] >= AUGMENTATION.short_template_coverage
                template = Template(*context, dataset.labels[row], dataset.languages[row], types, is_short)
                groups[domain, template.label] += [template, template._replace(types=slot_types or types)]
        scale, exponent = AUGMENTATION.templates_per_group, AUGMENTATION.template_group_exponent
        repeated_groups = (group for group in groups.values() for _ in range(int(scale * len(group) ** exponent)))
        return list(map(self.choose_item, repeated_groups))

    @cached_property
    def _routes(self) -> list[tuple[int, list[str]]]:
        """The label and raw types of each domain that belongs to a single label."""
        domains, labels = self.featurizer.encoder.domain_vectorizer.vocabulary, self.label_probabilities.argmax(1)
        is_unambiguous = get_row_maxima(self.label_probabilities) > AUGMENTATION.min_route_probability
        is_unambiguous &= self.featurizer.affinities[np.arange(len(labels)), labels] > AUGMENTATION.min_route_affinity
        routes = compress(zip(labels.tolist(), domains, strict=True), is_unambiguous)
        return [(label, types) for label, domain in routes if (types := self.sampler.types_by_domain[domain])]

    def _sample_entity(self, raw_type: str) -> Fact:
        """Sample a name, or splice two, because the training rows may contain every name of a small KB."""
        names = self.sampler.names[raw_type]
        is_small = len(names) < AUGMENTATION.names_per_type
        probability = AUGMENTATION.small_type_splice_probability if is_small else AUGMENTATION.splice_probability
        is_spliced = self.rng.random() < probability
        return Fact(self._splice_names(raw_type) if is_spliced else self.choose_item(names), raw_type)

    def _splice_names(self, raw_type: str) -> str:
        first, second = (self.choose_item(self.sampler.names[raw_type]) for _ in range(2))
        return first[: (len(first) + 1) // 2] + second[len(second) // 2 :][::-1]

    def _fill_templates(
        self, templates: list[Template], facts: list[Fact], weight: float, names: Sequence[str] = ()
    ) -> LinkedDataset:
        """Fill ``templates`` with ``names``, by default those of ``facts``, and link them with ``facts``."""
        names = names or [fact.name for fact in facts]
        texts = [template.prefix + name + template.suffix for template, name in zip(templates, names, strict=True)]
        columns = np.array([(template.label, template.language) for template in templates], np.int64).reshape(-1, 2).T
        return Dataset(texts, *columns).link(self.linker.with_names(facts), weight)


def compute_label_margins(texts: NormalizedTexts, labels: IntArray, model: NgramModel) -> FloatArray:
    """Return the logit of each of ``labels`` minus the highest logit of another label, for ``texts``."""
    logits = model.compute_logits(model.table.transform(texts))[: len(labels)]
    targets = np.arange(len(labels)), labels
    label_logits, logits[targets] = logits[targets], -np.inf
    return label_logits - get_row_maxima(logits)


def iter_phrases(text: str, max_tokens: int) -> Iterator[str]:
    """Yield the token n-grams of ``text`` that have several characters and up to ``max_tokens`` tokens."""
    spans = [token.span() for token in _TOKEN_PATTERN.finditer(text[: AUGMENTATION.max_phrase_text_length])]
    for first, (start, _) in enumerate(spans):
        yield from (text[start:end] for _, end in spans[first : first + max_tokens] if end - start > 1)


def count_common_phrases(texts: Sequence[str], rng: np.random.Generator) -> Counter[str]:
    """Return the document frequency of each token n-gram that occurs in several of a sample of ``texts``."""
    sample = [texts[index] for index in rng.permutation(len(texts))[: AUGMENTATION.max_phrase_rows].tolist()]
    counts = Counter[str]()
    for text in dict.fromkeys(normalize_batch(sample).decode_texts()):
        counts.update(dict.fromkeys(iter_phrases(text, AUGMENTATION.max_phrase_tokens), 1))
    return Counter({phrase: count for phrase, count in counts.items() if count > 1})


def generate_noise(corpus: Dataset, count: int, rng: np.random.Generator) -> Dataset:
    """Return ``count`` out-of-scope rows: random strings, possibly empty, of corpus characters or ASCII letters."""
    frequencies = Counter("".join(corpus.texts[:: len(corpus) // AUGMENTATION.noise_alphabet_rows + 1]) or " ")
    weights = np.sqrt(list(frequencies.values()))
    alphabets = [(list(frequencies), weights / weights.sum())] * 2 + [(list(string.ascii_lowercase + "    "), None)]
    max_length = int(np.clip(np.median([len(text) for text in corpus.texts]), *AUGMENTATION.noise_length_bounds))
    texts = [
        "".join(rng.choice(characters, rng.integers(max_length + 1), p=probabilities))
        for characters, probabilities in islice(cycle(alphabets), count)
    ]
    return Dataset(texts, np.full(count, NO_LABEL), rng.choice(corpus.languages, count))


def generate_keyboard_noise(corpus: Dataset, count: int, rng: np.random.Generator) -> Dataset:
    """Return ``count`` out-of-scope rows, each drawn from a few ASCII characters, as when a few keys are mashed."""
    characters = list(3 * string.ascii_lowercase + string.digits + string.punctuation)
    alphabets = ([*rng.choice(characters, rng.integers(2, 7)), " "] for _ in range(count))
    texts = ["".join(rng.choice(alphabet, rng.integers(2, 17))) for alphabet in alphabets]
    return Dataset(texts, np.full(count, NO_LABEL), rng.choice(corpus.languages, count))
