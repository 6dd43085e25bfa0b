"""The cache file of the fuzzy index, and snapshots that overlay it with the keys changed since."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, fields, is_dataclass
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
import orjson
from numpy.typing import NDArray

from kbgate.errors import KbgateError
from kbgate.kb.queries import VersionView
from kbgate.kb.record_reader import RecordReader
from kbgate.kb.scans import iter_spellings
from kbgate.kb.sidecars import get_sidecar_path
from kbgate.kb.store import KnowledgeBase
from kbgate.linking.fuzzy.index import FuzzyIndex, Spelling
from kbgate.linking.index_cache import (
    IndexMetadata,
    find_changed_keys,
    lock_cache,
    read_index_metadata,
    read_sections,
    warn_on_write_error,
    write_sections,
)
from kbgate.progress import track_task

# Increment the version when a field of the index, a signature or the pinyin model changes.
_MAGIC = b"kbgate fuzzy index 1\n"
_BATCH_SIZE = 20_000


@dataclass(frozen=True, slots=True)
class CompiledFuzzyIndex:
    """All the linkable names of one KB version."""

    metadata: IndexMetadata
    index: FuzzyIndex


class FuzzySnapshot(NamedTuple):
    """A compiled index, and an overlay of the keys that changed between it and the version in use."""

    compiled: CompiledFuzzyIndex
    changed_keys: frozenset[str]
    overlay: FuzzyIndex | None


def get_fuzzy_index_path(kb_path: Path) -> Path:
    """Return the path of the fuzzy index cache for the KB at ``kb_path``."""
    return get_sidecar_path(kb_path, ".fuzzy")


def write_fuzzy_index(compiled: CompiledFuzzyIndex, path: Path) -> None:
    """Replace ``path`` with ``compiled`` atomically. Only one process at a time may write to ``path``."""
    arrays = dict(_flatten_arrays(compiled.index, ""))
    layout = orjson.dumps([(name, array.dtype.str, array.shape) for name, array in arrays.items()])
    write_sections(path, _MAGIC, compiled.metadata, [layout, *(array.tobytes() for array in arrays.values())])


def read_fuzzy_metadata(path: Path) -> IndexMetadata | None:
    """Read only the header of the index at ``path``. Return None if it is missing or corrupt."""
    return read_index_metadata(path, _MAGIC)


def read_fuzzy_index(path: Path) -> CompiledFuzzyIndex | None:
    """Load the index at ``path``, or return None if it is missing or corrupt."""
    with suppress(OSError, ValueError):
        metadata, (layout, *buffers) = read_sections(path, _MAGIC)
        arrays = {
            name: np.frombuffer(buffer, dtype).reshape(shape)
            for (name, dtype, shape), buffer in zip(orjson.loads(layout), buffers, strict=True)
        }
        return CompiledFuzzyIndex(metadata, _assemble_arrays(FuzzyIndex, arrays, ""))
    return None


def _flatten_arrays(value: Any, name: str) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield the dotted name and value of each array in the nested dataclass ``value``."""
    if is_dataclass(value):
        for field in fields(value):
            yield from _flatten_arrays(getattr(value, field.name), f"{name}.{field.name}")
    elif value is not None:
        yield name, value


def _assemble_arrays(annotation: Any, arrays: Mapping[str, NDArray[Any]], name: str) -> Any:
    """Invert ``_flatten_arrays`` for a value of type ``annotation``, which may be optional."""
    if not any(other.startswith(f"{name}.") for other in arrays):
        return arrays.get(name)
    cls = (get_args(annotation) or (annotation,))[0]
    return cls(*(_assemble_arrays(field.type, arrays, f"{name}.{field.name}") for field in fields(cls)))


def load_fuzzy_snapshot(
    kb: KnowledgeBase, reader: RecordReader, loaded: CompiledFuzzyIndex | None = None
) -> FuzzySnapshot:
    """Return a snapshot of the version of ``reader``. Reuse ``loaded`` or the cached index, or else compile one."""
    path = get_fuzzy_index_path(kb.path.resolve())
    with reader.open_view() as view:
        if snapshot := _reuse_index(view, path, loaded):
            return snapshot
        commit_id = view.get_version().commit_id
    # A pending, pinned or replaced version must not replace the cache.
    with lock_cache(kb, path) if _is_latest_commit(kb, commit_id) else nullcontext(False) as is_locked:
        with reader.open_view() as view:
            if snapshot := _reuse_index(view, path, None):  # compiled by the previous holder of the lock
                return snapshot
            compiled = compile_fuzzy_index(view, loaded)
        if is_locked:
            with warn_on_write_error(path):
                write_fuzzy_index(compiled, path)
    return FuzzySnapshot(compiled, frozenset(), None)


def update_fuzzy_index(kb: KnowledgeBase) -> None:
    """Recompile the cached index of ``kb`` if it is too stale to reuse. A KB that has none does not get one."""
    if (metadata := read_fuzzy_metadata(get_fuzzy_index_path(kb.path.resolve()))) is None:
        return
    with kb.open_view() as view:
        if find_changed_keys(view, metadata) is not None:
            return
        reader = RecordReader(view, kb.path)
    load_fuzzy_snapshot(kb, reader)


def export_fuzzy_index(kb: KnowledgeBase, copy: KnowledgeBase, path: Path) -> None:
    """Write an index for ``copy`` to ``path``. It is that of the original ``kb``, if that can be reused."""
    with copy.open_view() as view:
        snapshot = _reuse_index(view, get_fuzzy_index_path(kb.path.resolve()), None)
        write_fuzzy_index(snapshot.compiled if snapshot else compile_fuzzy_index(view), path)


def _is_latest_commit(kb: KnowledgeBase, commit_id: str) -> bool:
    with suppress(KbgateError):  # the file may have been replaced by one that is not a KB
        return kb.pinned_version is None and kb.path.exists() and kb.commit_id == commit_id
    return False


def _reuse_index(view: VersionView, path: Path, loaded: CompiledFuzzyIndex | None) -> FuzzySnapshot | None:
    if loaded is None or (keys := find_changed_keys(view, loaded.metadata)) is None:
        if (metadata := read_fuzzy_metadata(path)) is None or (keys := find_changed_keys(view, metadata)) is None:
            return None
        if (loaded := read_fuzzy_index(path)) is None or loaded.metadata != metadata:
            return None
    overlay = (
        FuzzyIndex.from_spellings(iter_spellings(view, keys), view.get_type_counts(), loaded.index) if keys else None
    )
    return FuzzySnapshot(loaded, frozenset(keys), overlay)


def compile_fuzzy_index(view: VersionView, loaded: CompiledFuzzyIndex | None = None) -> CompiledFuzzyIndex:
    """Index every linkable name in ``view``, with the pinyin table of ``loaded`` if it has one."""
    type_counts = view.get_type_counts()
    with track_task("Indexing sounds", type_counts.total()) as advance:

        def iter_tracked_spellings() -> Iterator[Spelling]:
            for batch in batched(iter_spellings(view), _BATCH_SIZE):
                yield from batch
                advance(len(batch))

        index = FuzzyIndex.from_spellings(iter_tracked_spellings(), type_counts, loaded.index if loaded else None)
    metadata = IndexMetadata(
        view.version_number, view.get_version().commit_id, view.get_normalization(), len(index.log_type_sizes)
    )
    return CompiledFuzzyIndex(metadata, index)
