"""Ranking KB names by how often they match a corpus, and how often their domains contradict the label."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice, tee
from typing import Any, Literal

from kbgate.files.corpus import Example
from kbgate.linking.batching import batch_texts
from kbgate.linking.linker import Linker
from kbgate.linking.mentions import Mention
from kbgate.progress import track_task
from kbgate.text.normalization import normalize_names

_MIN_RATIO_TO_TOP_LABEL = 0.25


@dataclass(frozen=True, slots=True)
class NameAudit:
    """The count of rows that a name matches (``fires``), and of those whose label its domains support or contradict."""

    name: str
    fires: int
    helps: int
    misleads: int
    score: float
    domains: tuple[str, ...]
    example: str

    def to_json(self) -> dict[str, Any]:
        """Return an item of ``kb audit --json``."""
        counts = {"fires": self.fires, "helps": self.helps, "misleads": self.misleads}
        return {"name": self.name, **counts, "score": self.score, "domains": self.domains, "example": self.example}


@dataclass(slots=True)
class _NameCounts:
    mention: Mention
    row_count: int = 0
    label_counts: Counter[str] = field(default_factory=Counter)
    text_by_label: dict[str | None, str] = field(default_factory=dict)


def audit(examples: Iterable[Example], linker: Linker, *, by: Literal["harm", "fires"] = "harm") -> list[NameAudit]:
    """Rank the names that match ``examples`` by ``fires``, or by harm (``misleads - helps``) and then ``fires``."""
    names, corpus_counts = _count_matches(examples, linker)
    domain_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for name in names:
        for domain in name.mention.domains:
            domain_counts[domain].update(name.label_counts)

    audits = []
    for name in names:
        mention, counts = name.mention, name.label_counts
        supported: set[str] = set()
        for domain in mention.domains:  # leave the name's own rows out, or a frequent name would support itself
            supported |= _infer_domain_labels(domain, domain_counts[domain] - counts, corpus_counts)
        helps = sum(counts[label] for label in supported)
        misled = Counter({label: count for label, count in counts.items() if supported and label not in supported})
        text = name.text_by_label[misled.most_common(1)[0][0]] if misled else next(iter(name.text_by_label.values()))
        audits.append(
            NameAudit(mention.text, name.row_count, helps, misled.total(), mention.score, mention.domains, text)
        )
    audits.sort(key=lambda entry: (entry.helps - entry.misleads if by == "harm" else 0, -entry.fires, entry.name))
    return audits


def _count_matches(examples: Iterable[Example], linker: Linker) -> tuple[list[_NameCounts], Counter[str]]:
    names: dict[str, _NameCounts] = {}
    corpus_counts: Counter[str] = Counter()
    with track_task("Auditing") as advance:
        text_examples, pending_examples = tee(examples)
        for texts in batch_texts(example.text for example in text_examples):
            batch, mentions_by_row = list(islice(pending_examples, len(texts))), linker.link_many(texts)
            mention_texts = [mention.text for mentions in mentions_by_row for mention in mentions]
            keys = iter(normalize_names(mention_texts, linker.normalization))
            for example, mentions in zip(batch, mentions_by_row, strict=True):
                labels = [] if example.label is None else [example.label]
                corpus_counts.update(labels)
                for key, mention in {next(keys): mention for mention in mentions}.items():
                    name = names.get(key) or names.setdefault(key, _NameCounts(mention))
                    name.row_count += 1
                    name.label_counts.update(labels)
                    name.text_by_label.setdefault(example.label, example.text)
            advance(len(batch))
    return list(names.values()), corpus_counts


def _infer_domain_labels(domain: str, counts: Counter[str], corpus_counts: Counter[str]) -> set[str]:
    """Return ``domain`` if it is a label, or else the frequent labels of ``counts`` whose lift is at least 1."""
    if domain in corpus_counts:
        return {domain}
    min_count = _MIN_RATIO_TO_TOP_LABEL * max(counts.values(), default=0)
    total, corpus_total = counts.total(), corpus_counts.total()
    frequent_labels = (label for label, count in counts.items() if count >= min_count)
    return {label for label in frequent_labels if counts[label] / total >= corpus_counts[label] / corpus_total}
