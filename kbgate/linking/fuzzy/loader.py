"""Lazy loading of fuzzy indexes. Exact linking imports only this module of the package."""

import threading
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from kbgate.kb.fact_rows import convert_facts
from kbgate.kb.facts import Fact
from kbgate.kb.record_reader import RecordReader
from kbgate.kb.store import KnowledgeBase
from kbgate.linking.index import REQUEST_SOURCE
from kbgate.text.normalization import NormalizationOptions

if TYPE_CHECKING:
    from kbgate.linking.fuzzy.cache import CompiledFuzzyIndex
    from kbgate.linking.fuzzy.index import FuzzyIndex


class FuzzyLayer(NamedTuple):
    """A fuzzy index, without the ``stale_keys`` that a later layer replaces."""

    names: FuzzyIndex
    stale_keys: frozenset[str] = frozenset()
    base: FuzzyIndex | None = None  # the index that this one is an overlay of


class FuzzyIndexLoader:
    """Loads the index of the version of ``reader`` once, for all copies of a linker."""

    def __init__(
        self, kb: KnowledgeBase | None, reader: RecordReader | None, previous: FuzzyIndexLoader | None = None
    ) -> None:
        self._kb, self.reader = kb, reader
        self._lock = threading.Lock()
        self._compiled: CompiledFuzzyIndex | None = previous._compiled if previous else None
        self._layers: list[FuzzyLayer] | None = None

    def load_layers(self, request_facts: Sequence[Fact], options: NormalizationOptions) -> list[FuzzyLayer]:
        """Return the layers for the KB, for its recent changes and for ``request_facts``."""
        from kbgate.linking.fuzzy.cache import load_fuzzy_snapshot
        from kbgate.linking.fuzzy.index import FuzzyIndex

        with self._lock:
            if self._layers is None and self._kb and self.reader:
                self._compiled, changed_keys, overlay = load_fuzzy_snapshot(self._kb, self.reader, self._compiled)
                self._layers = [FuzzyLayer(self._compiled.index, changed_keys)]
                if overlay:
                    self._layers.append(FuzzyLayer(overlay, base=self._compiled.index))
            layers = list(self._layers or ())
        if request_facts:
            rows, facts, fact_indices = convert_facts(request_facts, options, Counter())
            spellings = [
                (
                    key,
                    raw_type,
                    REQUEST_SOURCE,
                    alias or entity,
                    None if alias or origin else facts[index].reading,
                    bool(origin),
                )
                for key, raw_type, entity, alias, _, origin, index in zip(*rows, fact_indices, strict=True)
            ]
            request_index = FuzzyIndex.from_spellings(
                spellings, Counter(rows.types), self._compiled.index if self._compiled else None
            )
            layers.append(FuzzyLayer(request_index))
        return layers
