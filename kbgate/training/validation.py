"""Checks that run before any download or fit: labels, leaks between cells, adversaries and usable domains."""

import logging
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from kbgate.errors import KbgateError
from kbgate.files.corpus import Example
from kbgate.files.joint_corpus import Cell
from kbgate.formatting import format_count, format_list
from kbgate.linking.linker import Linker
from kbgate.linking.mentions import MentionBatch
from kbgate.model.type_features import get_distinct_type_set_ids
from kbgate.text.normalization import normalize_names
from kbgate.training.gate import match_domains_to_labels
from kbgate.training.settings import JointSettings

logger = logging.getLogger(__name__)

# By the adversary's target, "task" or "language": the classes of each language's or each task's discriminator.
type DiscriminatorClasses = dict[str, dict[int, list[int]]]

MAX_LABELS = 2_000
MAX_SHARED_TEXT_RATIO = 0.05  # between the cells of one adversary, before a warning


def collect_labels(cells: Sequence[Cell], out_of_scope: Collection[str]) -> tuple[str, ...]:
    """Return the sorted in-scope labels of one task's ``cells``, and check that its languages agree on them."""
    cell_labels = {str(cell): {str(row.label) for row in cell.train}.difference(out_of_scope) for cell in cells}
    labels = set.union(*cell_labels.values())
    paths = ", ".join(dict.fromkeys(row.path for cell in cells for row in cell.train if row.path)) or "The corpus"
    if len(labels) < 2:
        contents = f"only the label {min(labels)!r}" if labels else "no in-scope label"
        raise KbgateError(f"{paths} has {contents}. A classifier needs at least two labels: add rows for another.")
    if len(labels) > MAX_LABELS:
        raise KbgateError(f"{paths} has {len(labels):,} labels; the limit is {MAX_LABELS:,}. Check --label-column.")
    reference = max(cell_labels, key=lambda name: len(cell_labels[name]))
    for name, present in cell_labels.items():
        if not present:
            raise KbgateError(f"The cell {name} is empty: it has no in-scope row. Add rows, or remove it.")
        if 2 * len(unknown := present - cell_labels[reference]) > len(present):
            raise KbgateError(
                f"The labels of {name} differ from those of {reference}, which has no {_format_labels(unknown)}. "
                "A task has one label set: use the same labels in every language, or define separate tasks."
            )
    for name, present in cell_labels.items():
        if missing := labels - present:
            logger.warning("%s has no training rows for %s, which another language has.", name, _format_labels(missing))
    return tuple(sorted(labels))


def drop_unknown_labels(dev: Sequence[Example], labels: Collection[str]) -> list[Example]:
    """Return the ``dev`` rows whose label is in ``labels``, and warn about the others."""
    if unknown := [row for row in dev if row.label not in labels]:
        logger.warning(
            "Ignoring %s with a label that no training row has. The first: %s, line %d, %r. "
            "If that label is out of scope, pass it to --out-of-scope.",
            *(format_count(len(unknown), "dev row"), unknown[0].path, unknown[0].line, unknown[0].label),
        )
    return [row for row in dev if row.label in labels]


def check_out_of_scope(cells: Sequence[Cell], out_of_scope: Collection[str]) -> None:
    """Reject an ``out_of_scope`` label that no row has, which is probably misspelled."""
    for label in sorted(set(out_of_scope).difference(row.label for cell in cells for row in (*cell.train, *cell.dev))):
        raise KbgateError(f"No row has the out-of-scope label {label!r}. Check its spelling, or remove it.")


def remove_leaks(cells: Sequence[Cell]) -> list[Cell]:
    """Return ``cells`` without the training rows whose text is a dev or test row of another cell."""
    filtered = []
    for cell in cells:
        other_rows = [row for other in cells if other is not cell for row in (*other.dev, *other.test)]
        rows_by_key = dict(zip(_normalize_texts(other_rows), other_rows, strict=True))
        matches = [rows_by_key.get(key) for key in _normalize_texts(cell.train)] if other_rows else []
        if leaks := [(row, match) for row, match in zip(cell.train, matches, strict=False) if match]:
            row, match = leaks[0]
            message = (
                f"{len(leaks):,} training rows of {cell} are dev or test rows of another cell. "
                f"The first: {row.path}, line {row.line}, which is also {match.path}, line {match.line}."
            )
            if 2 * len(leaks) > len(cell.train):
                raise KbgateError(f"{message} Use the same train, dev and test split for every task.")
            logger.warning("%s They are excluded from training.", message)
            cell = replace(cell, train=[row for row, match in zip(cell.train, matches, strict=True) if not match])
        filtered.append(cell)
    return filtered


def select_adversaries(cells: Sequence[Cell], settings: JointSettings) -> DiscriminatorClasses:
    """Return the classes of each discriminator that has a nonzero loss weight and distinguishable ``cells``."""
    classes: DiscriminatorClasses = {"task": {}, "language": {}}
    for target, group, weight_name in (("task", "language", "alpha"), ("language", "task", "beta")):
        if not getattr(settings, weight_name):
            continue
        class_names, cells_by_group = sorted({getattr(cell, target) for cell in cells}), defaultdict(list)
        for cell in cells:
            cells_by_group[getattr(cell, group)].append(cell)
        for index, (name, members) in enumerate(sorted(cells_by_group.items())):
            if _has_distinct_texts(members, name):
                classes[target][index] = [class_names.index(getattr(cell, target)) for cell in members]
        if not classes[target]:
            cause = f"--{weight_name} has no adversary to train: no {group} has two {target}s with different texts"
            if weight_name in settings.model_fields_set:
                raise KbgateError(f"{cause}. Pass --{weight_name} 0, or add a cell.")
            logger.info("%s.", cause)
    return classes


def select_domains(linker: Linker, mentions: MentionBatch, labels: Sequence[str]) -> dict[str, str]:
    """Return the display name of each domain that occurs in ``mentions`` or has the name of one of ``labels``."""
    display_names = linker.kb.get_domain_displays() if linker.kb else {}
    usable = {domain for index in get_distinct_type_set_ids(mentions) for domain in mentions.type_sets[index].domains}
    usable.update(match_domains_to_labels(display_names, labels))
    if not usable:
        raise KbgateError(
            "No training row mentions a name in the knowledge base, and no domain has the name of a label, so the "
            "model cannot use it. Import names that the rows mention, redirect types to your labels, or omit --kb."
        )
    if unused := sorted(display_names.keys() - usable):
        message = "The model will ignore %s with no mention in the training rows and no label of the same name: %s."
        logger.warning(message, format_count(len(unused), "domain"), format_list(unused))
    return {domain: display_names.get(domain, domain) for domain in sorted(usable)}


def _has_distinct_texts(cells: Sequence[Cell], group_name: str) -> bool:
    text_sets = [set(_normalize_texts(cell.train)) for cell in cells]
    distinct_count = len(set.union(*text_sets))
    if len(set.intersection(*text_sets)) == distinct_count:
        return False
    if (shared_count := sum(map(len, text_sets)) - distinct_count) > MAX_SHARED_TEXT_RATIO * distinct_count:
        logger.warning("The cells of %s share %d texts, which no adversary can distinguish.", group_name, shared_count)
    return True


def _normalize_texts(examples: Sequence[Example]) -> list[str]:
    return normalize_names([example.text for example in examples])


def _format_labels(labels: Collection[str]) -> str:
    return format_list(map(repr, sorted(labels)), 5)
