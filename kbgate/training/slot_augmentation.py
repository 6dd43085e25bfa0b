"""Tying slots to KB types, and entity substitution for the slot tagger."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import batched

import numpy as np

from kbgate.linking.linker import Linker
from kbgate.text.phonetics import misrecognize
from kbgate.training.slot_data import SlotRow, Span
from kbgate.training.slot_hyperparameters import SLOT_AUGMENTATION, SLOT_TYPES

type SlotKey = tuple[str, int]  # a slot and a label ID: one slot, such as "name", can hold a film or an app
type TypeWeights = dict[SlotKey, dict[str, float]]

_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[^\W_a-z]+")
_FILLER_PATTERN = re.compile(r" [^\W\d]+|[\u3040-\u9fff]")  # a word with its space, or a CJK character
_GENERIC_SUFFIX_PATTERN = re.compile(r"(^|_)(name|title|names|titles)$|名称?$")


def collect_slot_values(rows: Sequence[SlotRow]) -> dict[SlotKey, list[str]]:
    """Return the distinct values of each slot under each label."""
    values = defaultdict[SlotKey, dict[str, None]](dict)
    for row in rows:
        for start, end, slot in row.spans or ():
            values[slot, row.label_id][row.text[start:end]] = None
    return {key: list(distinct) for key, distinct in values.items()}


def tie_slots_to_types(
    values: Mapping[SlotKey, list[str]],
    labels: Sequence[str],
    linker: Linker,
    domains_by_type: Mapping[str, Sequence[str]],
) -> TypeWeights:
    """Return the weighted KB types of each slot: those that its name gives, and those of its ``values``."""
    masses = {key: _sum_type_masses(slot_values, linker) for key, slot_values in values.items()}
    pooled_masses, pooled_counts = defaultdict[str, Counter[str]](Counter), Counter[str]()
    for key, mass in masses.items():
        pooled_masses[key[0]].update(mass)
        pooled_counts[key[0]] += len(values[key])
    named = {slot: _match_slot_name(slot, domains_by_type) for slot in pooled_counts}
    # Genres and dates often coincide with song titles, so a type must fit a slot nearly as well as the slot named
    # after that type.
    reference_ratios = defaultdict[str, float](float)
    for slot, names in named.items():
        for name in names:
            reference_ratios[name] = max(reference_ratios[name], pooled_masses[slot][name] / pooled_counts[slot])
    weights: TypeWeights = {}
    for (slot, label_id), mass in masses.items():
        prior = SLOT_TYPES.label_prior_values / pooled_counts[slot]
        total = len(values[slot, label_id]) + SLOT_TYPES.label_prior_values
        ratios = {name: (mass[name] + prior * pooled) / total for name, pooled in pooled_masses[slot].items()}
        cutoff = max(SLOT_TYPES.min_match_ratio, SLOT_TYPES.min_relative_mass * max(ratios.values(), default=0))
        tied = {
            name: ratio
            for name, ratio in ratios.items()
            if ratio >= max(cutoff, SLOT_TYPES.min_reference_ratio * reference_ratios[name] * (name not in named[slot]))
            and pooled_masses[slot][name] >= SLOT_TYPES.min_match_mass
        }
        implied = named[slot]
        if not _to_canonical_name(slot):  # a slot that is only called "name" holds the label's domain
            implied = {name for name, domains in domains_by_type.items() if labels[label_id] in domains}
        weights[slot, label_id] = dict.fromkeys(sorted(implied), cutoff) | tied
    return weights


def substitute_values(
    rows: Sequence[SlotRow], type_weights: TypeWeights, names: Mapping[str, list[str]], rng: np.random.Generator
) -> list[SlotRow]:
    """Return synthetic rows whose slot values are KB ``names`` of the slot's types, or its other training values."""
    templates, values = [row for row in rows if row.spans], collect_slot_values(rows)
    label_counts = Counter(row.label_id for row in templates)
    weights = np.array([label_counts[row.label_id] for row in templates]) ** SLOT_AUGMENTATION.label_frequency_exponent
    contexts = list(map(_get_context, templates))
    context_counts = Counter(contexts)
    weights *= np.array([context_counts[key] for key in contexts]) ** SLOT_AUGMENTATION.context_frequency_exponent
    count = min(SLOT_AUGMENTATION.max_row_count, SLOT_AUGMENTATION.max_rows_per_real_row * len(templates))
    name_pools = {key: _sample_names(types, names, rng) for key, types in type_weights.items()}
    synthetic = []
    for index in rng.choice(len(templates), count, p=weights / weights.sum()).tolist():
        row, text, position, spans, hidden = templates[index], "", 0, [], []
        for start, end, slot in sorted(row.spans or ()):
            key = slot, row.label_id
            value, is_hidden = _draw_value(row.text[start:end], values[key], name_pools.get(key, []), rng)
            text += row.text[position:start]
            spans.append(Span(len(text), len(text) + len(value), slot))
            hidden += spans[-1:] * is_hidden
            text, position = text + value, end
        synthetic.append(SlotRow(text + row.text[position:], row.label_id, spans, hidden))
    return _add_fillers(synthetic, rows, {name for pool in name_pools.values() for name in pool}, rng)


