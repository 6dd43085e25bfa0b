"""The on-disk cache of the compiled index, and snapshots that overlay it with the keys changed since.

File layout: a magic line, a line with the header's CRC-32, the header as one line of JSON, then the sections whose
sizes and CRC-32s the header lists. An unreadable or corrupt file is treated as a cache miss.
"""

import errno
import logging
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import orjson
from numpy.typing import NDArray
from sqlalchemy import select

from kbgate.atomic_io import replace_file
from kbgate.kb.queries import VersionView
from kbgate.kb.record_reader import RecordReader
from kbgate.kb.redirects import RedirectTable
from kbgate.kb.schema import MAX_EDITS, changed_keys
from kbgate.kb.sidecars import can_write_sidecars, get_sidecar_path
from kbgate.kb.store import Change, KnowledgeBase
from kbgate.limits import MAX_NAME_LENGTH
from kbgate.linking.automata import CompiledAutomaton
from kbgate.linking.index import NameIndex, index_all_names, index_changed_keys
from kbgate.linking.relations import Hashes, RelationIndex, hash_keys
from kbgate.text.normalization import DEFAULT_NORMALIZATION, NormalizationOptions

logger = logging.getLogger(__name__)

# Increment the version when the layout, the entry format, the weight formula or daachorse's serialization changes.
_MAGIC = b"kbgate index 2\n"
# Reading the index of a format-1 KB keeps read-only snapshots from recompiling it at every start.
_FORMAT_1_MAGIC = b"kbgate index 1\n"
_FORMAT_1_MAX_KEY_LENGTH = 18 * MAX_NAME_LENGTH  # NFKC expands a character to at most 18
_MAX_HEADER_BYTES = 4096
_ARRAY_DTYPES = ("<f4", "<u4", "<u4", "<u8", "<u8", "<u4")
_MIN_KEYS_PER_CHANGED_KEY = 10  # an overlay slows every search, so an index with fewer keys is recompiled instead


@dataclass(frozen=True, slots=True)
class IndexMetadata:
    """The KB version and options that an index was compiled from."""

    version: int
    commit_id: str
    normalization: NormalizationOptions
    key_count: int


@dataclass(frozen=True, slots=True)
class CompiledIndex:
    """All the linkable names of one KB version."""

    metadata: IndexMetadata
    name_index: NameIndex


@dataclass(frozen=True, slots=True)
class LinkerSnapshot:
    """The in-memory state needed to link with one KB version. The defaults represent no KB."""

    version: int = 0
    commit_id: str = ""
    normalization: NormalizationOptions = DEFAULT_NORMALIZATION
    redirects: RedirectTable = field(default_factory=RedirectTable)
    blocked: frozenset[str] = frozenset()
    compiled_index: CompiledIndex | None = None
    overlay_index: NameIndex | None = None  # the keys that changed between compiled_index and this version
    overlay_key_hashes: Hashes = field(default_factory=lambda: hash_keys([]))  # sorted
    record_reader: RecordReader | None = None
    has_popularity: bool = False


def get_index_path(kb_path: Path) -> Path:
    """Return the path of the index cache for the KB at ``kb_path``."""
    return get_sidecar_path(kb_path, ".index")


def write_index(index: CompiledIndex, path: Path) -> None:
    """Replace ``path`` with ``index`` atomically. Only one process at a time may write to ``path``."""
    write_sections(path, _MAGIC, index.metadata, _serialize_sections(index.name_index))


