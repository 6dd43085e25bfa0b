"""The byte-level JSON Lines writer of ``annotate``, whose output equals that of ``Result.to_json``.

It concatenates cached JSON fragments, because building a dict for each mention would take longer than linking.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice, starmap
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from kbgate.linking.batching import batch_texts
from kbgate.linking.mentions import Candidate, Mention, MentionBatch
from kbgate.linking.scoring import SCORE_SCALE
from kbgate.model.annotator import AnnotatedBatch, Annotator
from kbgate.model.results import serialize_mention, serialize_spans, serialize_task_values

_MAX_CACHED_FRAGMENTS = 50_000
_OCCURRENCE_KEYS = ("start", "end", "text", "score")  # the other keys of a mention depend only on its candidate

type Fragments = NDArray[np.object_]


class JsonlWriter:
    """Appends the fields of an annotator's results to JSON rows. Not thread-safe."""

    def __init__(self, annotator: Annotator) -> None:
        self._annotator = annotator
        # A set of domains is a bit mask, so that the unions of all rows take one reduction.
        self._domain_bits: dict[str, int] = {}
        # A linker's tables are append-only, so fragments can be cached by id.
        tables = annotator.linker.link_batch([])
        self._offset_fragments = _LazyCache(_encode_offsets)
        self._candidate_fragments = _LazyCache(lambda index: self._encode_candidate(tables.candidates[index]))
        self._domain_masks = _LazyCache(lambda index: self._compute_mask(tables.type_sets[index].domains))
        self._domain_fragments = _LazyCache(self._encode_domains)

    def encode_rows(self, rows: Sequence[bytes], texts: Sequence[str]) -> bytes:
        """Return JSON Lines: each of ``rows``, a non-empty JSON object, extended with the result for its text."""
        remaining_rows = iter(rows)
        batches = ((list(islice(remaining_rows, len(batch))), batch) for batch in batch_texts(texts))
        return b"".join(starmap(self._encode_batch, batches))

    def _encode_batch(self, rows: Sequence[bytes], texts: Sequence[str]) -> bytes:
        annotated = self._annotator.annotate_batch(texts)
        batch = annotated.mentions
        mention_counts = np.bincount(batch.rows, minlength=len(rows))
        first_indexes = mention_counts.cumsum() - mention_counts
        prefix = [[row[:-1] for row in rows], b',"mentions":[']
        mention_columns = self._encode_mentions(batch, first_indexes)
        domains = self._encode_row_domains(batch, mention_counts, first_indexes)
        suffix = [domains, *self._encode_optional_fields(annotated), b"}\n"]

        # Each row and each mention has a fixed number of fragments, so the index of every fragment can be computed.
        row_stride, mention_stride = len(prefix) + len(suffix), len(mention_columns)
        fragments = np.empty(row_stride * len(rows) + mention_stride * len(batch.rows), object)
        row_starts = row_stride * np.arange(len(rows)) + mention_stride * first_indexes
        mention_starts = row_stride * batch.rows + len(prefix) + mention_stride * np.arange(len(batch.rows))
        suffix_starts = row_starts + len(prefix) + mention_stride * mention_counts
        for starts, columns in ((row_starts, prefix), (mention_starts, mention_columns), (suffix_starts, suffix)):
            for offset, column in enumerate(columns):
                fragments[starts + offset] = _to_object_array(column) if isinstance(column, list) else column
        return b"".join(fragments.tolist())

    def _encode_mentions(self, batch: MentionBatch, first_indexes: NDArray[np.int64]) -> list[Any]:
        if not len(batch.rows):
            return []
        needs_comma = np.arange(len(batch.rows)) != first_indexes[batch.rows]
        offsets = self._offset_fragments.get_many(batch.starts << 32 | batch.ends << 1 | needs_comma)
        texts = batch.normalized.texts
        spans = zip(batch.rows.tolist(), batch.starts.tolist(), batch.ends.tolist(), strict=True)
        # Indented JSON has one string on each line, so a single call escapes all of them.
        strings = orjson.dumps([texts[row][start:end] for row, start, end in spans], option=orjson.OPT_INDENT_2)
        scores = _SCORE_FRAGMENTS[np.rint(batch.scores.astype(np.float64) * SCORE_SCALE).astype(np.int64)]
        return [offsets, strings[4:-2].split(b",\n  "), self._candidate_fragments.get_many(batch.candidate_ids), scores]

    def _encode_row_domains(
        self, batch: MentionBatch, mention_counts: NDArray[np.int64], first_indexes: NDArray[np.int64]
    ) -> Fragments:
        row_masks = np.zeros(len(mention_counts), object)
        rows = mention_counts.nonzero()[0]
        row_masks[rows] = np.bitwise_or.reduceat(self._domain_masks.get_many(batch.type_set_ids), first_indexes[rows])
        return self._domain_fragments.get_many(row_masks)

    def _encode_optional_fields(self, annotated: AnnotatedBatch) -> list[Any]:
        annotator, by_task = self._annotator, self._annotator.format.by_task
        columns: list[Any] = []
        if rows := annotated.predictions:
            columns += b",", [orjson.dumps(serialize_task_values("prediction", row, by_task))[1:-1] for row in rows]
        if annotator.format.spans:
            mentions = annotator.linker.build_mentions(annotated.mentions)
            columns += (
                b",",
                [
                    orjson.dumps(spans)[1:-1]
                    for spans in map(serialize_spans, mentions, rows or [{}] * len(mentions), strict=True)
                ],
            )
        return columns

    def _encode_candidate(self, candidate: Candidate) -> bytes:
        mention = Mention(start=0, end=0, text="", **candidate._asdict())
        fields = serialize_mention(mention, self._annotator.format.mention_layout)
        return b"," + orjson.dumps({key: value for key, value in fields.items() if key not in _OCCURRENCE_KEYS})[1:-1]

    def _compute_mask(self, domains: Iterable[str]) -> int:
        return sum(self._domain_bits.setdefault(domain, 1 << len(self._domain_bits)) for domain in domains)

    def _encode_domains(self, mask: int) -> bytes:
        return b'],"domains":' + orjson.dumps(sorted(domain for domain, bit in self._domain_bits.items() if mask & bit))


class _LazyCache(dict[int, Any]):
    """Computes each value on first access, and is cleared when it reaches ``_MAX_CACHED_FRAGMENTS`` entries."""

    def __init__(self, compute_value: Callable[[int], Any]) -> None:
        self._compute_value = compute_value

    def __missing__(self, key: int) -> Any:
        if len(self) >= _MAX_CACHED_FRAGMENTS:
            self.clear()
        value = self[key] = self._compute_value(key)
        return value

    def get_many(self, keys: NDArray[Any]) -> Fragments:
        return np.fromiter(map(self.__getitem__, keys.tolist()), object, len(keys))


def _encode_offsets(key: int) -> bytes:
    """Encode the beginning of a mention from ``key``, which is ``start << 32 | end << 1 | needs_comma``."""
    return b'%s{"start":%d,"end":%d,"text":' % (b"," * (key & 1), key >> 32, (key & 0xFFFFFFFF) >> 1)


def _to_object_array(items: list[bytes]) -> Fragments:
    return np.fromiter(items, object, len(items))


_SCORE_FRAGMENTS = _to_object_array(
    [b',"score":%s}' % orjson.dumps(scaled_score / SCORE_SCALE) for scaled_score in range(SCORE_SCALE + 1)]
)
