"""Validation of labelled data before training."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

from kbgate.atomic_io import PathLike
from kbgate.files.columns import TableOptions
from kbgate.files.corpus import CorpusSource, Example, read_corpus
from kbgate.files.row_batch import iter_batch_slices
from kbgate.files.tables import DEFAULT_TABLE_OPTIONS
from kbgate.formatting import format_list
from kbgate.linking.linker import Linker
from kbgate.pipelines.opening import open_linker
from kbgate.progress import track_task
from kbgate.text.normalization import normalize_batch, normalize_text

logger = logging.getLogger(__name__)

MIN_CLASS_ROWS = 5
MAX_QUOTED_TEXT_LENGTH = 60
# In descending order of severity, which is the order of a report.
FINDING_KINDS = {
    "one-label": "corpus with a single label",
    "conflict": "row(s) whose text has another label elsewhere",
    "label-error": "row(s) whose label a cross-validated model disputes",
    "span-invalid": "row(s) whose span labels cannot be read",
    "span-range": "row(s) with a span that is out of range",
    "span-overlap": "row(s) with overlapping spans",
    "span-conflict": "row(s) with conflicting span labels",
    "span-boundary": "row(s) with a span that starts or ends inside a word",
    "slot-spelling": "slot(s) that differ from another only by case or spacing",
    "label-spelling": "label(s) that differ from another only by case or spacing",
    "leak": "dev row(s) that are also in the training data",
    "unseen-label": "dev label(s) with no training rows",
    "unseen-slot": "dev slot(s) with no training spans",
    "tiny-class": f"label(s) with fewer than {MIN_CLASS_ROWS} rows",
    "duplicate": "duplicate row(s)",
}

_INSIDE_WORD = re.compile(r"(?<=[A-Za-z])[a-z]")

type _Groups = dict[Hashable, list[Example]]


@dataclass(frozen=True, slots=True)
class CorpusFinding:
    """A data error at ``line`` of ``path``. ``kind`` is a key of ``FINDING_KINDS``.

    Only a finding of kind ``label-error`` has ``text``, ``label`` and ``likely_label``.
    """

    kind: str
    path: str
    line: int
    message: str
    text: str | None = None
    label: str | None = None
    likely_label: str | None = None

    def to_json(self) -> dict[str, Any]:
        """Return an item of ``findings`` in ``check --json``."""
        fields = {"kind": self.kind, "path": self.path, "line": self.line, "message": self.message}
        label_fields = {"text": self.text, "label": self.label, "likely_label": self.likely_label}
        return fields if self.text is None else fields | label_fields

    def __str__(self) -> str:
        return f"{self.path}, line {self.line}: {self.message}"


class LabelCoverage(NamedTuple):
    """How many rows of ``label`` mention a KB name, and the most frequent domain of those rows."""

    label: str
    row_count: int
    covered_count: int
    top_domain: str | None


@dataclass(frozen=True)
class CheckReport:
    """The findings in descending order of severity, and per-label KB coverage if a KB was passed."""

    row_count: int
    label_count: int
    findings: tuple[CorpusFinding, ...]
    coverage: tuple[LabelCoverage, ...]

    def to_dict(self) -> dict[str, Any]:
        """Return the output of ``kbgate check --json``."""
        findings = [finding.to_json() for finding in self.findings]
        coverage = [
            {"label": label, "rows": row_count, "covered": covered_count, "top_domain": top_domain}
            for label, row_count, covered_count, top_domain in self.coverage
        ]
        return {"rows": self.row_count, "labels": self.label_count, "findings": findings, "coverage": coverage}


def check(
    files: CorpusSource,
    *,
    dev: CorpusSource | None = None,
    kb: PathLike | None = None,
    options: TableOptions = DEFAULT_TABLE_OPTIONS,
    label_errors: bool = False,
) -> CheckReport:
    """Check the training data in ``files``, and optionally its overlap with ``dev`` and its coverage by ``kb``.

    ``label_errors`` also cross-validates a model, and reports the labels that it disputes.
    """
    train, dev_examples = read_corpus(files, options), [] if dev is None else read_corpus(dev, options, name="dev rows")
    return check_examples(train, dev_examples, None if kb is None else open_linker(kb), label_errors=label_errors)


def check_examples(
    train: Sequence[Example], dev: Sequence[Example] = (), linker: Linker | None = None, *, label_errors: bool = False
) -> CheckReport:
    """Check ``train`` and ``dev``, and measure KB coverage if ``linker`` is set."""
    train_groups, dev_groups = _group_examples(train), _group_examples(dev)
    findings = [*_check_texts(train, dev), *_check_labels(train_groups, dev_groups)]
    findings += [*_check_spans([*train, *dev]), *_check_slots(train, dev)]
    if label_errors and len(train_groups) > 1:
        findings += _check_label_errors(train, linker or Linker(None))
    findings.sort(key=lambda finding: list(FINDING_KINDS).index(finding.kind))
    coverage = _measure_coverage(train, linker) if linker else ()
    return CheckReport(len(train), len(train_groups), tuple(findings), coverage)


def log_findings(report: CheckReport) -> None:
    """Log one line for each kind of finding in ``report``, and one for its coverage."""
    counts = Counter(finding.kind for finding in report.findings)
    for kind, count in counts.items():
        first = next(finding for finding in report.findings if finding.kind == kind)
        logger.warning("Found %d %s. The first: %s", count, FINDING_KINDS[kind], first)
    if len(report.findings) > len(counts):
        logger.warning("Run kbgate check on the same files to list them all.")
    if report.coverage:
        covered_count = sum(entry.covered_count for entry in report.coverage)
        logger.info("%d of the %d training rows mention a name in the KB.", covered_count, report.row_count)


def _check_texts(train: Sequence[Example], dev: Sequence[Example]) -> Iterator[CorpusFinding]:
    first_by_text: dict[str, Example] = {}
    first_by_text_and_label: dict[tuple[str, str | None], Example] = {}
    for example, key in zip(train, _normalize_texts(train), strict=True):
        first = first_by_text.get(key)
        if first is None:
            first_by_text[key] = example
        elif original := (first if first.label == example.label else first_by_text_and_label.get((key, example.label))):
            yield _make_finding("duplicate", example, f"{_quote_text(example)} repeats {_format_location(original)}.")
        else:
            first_by_text_and_label[key, example.label] = example
            yield _make_conflict(example, first)
    for example, key in zip(dev, _normalize_texts(dev), strict=True):
        if first := first_by_text.get(key):
            message = f"{_quote_text(example)} is also a training row, at {_format_location(first)}."
            yield _make_finding("leak", example, message)
            if first.label != example.label:
                yield _make_conflict(example, first)


def _make_conflict(example: Example, first: Example) -> CorpusFinding:
    message = f"{_quote_text(example)} is {example.label!r} here, but {first.label!r} at {_format_location(first)}."
    return _make_finding("conflict", example, message)


def _check_labels(train: _Groups, dev: _Groups) -> Iterator[CorpusFinding]:
    for label, examples in train.items():
        if len(train) == 1:
            yield _make_finding("one-label", examples[0], f"every row is {label!r}; training needs two or more labels.")
        if len(examples) < MIN_CLASS_ROWS:
            yield _make_finding("tiny-class", examples[0], f"the label {label!r} has only {len(examples)} row(s).")
    unseen = [examples for label, examples in dev.items() if label not in train]
    for first, *_ in unseen:
        yield _make_finding("unseen-label", first, f"the label {first.label!r} has no training rows.")
    by_frequency = [examples[0] for examples in [*sorted(train.values(), key=len, reverse=True), *unseen]]
    for canonical, *variants in _group_examples(by_frequency, lambda row: _normalize_label(str(row.label))).values():
        for variant in variants:
            message = f"the label {variant.label!r} resembles {canonical.label!r} at {_format_location(canonical)}."
            yield _make_finding("label-spelling", variant, message)


def _check_label_errors(train: Sequence[Example], linker: Linker) -> Iterator[CorpusFinding]:
    from kbgate.pipelines.feedback.label_errors import find_label_errors  # imports the training code

    for example, likely_label, likely_score, label_score in find_label_errors(train, linker):
        message = (
            f"{_quote_text(example)} is labeled {example.label!r} (score {label_score:.3f}), "
            f"but {likely_label!r} is likelier ({likely_score:.3f})."
        )
        yield CorpusFinding(
            "label-error", example.path, example.line, message, example.text, example.label, likely_label
        )


def _check_spans(examples: Sequence[Example]) -> Iterator[CorpusFinding]:
    yield from (_make_finding(row.span_error.kind, row, row.span_error.message) for row in examples if row.span_error)
    annotated = [example for example in examples if example.entities is not None]
    first_by_text: dict[str, Example] = {}
    for example, key in zip(annotated, _normalize_texts(annotated), strict=True):
        for span in example.entities or ():
            if _INSIDE_WORD.match(example.text, span.start) or _INSIDE_WORD.match(example.text, span.end):
                message = f"in {_quote_text(example)}, {span.describe(example.text)} splits a word. Check its offsets."
                yield _make_finding("span-boundary", example, message)
                break
        first = first_by_text.setdefault(key, example)
        if first is not example and _get_span_signature(example) != _get_span_signature(first):
            message = (
                f"{_quote_text(example)} has {_describe_spans(example)} here, but {_describe_spans(first)} at "
                f"{_format_location(first)}."
            )
            yield _make_finding("span-conflict", example, message)


def _get_span_signature(example: Example) -> list[tuple[object, ...]]:
    """Return the span labels in a form that does not depend on the text's spelling or on the names of the groups."""
    spans, group_numbers = example.entities or (), dict[str | None, int]({None: 0})
    starts = (0, *(span.end for span in spans))
    return [
        (
            *(
                "".join(normalize_text(part).split())
                for part in (example.text[start : span.start], example.text[span.start : span.end])
            ),
            span.learned_slot,
            group_numbers.setdefault(span.group, len(group_numbers)),
        )
        for start, span in zip(starts, spans, strict=False)
    ]


