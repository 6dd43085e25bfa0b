"""The public handles on a knowledge base file: ``KnowledgeBase`` for reads, and ``Change`` for writes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import select

from kbgate.atomic_io import PathLike
from kbgate.errors import KbgateError
from kbgate.kb import connection as database
from kbgate.kb import schema
from kbgate.kb.change import RevisionEditor
from kbgate.kb.diff import diff_versions
from kbgate.kb.fact_rows import sanitize_text
from kbgate.kb.facts import Fact, Redirect
from kbgate.kb.migrations import migrate_database
from kbgate.kb.queries import VersionView
from kbgate.kb.records import DiffEntry, KnowledgeBaseStats, LookupEntry, SourceRecord, VersionRecord
from kbgate.kb.verification import verify_database
from kbgate.kb.versioning import Revision
from kbgate.text.normalization import NormalizationOptions


class Change(RevisionEditor):
    """A write transaction on ``kb``. ``version`` is None until it is committed."""

    def __init__(self, kb: KnowledgeBase, revision: Revision, *, is_migrated: bool = False) -> None:
        super().__init__(revision)
        self.kb = kb
        self.version: int | None = None
        self._is_migrated = is_migrated
        self._commits_migration = False

    @property
    def needs_commit(self) -> bool:
        """Whether there is an edit, or a migration that ``migrate`` requested."""
        return self.changed or self._commits_migration

    def migrate(self) -> bool:
        """Commit the conversion of an earlier format even without an edit. Return False if there is none."""
        self._commits_migration = self._is_migrated
        return self._is_migrated


class KnowledgeBase:
    """A handle that threads and processes may share. Each read opens a transaction and delegates to ``VersionView``."""

    def __init__(self, path: Path, *, unsaved_id: str | None = None, pinned_version: int | None = None) -> None:
        self.path = path
        self.pinned_version = pinned_version
        self._unsaved_id = unsaved_id

    @classmethod
    def open(cls, path: PathLike | KnowledgeBase, *, create: bool = False) -> KnowledgeBase:
        """Open ``path``, or return it if it is a handle. With ``create``, a missing file is empty until a commit."""
        if isinstance(path, KnowledgeBase):
            return path
        absolute_path = Path(path).absolute()
        if create and not absolute_path.exists():
            return cls(absolute_path, unsaved_id=database.generate_id())
        kb = cls(absolute_path)
        with kb.open_view():  # validates the file
            return kb

    def at(self, version: int) -> KnowledgeBase:
        """Return a read-only handle on ``version``, which must be in the retained history."""
        kb = KnowledgeBase(self.path, unsaved_id=self._unsaved_id, pinned_version=version)
        with kb.open_view():  # validates the version
            return kb

    def __repr__(self) -> str:
        return f"KnowledgeBase({str(self.path)!r})"

    @contextmanager
    def open_view(self) -> Iterator[VersionView]:
        """Yield a view for running several queries on one version."""
        path, kb_id = self.path.resolve(), self._get_unsaved_id()
        with database.open_empty_database(kb_id) if kb_id else database.open_read_transaction(path) as connection:
            yield VersionView(connection, self.pinned_version)

    @contextmanager
    def change(self, description: str, *, dry_run: bool = False) -> Iterator[Change]:
        """Commit the block's edits as one version. Nothing is written on an error or a ``dry_run``.

        A block that changes nothing writes nothing. Otherwise an earlier format is migrated in the same transaction.
        """
        if self.pinned_version is not None:
            raise KbgateError(f"Version {self.pinned_version} of {self.path} is read-only. Use the unpinned handle.")
        path, kb_id = self.path.resolve(), self._get_unsaved_id()
        with database.create_database(path, kb_id) if kb_id else database.open_write_transaction(path) as connection:
            is_migrated = migrate_database(connection, path)
            revision = Revision(connection, sanitize_text(description))
            change = Change(self, revision, is_migrated=is_migrated)
            yield change
            revision.get_view()  # raises if the caller caught a storage error that rolled back the transaction
            if dry_run or not change.needs_commit:
                return
            revision.commit()
        change.version = revision.number if revision.changed else None
        self._unsaved_id = None

    @property
    def id(self) -> str:
        """A random ID that is constant across versions and snapshots."""
        with self.open_view() as view:
            return str(view.connection.execute(select(schema.identity.c.id)).scalar_one())

    @property
    def version(self) -> int:
        """The version number: the count of committed changes."""
        with self.open_view() as view:
            return view.version_number

    @property
    def commit_id(self) -> str:
        """The random ID of this version. Unlike ``version``, it does not repeat when a file is rebuilt."""
        with self.open_view() as view:
            return view.get_version().commit_id

    @property
    def normalization(self) -> NormalizationOptions:
        with self.open_view() as view:
            return view.get_normalization()

    @property
    def format_version(self) -> int:
        """The format version of the file."""
        with self.open_view() as view:
            return view.get_format_version()

    def verify(self) -> None:
        """Raise a ``KbgateError`` if the file's structure or content is corrupt. This reads every version."""
        with self.open_view() as view:
            verify_database(view, self.path)

    def stats(self) -> KnowledgeBaseStats:
        """Return counts of names, types and domains. This scans every name."""
        with self.open_view() as view:
            return view.compute_stats()

    def lookup(self, name: str) -> list[LookupEntry]:
        """Return an entry, with its link status, for each fact whose canonical name or alias matches ``name``."""
        with self.open_view() as view:
            return view.lookup_name(name)

    def sources(self) -> list[SourceRecord]:
        """Return the sources, sorted by name."""
        with self.open_view() as view:
            return view.get_sources()

    def log(self) -> list[VersionRecord]:
        """Return the restorable versions, newest first."""
        with self.open_view() as view:
            return view.list_versions()

    def diff(self, old: int | None = None, new: int | None = None) -> Iterator[DiffEntry]:
        """Yield the differences from version ``old`` (default: ``new - 1``) to ``new`` (default: this version)."""
        with self.open_view() as view:
            new_view = VersionView(view.connection, view.version_number if new is None else new)
            old_view = VersionView(view.connection, max(new_view.version_number - 1, 0) if old is None else old)
            yield from diff_versions(old_view, new_view)

    def get_redirects(self) -> list[Redirect]:
        with self.open_view() as view:
            return view.get_redirects()

    def count_redirects_by_owner(self) -> dict[str, int]:
        with self.open_view() as view:
            return view.count_redirects_by_owner()

    def get_domain_displays(self) -> dict[str, str]:
        with self.open_view() as view:
            return view.get_domain_displays()

    def get_blocked_names(self) -> list[str]:
        with self.open_view() as view:
            return list(view.get_blocked_names().values())

    def get_setting(self, key: str) -> Any:
        with self.open_view() as view:
            return view.get_setting(key)

    def sample_names(self, per_type: int, seed: int) -> dict[str, list[str]]:
        with self.open_view() as view:
            return view.sample_names(per_type, seed)

    def iter_facts(self) -> Iterator[Fact]:
        with self.open_view() as view:
            yield from view.iter_facts()

    def _get_unsaved_id(self) -> str | None:
        """Return the ID reserved by ``open(create=True)``, or None once the file exists."""
        if self._unsaved_id and self.path.exists():
            self._unsaved_id = None
        return self._unsaved_id