def _get_context(row: SlotRow) -> tuple[str, ...]:
    """Return the parts of the text of ``row`` that are outside its spans, and its slots."""
    edges = [0, *(edge for span in row.spans or () for edge in span[:2]), len(row.text)]
    return *(row.text[start:end] for start, end in batched(edges, 2)), *(span.slot for span in row.spans or ())


def _add_fillers(
    rows: list[SlotRow], real_rows: Sequence[SlotRow], names: set[str], rng: np.random.Generator
) -> list[SlotRow]:
    """Extend some ``rows`` that end in one of ``names``, so that a KB match marks a boundary in unseen contexts."""
    # Each distinct token is equally likely, so that the tagger cannot learn the fillers in place of the match.
    tokens = sorted({token for row in real_rows for token in _FILLER_PATTERN.findall(row.text)})
    for index in (rng.random(len(rows)) < SLOT_AUGMENTATION.filler_probability).nonzero()[0] if tokens else ():
        row, token_count = rows[index], 1 + rng.integers(SLOT_AUGMENTATION.max_filler_tokens)
        if row.spans and row.text[row.spans[-1].start :] in names and not row.hidden_spans:
            filler = "".join(tokens[token_index] for token_index in rng.integers(len(tokens), size=token_count))
            rows[index] = row._replace(text=row.text + filler)
    return rows


def _draw_value(original: str, values: list[str], names: list[str], rng: np.random.Generator) -> tuple[str, bool]:
    """Return a replacement for ``original``, and whether its KB match is withheld."""
    source_draw, item_draw, noise_draw = rng.random(3).tolist()
    if names and source_draw < SLOT_AUGMENTATION.kb_name_probability:
        name = names[int(item_draw * len(names))]
        if noise_draw < SLOT_AUGMENTATION.misrecognition_probability:
            return misrecognize(name, rng), False
        return name, noise_draw > 1 - SLOT_AUGMENTATION.hidden_match_probability
    keeps_original = source_draw > SLOT_AUGMENTATION.kb_name_probability + SLOT_AUGMENTATION.training_value_probability
    return original if keeps_original else values[int(item_draw * len(values))], False


def _sample_names(types: Mapping[str, float], names: Mapping[str, list[str]], rng: np.random.Generator) -> list[str]:
    """Return a pool of ``names`` in which each of ``types`` has a share proportional to its weight."""
    pool, total = [], sum(types.values())
    for raw_type, weight in types.items():
        if usable := [name for name in names.get(raw_type, ()) if len(name) <= SLOT_AUGMENTATION.max_name_length]:
            count = round(2 * SLOT_AUGMENTATION.names_per_type * weight / total)
            pool += [usable[index] for index in rng.integers(len(usable), size=count).tolist()]
    return pool


def _sum_type_masses(values: list[str], linker: Linker) -> Counter[str]:
    """Sum, by raw type, the scores of the mentions that cover a whole value. Common words have low scores."""
    masses: Counter[str] = Counter()
    for value, mentions in zip(values, linker.link_many(values), strict=True):
        for mention in mentions:
            if mention.text == value.strip():
                masses.update(dict.fromkeys(mention.types, mention.score))
    return masses


def _match_slot_name(slot: str, domains_by_type: Mapping[str, Sequence[str]]) -> set[str]:
    """Return the raw types that ``slot`` is named after: "song" for song_name, "city" for startLoc_city or city:to."""
    name = f"_{_to_canonical_name(slot.partition(':')[0])}"
    return {
        raw_type for raw_type in domains_by_type if name != "_" and name.endswith(f"_{_to_canonical_name(raw_type)}")
    }


def _to_canonical_name(name: str) -> str:
    return _GENERIC_SUFFIX_PATTERN.sub("", "_".join(_WORD_PATTERN.findall(name)).casefold())