def _describe_spans(example: Example) -> str:
    return format_list((span.describe(example.text) for span in example.entities or ()), 5) or "no spans"


def _check_slots(train: Sequence[Example], dev: Sequence[Example]) -> Iterator[CorpusFinding]:
    counts = Counter(span.learned_slot for example in train for span in example.entities or ())
    first_by_slot: dict[str, Example] = {}
    for example in (*train, *dev):
        for span in example.entities or ():
            first_by_slot.setdefault(span.learned_slot, example)
    canonical_slots: dict[str, str] = {}
    for slot in sorted(first_by_slot, key=lambda slot: -counts[slot]):
        if (canonical := canonical_slots.setdefault(_normalize_label(slot), slot)) != slot:
            message = f"the slot {slot!r} resembles {canonical!r} at {_format_location(first_by_slot[canonical])}."
            yield _make_finding("slot-spelling", first_by_slot[slot], message)
        elif counts and slot not in counts:
            yield _make_finding("unseen-slot", first_by_slot[slot], f"the slot {slot!r} has no training spans.")


def _measure_coverage(train: Sequence[Example], linker: Linker) -> tuple[LabelCoverage, ...]:
    covered_counts: Counter[str] = Counter()
    domain_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    with track_task("Linking", len(train)) as advance:
        for batch in _iter_batches(train):
            mentions = linker.link_batch([example.text for example in batch])
            row_domains: defaultdict[int, set[str]] = defaultdict(set)
            for row, type_set_id in zip(mentions.rows.tolist(), mentions.type_set_ids.tolist(), strict=True):
                row_domains[row].update(mentions.type_sets[type_set_id].domains)
            for row, domains in row_domains.items():
                covered_counts[str(batch[row].label)] += 1
                domain_counts[str(batch[row].label)].update(sorted(domains))
            advance(len(batch))
    top_domains = {label: counts.most_common(1)[0][0] for label, counts in domain_counts.items() if counts}
    sizes = sorted(Counter(str(example.label) for example in train).items())
    return tuple(LabelCoverage(label, size, covered_counts[label], top_domains.get(label)) for label, size in sizes)


def _normalize_texts(examples: Sequence[Example]) -> Iterator[str]:
    for batch in _iter_batches(examples):
        for text in normalize_batch([example.text for example in batch]).decode_texts():
            yield " ".join(text.split())


def _iter_batches(examples: Sequence[Example]) -> Iterator[Sequence[Example]]:
    return (examples[rows] for rows in iter_batch_slices(len(example.text) for example in examples))


def _normalize_label(label: str) -> str:
    return re.sub(r"[\s_-]|[.。]$", "", normalize_text(label))


def _group_examples(examples: Iterable[Example], key: Callable[[Example], Hashable] = attrgetter("label")) -> _Groups:
    groups: defaultdict[Hashable, list[Example]] = defaultdict(list)
    for example in examples:
        groups[key(example)].append(example)
    return dict(groups)


def _make_finding(kind: str, example: Example, message: str) -> CorpusFinding:
    return CorpusFinding(kind, example.path, example.line, message)


def _format_location(example: Example) -> str:
    return f"{example.path}, line {example.line}"


def _quote_text(example: Example) -> str:
    return repr(example.text[:MAX_QUOTED_TEXT_LENGTH] + ("…" if len(example.text) > MAX_QUOTED_TEXT_LENGTH else ""))
