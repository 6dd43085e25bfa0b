"""Training a task's slot tagger from the rows that have span labels."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kbgate.errors import KbgateError
from kbgate.files.corpus import Example
from kbgate.formatting import format_count, format_list
from kbgate.kb.redirects import RedirectTable
from kbgate.linking.linker import Linker
from kbgate.linking.mentions import TypeSet
from kbgate.model.slot_features import MatchEncoder
from kbgate.model.slots import SlotTagger
from kbgate.model.type_features import TypeSetEncoder
from kbgate.text.normalization import DEFAULT_NORMALIZATION
from kbgate.training.settings import BaseSettings
from kbgate.training.slot_augmentation import collect_slot_values, substitute_values, tie_slots_to_types
from kbgate.training.slot_crf import fit_crf
from kbgate.training.slot_data import RowEncoder, SlotRow, Span
from kbgate.training.slot_hyperparameters import SLOT_AUGMENTATION, SLOT_CRF, SLOT_TYPES

logger = logging.getLogger(__name__)

MAX_SLOT_COUNT = 500


def collect_slot_names(examples: Sequence[Example]) -> list[str]:
    """Return the sorted slots of ``examples``, and reject more than ``MAX_SLOT_COUNT``."""
    names = sorted({span.slot for example in examples for span in _get_spans(example) or ()})
    if len(names) > MAX_SLOT_COUNT:
        raise KbgateError(
            f"The training rows have {len(names):,} slots ({format_list(names, 3)}), and the limit is "
            f"{MAX_SLOT_COUNT}. Check that each span's slot is a slot name and not its value."
        )
    return names


def fit_slot_tagger(
    examples: Sequence[Example],
    labels: Sequence[str],
    linker: Linker,
    settings: BaseSettings,
    backbone_directory: Path | None,
) -> SlotTagger | None:
    """Fit a tagger to the ``examples`` of one task, or return None if they have no span.

    ``linker`` must have no providers. Without ``backbone_directory`` the tagger is the CRF alone.
    """
    if not (slot_names := collect_slot_names(examples)):
        return None
    label_ids = {label: index for index, label in enumerate(labels)}
    all_rows = [SlotRow(example.text, label_ids[str(example.label)], _get_spans(example)) for example in examples]
    rows, seed = [row for row in all_rows if row.spans is not None], settings.seed
    logger.info("Learning %s from %s.", format_count(len(slot_names), "slot"), format_count(len(rows), "row"))
    names, redirects = {}, RedirectTable()
    if linker.kb:
        names = linker.kb.sample_names(SLOT_AUGMENTATION.names_per_type, seed)
        redirects = RedirectTable(linker.kb.get_redirects())
    domains_by_type = {name: domains for name in sorted(names) if (domains := redirects.get_domains(name))}
    type_weights = tie_slots_to_types(collect_slot_values(rows), labels, linker, domains_by_type)
    synthetic = substitute_values(rows, type_weights, names, np.random.default_rng(seed))

    slot_ids, type_sets = (
        {name: index for index, name in enumerate(slot_names)},
        [dict[int, TypeSet]() for _ in slot_names],
    )
    for (slot, label_id), types in type_weights.items():
        reached = {domain for name in types for domain in redirects.get_domains(name)}
        type_sets[slot_ids[slot]][label_id] = TypeSet(tuple(sorted(types)), tuple(sorted(reached)))
    match_encoder = _build_match_encoder(rows, linker, [value for by_label in type_sets for value in by_label.values()])
    encoder = RowEncoder(linker, match_encoder, slot_ids, DEFAULT_NORMALIZATION)
    batches = encoder.encode_rows(rows)
    batches += encoder.encode_rows(synthetic[: SLOT_CRF.synthetic_row_count], SLOT_CRF.synthetic_weight)
    crf = fit_crf(batches, match_encoder, 2 * len(slot_names) + 1, len(labels), seed)
    network = None
    if backbone_directory:
        from kbgate.training.slot_network import SlotCorpus, fit_slot_network  # imports torch

        real, augmented = encoder.encode_rows(all_rows), encoder.encode_rows(synthetic)
        corpus = SlotCorpus(real, augmented, match_encoder, len(labels), len(crf.transitions))
        network = fit_slot_network(corpus, backbone_directory, settings)
    slotless_labels = _find_slotless_labels(rows)
    return SlotTagger(tuple(slot_names), type_sets, slotless_labels, encoder.normalization, match_encoder, crf, network)


def _get_spans(example: Example) -> list[Span] | None:
    if example.entities is None:
        return None
    return [Span(span.start, span.end, span.learned_slot) for span in example.entities]


def _build_match_encoder(rows: Sequence[SlotRow], linker: Linker, tied: Sequence[TypeSet]) -> MatchEncoder:
    """Use the most frequent domains and raw types in ``rows``, and those that are ``tied`` to a slot."""
    mentions = [mention for part in linker.link_many([row.text for row in rows], all_matches=True) for mention in part]
    vocabularies = []
    for field in ("domains", "types"):
        counts = Counter(term for mention in mentions for term in getattr(mention, field))
        terms = {term for term, _ in counts.most_common(SLOT_TYPES.max_vocabulary_size)}
        vocabularies.append(sorted(terms.union(*(getattr(type_set, field) for type_set in tied))))
    return MatchEncoder(TypeSetEncoder(*vocabularies))


def _find_slotless_labels(rows: Sequence[SlotRow]) -> list[int]:
    counts, with_spans = Counter(row.label_id for row in rows), {row.label_id for row in rows if row.spans}
    return sorted(label for label in counts.keys() - with_spans if counts[label] >= SLOT_TYPES.min_slotless_rows)
