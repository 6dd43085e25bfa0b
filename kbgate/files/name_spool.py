"""A temporary copy of a name list's rows, for the decisions that depend on all of them."""

import marshal
import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

from kbgate.files.record_columns import ColumnValues


class NameBatch(NamedTuple):
    """Valid rows of a name list, by column. ``aliases`` is None if the rows have no such column."""

    lines: Sequence[int]
    names: list[str]
    types: list[str]
    aliases: list[tuple[str, ...]] | None
    values: ColumnValues


class RepeatedId(NamedTuple):
    """``id`` is on ``line`` and, with another name, on ``first_line``."""

    id: str
    line: int
    first_line: int


class NameSpool:
    """Batches stored in the temporary ``file``. Memory holds only the type counts and 8 bytes for each ID."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._sizes: list[int] = []
        self._type_counts: Counter[str] = Counter()
        self._id_hashes = array("q")

    def __iter__(self) -> Iterator[NameBatch]:
        self._file.seek(0)
        for size in self._sizes:
            yield NameBatch(*marshal.loads(self._file.read(size)))

    def append(self, batch: NameBatch) -> None:
        """Store ``batch``. All batches must be appended before the spool is iterated."""
        self._sizes.append(self._file.write(marshal.dumps((list(batch.lines), *batch[1:]))))
        self._type_counts.update(batch.types)
        self._id_hashes.extend(hash(key) for key in _iter_id_keys(batch) if key[1] is not None)

    def find_repeated_id(self) -> RepeatedId | None:
        """Return the first ID that rows of one type use for different names."""
        if not self._id_hashes:
            return None
        import numpy as np

        hashes = np.sort(self._id_hashes)
        if not (repeated_hashes := set(hashes[1:][hashes[1:] == hashes[:-1]].tolist())):
            return None
        first_rows: dict[tuple[str, str], tuple[str, int]] = {}
        for batch in self:
            for key, name, line in zip(_iter_id_keys(batch), batch.names, batch.lines, strict=False):
                if hash(key) in repeated_hashes:
                    first_name, first_line = first_rows.setdefault(key, (name, line))
                    if name != first_name:
                        return RepeatedId(key[1], line, first_line)
        return None

    def find_type_variants(self) -> dict[str, str]:
        """Map each type that differs from another only by case or width to the spelling that replaces it."""
        spellings: defaultdict[str, list[str]] = defaultdict(list)
        for raw_type, _ in self._type_counts.most_common():
            spellings[_normalize_type(raw_type)].append(raw_type)
        # Preferring the normalized spelling to the most frequent one keeps a type stable as a feed changes.
        canonical = {key: key if key in group else group[0] for key, group in spellings.items()}
        return {name: canonical[key] for key, group in spellings.items() for name in group if name != canonical[key]}


def _iter_id_keys(batch: NameBatch) -> Iterator[tuple[str, str]]:
    ids = next((values for (_, role), values in batch.values.items() if role == "id"), ())
    normalized_types = {raw_type: _normalize_type(raw_type) for raw_type in set(batch.types)} if ids else {}
    return zip(map(normalized_types.__getitem__, batch.types), ids, strict=False) if ids else iter(())


def _normalize_type(raw_type: str) -> str:
    return unicodedata.normalize("NFKC", raw_type).casefold()
