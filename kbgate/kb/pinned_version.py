"""Read access to one version of a knowledge base that outlives changes to its file.

A connection that stays open would keep the WAL, which SQLite would then replay into a file that replaces this one.
So a small file is copied into memory. A large one is reopened for each read, and an idle connection without locks
keeps its inode readable after the path is replaced or deleted.
"""

import logging
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from sqlalchemy import Connection

from kbgate.errors import KbgateError
from kbgate.kb import connection as database
from kbgate.kb.queries import VersionView

logger = logging.getLogger(__name__)

MAX_COPIED_BYTES = 16_000_000


class PinnedVersion:
    """The version that ``view`` reads from ``path``. ``is_pending`` means that ``view`` is of an uncommitted change."""

    def __init__(self, view: VersionView, path: Path, *, is_pending: bool = False) -> None:
        self._path, self._version = path.resolve(), view.get_version()
        self._lock = threading.RLock()
        self._has_warned = False
        self._file_status: os.stat_result | None = None  # None if self._connection is the only source
        self._connection: Connection | None = None
        self._view: VersionView | None = None  # of self._connection
        size_query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        if view.connection.exec_driver_sql(size_query).scalar_one() <= MAX_COPIED_BYTES:
            self._connection = database.copy_to_memory(view.connection, self._path)
        elif is_pending:
            self._view = view
        elif os.name == "posix":  # on Windows, an open file cannot be replaced
            self._file_status, self._connection = self._path.stat(), database.connect_immutable(self._path)
        if self._connection is not None:
            weakref.finalize(self, self._connection.close)

    @contextmanager
    def open_view(self) -> Iterator[VersionView]:
        """Yield a view of this version. If a large file no longer retains it, yield the latest version instead."""
        with ExitStack() as stack:
            if self._view is not None and self._view.connection.closed:  # the pending change has ended
                self._view = None
            yield self._open_file_view(stack) or self._open_retained_view(stack)

    def _open_file_view(self, stack: ExitStack) -> VersionView | None:
        if self._view is not None or (self._connection is not None and self._is_detached()):
            return None
        try:
            view = VersionView(stack.enter_context(database.open_read_transaction(self._path)))
        except KbgateError:
            if self._connection is not None and self._is_detached():
                return None
            raise
        # The path may have been replaced just before it was opened.
        return None if self._connection is not None and self._is_detached() else self._select_version(view)

    def _open_retained_view(self, stack: ExitStack) -> VersionView:
        stack.enter_context(self._lock)
        if self._view is None:
            assert self._connection is not None
            database.prepare_read(self._connection, self._path)
            self._view = self._select_version(VersionView(self._connection))
        return self._view

    def _is_detached(self) -> bool:
        """Return True if the retained connection reads a copy, or a file that is no longer at the path."""
        with suppress(OSError):
            return self._file_status is None or not os.path.samestat(self._file_status, self._path.stat())
        return True

    def _select_version(self, latest_view: VersionView) -> VersionView:
        number, commit_id = self._version.number, self._version.commit_id
        if latest_view.latest_version.commit_id == commit_id:
            return latest_view
        stored = latest_view.find_version(number) if number >= latest_view.oldest_number else None
        if stored and stored.commit_id == commit_id:
            return VersionView(latest_view.connection, number)
        if not self._has_warned:
            self._has_warned = True
            logger.warning("%s no longer has version %d, so records come from its latest version.", self._path, number)
        return latest_view