def write_sections(path: Path, magic: bytes, metadata: IndexMetadata, sections: list[bytes]) -> None:
    """Replace ``path`` with a file of ``sections`` whose first line is ``magic``."""
    stored = {
        "version": metadata.version,
        "commit_id": metadata.commit_id,
        "folding": metadata.normalization.to_json(),
        "n_keys": metadata.key_count,
    }
    header = orjson.dumps([stored, [(len(section), zlib.crc32(section)) for section in sections]])
    temporary_path = get_sidecar_path(path, ".partial")  # fixed, so the next writer replaces a killed writer's file
    try:
        with temporary_path.open("wb") as file:
            file.writelines([magic, b"%d\n%s\n" % (zlib.crc32(header), header), *sections])
        replace_file(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def read_index_metadata(path: Path, magic: bytes = _MAGIC) -> IndexMetadata | None:
    """Read only the header of the index at ``path``. Return None if it is missing or corrupt."""
    with suppress(OSError, ValueError), path.open("rb") as file:
        return _read_header(file, magic)[0]
    return None


def read_index(path: Path) -> CompiledIndex | None:
    """Load the index at ``path``, or return None. Every checksum is verified before native code parses the data."""
    with suppress(OSError, ValueError):
        metadata, sections = read_sections(path, _MAGIC)
        return CompiledIndex(metadata, _parse_sections(sections))
    return None


def read_sections(path: Path, magic: bytes) -> tuple[IndexMetadata, list[bytes]]:
    """Read the file that ``write_sections`` wrote. Raise ValueError if it is corrupt."""
    with path.open("rb") as file:
        metadata, section_table = _read_header(file, magic)
        return metadata, [_read_section(file, *section) for section in section_table]


def _serialize_sections(index: NameIndex) -> list[bytes]:
    sections = [orjson.dumps([index.max_key_length, index.relations and index.relations.types])]
    sections.append("\0".join(index.entries).encode())
    for automaton in (index.automaton, index.literal_automaton):
        sections.append(automaton.to_bytes() if isinstance(automaton, CompiledAutomaton) else b"")
    arrays: list[NDArray[Any]] = [index.weights, index.entry_ids, index.literal_key_indices]
    if relations := index.relations:
        arrays += relations.member_hashes, relations.pair_hashes, relations.type_ids
    return sections + [array.astype(dtype).tobytes() for array, dtype in zip(arrays, _ARRAY_DTYPES, strict=False)]


def _parse_sections(sections: list[bytes]) -> NameIndex:
    if len(sections) == 4:  # format 1: the automaton, weights, entry IDs and entries
        sections = [b"[%d, null]" % _FORMAT_1_MAX_KEY_LENGTH, sections[3], sections[0], b"", *sections[1:3], b""]
    summary, entries, automaton, literal_automaton, *buffers = sections
    max_key_length, relation_types = orjson.loads(summary)
    arrays: list[Any] = list(map(np.frombuffer, buffers, _ARRAY_DTYPES, strict=False))
    return NameIndex(
        automaton=CompiledAutomaton.from_bytes(automaton),
        weights=arrays[0],
        entry_ids=arrays[1],
        entries=entries.decode().split("\0"),
        max_key_length=max_key_length,
        literal_automaton=CompiledAutomaton.from_bytes(literal_automaton) if literal_automaton else None,
        literal_key_indices=arrays[2],
        relations=RelationIndex(arrays[3], arrays[4], arrays[5], relation_types) if relation_types else None,
    )


def _read_header(file: BinaryIO, expected_magic: bytes) -> tuple[IndexMetadata, list[tuple[int, int]]]:
    magic, checksum, header = (file.readline(_MAX_HEADER_BYTES) for _ in range(3))
    is_format_1 = (magic, expected_magic) == (_FORMAT_1_MAGIC, _MAGIC)
    if not (magic == expected_magic or is_format_1) or int(checksum) != zlib.crc32(header.removesuffix(b"\n")):
        raise ValueError("invalid magic line or header checksum")
    try:
        stored, section_table = orjson.loads(header)
        if file.tell() + sum(size for size, _ in section_table) != os.fstat(file.fileno()).st_size:
            raise ValueError("file size does not match the header")
        options = NormalizationOptions.from_json(stored["folding"])
        return IndexMetadata(stored["version"], stored["commit_id"], options, stored["n_keys"]), section_table
    except (TypeError, KeyError) as error:
        raise ValueError("invalid header structure") from error


def _read_section(file: BinaryIO, size: int, checksum: int) -> bytes:
    if zlib.crc32(section := file.read(size)) != checksum:
        raise ValueError("section checksum mismatch")
    return section


def load_snapshot(kb: KnowledgeBase, loaded_index: CompiledIndex | None = None) -> LinkerSnapshot:
    """Return a snapshot of ``kb``. Reuse ``loaded_index`` or the cached index if possible, or else compile one."""
    path = get_index_path(kb.path.resolve())
    with kb.open_view() as view:
        if reused := _reuse_index(view, path, loaded_index):
            return _build_snapshot(view, kb.path, *reused)
        if kb.pinned_version is not None or not kb.path.exists():
            return _build_snapshot(view, kb.path, _compile_index(view))
    with lock_cache(kb, path) as is_locked, kb.open_view() as view:
        if reused := _reuse_index(view, path):  # compiled by the previous holder of the lock
            return _build_snapshot(view, kb.path, *reused)
        index = _compile_index(view)
        if is_locked:
            with warn_on_write_error(path):
                write_index(index, path)
        return _build_snapshot(view, kb.path, index)


@contextmanager
def lock_cache(kb: KnowledgeBase, path: Path) -> Iterator[bool]:
    """Hold the lock of the cache ``path`` of ``kb``. Yield False, with a warning, if this process may not write it."""
    from filelock import FileLock  # slow to import, and needed only to compile

    lock = FileLock(get_sidecar_path(path, ".lock"))
    with ExitStack() as stack:
        with warn_on_write_error(path):
            # The lock file of a user who only reads the KB would block its owner.
            if not can_write_sidecars(kb.path.resolve()):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
            stack.enter_context(lock)
        yield lock.is_locked


def load_pending_snapshot(change: Change) -> LinkerSnapshot:
    """Return a snapshot that includes the uncommitted ``change``, without writing the cache."""
    view, kb_path = change.get_view(), change.kb.path
    index, overlay_keys = _reuse_index(view, get_index_path(kb_path.resolve())) or (_compile_index(view), [])
    return _build_snapshot(view, kb_path, index, overlay_keys, is_pending=True)


def update_index(kb: KnowledgeBase) -> None:
    """Recompile the cached index of ``kb`` if it is too stale to reuse, so that the next reader starts quickly."""
    metadata = read_index_metadata(get_index_path(kb.path.resolve()))
    with kb.open_view() as view:
        is_reusable = metadata is not None and find_changed_keys(view, metadata) is not None
    if not is_reusable:
        load_snapshot(kb)


def _compile_index(view: VersionView) -> CompiledIndex:
    name_index, version = index_all_names(view), view.get_version()
    metadata = IndexMetadata(view.version_number, version.commit_id, view.get_normalization(), len(name_index.weights))
    return CompiledIndex(metadata, name_index)


def _reuse_index(
    view: VersionView, path: Path, loaded_index: CompiledIndex | None = None
) -> tuple[CompiledIndex, list[str]] | None:
    """Return ``loaded_index`` or the index at ``path``, and the keys changed since, or None if neither is reusable."""
    if loaded_index and (keys := find_changed_keys(view, loaded_index.metadata)) is not None:
        return loaded_index, keys
    metadata = read_index_metadata(path)
    if metadata is None or (keys := find_changed_keys(view, metadata)) is None:
        return None
    cached_index = read_index(path)
    return (cached_index, keys) if cached_index and cached_index.metadata == metadata else None


def find_changed_keys(view: VersionView, metadata: IndexMetadata) -> list[str] | None:
    """Return the keys that may differ between an index and ``view``, or None if the index cannot be reused."""
    base, target = view.find_version(metadata.version), view.get_version()
    if base is None or base.commit_id != metadata.commit_id or metadata.normalization != view.get_normalization():
        return None
    if base.number != target.number and view.latest_version.edits - min(base.edits, target.edits) > MAX_EDITS:
        return None
    older, newer = sorted((base.number, target.number))
    query = select(changed_keys.c.key).where(changed_keys.c.version.between(older + 1, newer)).distinct()
    keys = list(view.connection.scalars(query))
    return keys if len(keys) * _MIN_KEYS_PER_CHANGED_KEY <= metadata.key_count else None


def _build_snapshot(
    view: VersionView,
    kb_path: Path,
    index: CompiledIndex,
    overlay_keys: Sequence[str] = (),
    *,
    is_pending: bool = False,
) -> LinkerSnapshot:
    return LinkerSnapshot(
        version=view.version_number,
        commit_id=view.get_version().commit_id,
        normalization=index.metadata.normalization,
        redirects=view.get_redirect_table(),
        blocked=frozenset(view.get_blocked_names()),
        compiled_index=index,
        overlay_index=index_changed_keys(view, overlay_keys) if overlay_keys else None,
        overlay_key_hashes=np.sort(hash_keys(overlay_keys)),
        record_reader=RecordReader(view, kb_path, is_pending),
        has_popularity=any("popularity" in source.details.roles for source in view.get_sources()),
    )


@contextmanager
def warn_on_write_error(path: Path) -> Iterator[None]:
    """Log an OSError from writing the cache ``path`` instead of raising it."""
    try:
        yield
    except OSError as error:
        hint = "`kbgate kb snapshot` makes a copy of the KB that includes its index."
        logger.warning("Cannot save the index %s (%s), so every start recompiles it. %s", path, error.strerror, hint)
