"""SQLite transactions on a knowledge base file.

Each transaction has its own short-lived connection. It is therefore safe in any thread or forked process, and
immediately sees a replaced file or symlink.
"""

import logging
import os
import sqlite3
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from sqlalchemy import Connection

from kbgate.atomic_io import open_staging_directory, recover_interrupted_writes, sync_path
from kbgate.errors import KbgateError
from kbgate.kb import format_1, schema
from kbgate.kb.checksums import store_checksums
from kbgate.kb.engine import (
    READ_ONLY_MESSAGE,
    WRONG_FORMAT_MESSAGE,
    BusyError,
    CorruptionError,
    ReadOnlyError,
    convert_error,
    get_engine,
)
from kbgate.kb.sidecars import (
    SIDECAR_ATTEMPT_COUNT,
    SIDECAR_RETRY_SECONDS,
    WAL_SUFFIXES,
    get_sidecar_path,
    has_wal_content,
    is_writable,
    remove_foreign_wal,
    remove_own_empty_wal,
)

logger = logging.getLogger(__name__)

WRITE_LOCK_TIMEOUT_SECONDS = 60.0
_LOCK_ATTEMPT_MILLISECONDS = 500  # short, because Ctrl-C cannot interrupt SQLite's busy handler
_WRITE_ATTEMPT_COUNT = 5
_IMMUTABLE = "mode=ro&immutable=1"
_JOURNAL_MODE_BYTES = slice(18, 20)  # in the database header: 1 for a rollback journal, 2 for a WAL


def generate_id() -> str:
    """Return a random ID for a knowledge base or a commit."""
    return uuid.uuid4().hex


def get_timestamp() -> str:
    """Return the current UTC time in ISO 8601 format."""
    return datetime.now(UTC).isoformat(timespec="seconds")


@contextmanager
def open_read_transaction(path: Path) -> Iterator[Connection]:
    """Yield a connection to ``path`` that is isolated from concurrent writes."""
    _check_is_file(path)
    has_write_access = is_writable(path) and is_writable(path.parent)
    if (connection := _begin_wal_read(path) if has_write_access else _join_existing_wal(path)) is None:
        # Without write access, SQLite cannot create a WAL or cannot delete it. An immutable read needs none.
        with _detect_modification(path), _begin_read(path, _IMMUTABLE) as connection:
            yield connection
        return
    try:
        with connection:
            yield connection
    finally:
        remove_own_empty_wal(path)


def connect_immutable(path: Path) -> Connection:
    """Open ``path`` without reading or locking it. Call ``prepare_read`` only once no process modifies that file."""
    return get_engine(path, _IMMUTABLE).connect()


def copy_to_memory(connection: Connection, path: Path) -> Connection:
    """Return a connection to a private copy of the state that ``connection`` reads, with its uncommitted writes."""
    copy = get_engine(path, "mode=memory").connect()
    try:
        image = bytearray(_get_driver(connection).serialize())
        image[_JOURNAL_MODE_BYTES] = b"\1\1"  # an in-memory database cannot have a WAL
        _get_driver(copy).deserialize(image)
    except sqlite3.Error as error:
        copy.close()
        raise convert_error(error, path) from error
    return copy


def prepare_read(connection: Connection, path: Path) -> None:
    """Validate the format of the file that ``connection`` reads, and present it as the current format."""
    if _check_format(connection, path) == 1:
        format_1.create_views(connection)


@contextmanager
def open_empty_database(kb_id: str) -> Iterator[Connection]:
    """Yield an empty in-memory database for a knowledge base whose file does not exist yet."""
    with get_engine(Path("new").absolute(), "mode=memory").connect() as connection:
        _create_tables(connection, kb_id)
        yield connection


@contextmanager
def open_write_transaction(path: Path) -> Iterator[Connection]:
    """Yield a connection that holds the write lock on ``path``. Uncommitted writes are rolled back on exit."""
    _check_is_file(path)
    if not is_writable(path):
        raise KbgateError(READ_ONLY_MESSAGE.format(path))  # before SQLite creates a WAL that it cannot delete
    recover_interrupted_writes(path.parent)
    for attempts_left in reversed(range(_WRITE_ATTEMPT_COUNT)):
        remove_foreign_wal(path)
        with get_engine(path, "mode=rw").connect() as connection:
            try:
                _check_format(connection, path)
                # In WAL mode, readers continue to see the previous version during a write.
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
                _acquire_write_lock(connection, path)
            except ReadOnlyError:  # another user's read can recreate the WAL just after its removal
                if attempts_left:
                    continue
                raise
            yield connection
            return


@contextmanager
def create_database(path: Path, kb_id: str) -> Iterator[Connection]:
    """Yield a write transaction on a temporary database, which is moved to ``path`` only if the block commits."""
    directory = next(parent for parent in path.parents if parent.exists())
    with ExitStack() as stack:
        with _translate_creation_error(path):
            temporary_path = stack.enter_context(open_staging_directory(directory)) / "kb.sqlite"
        with get_engine(temporary_path, "mode=rwc").connect() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            _create_tables(connection, kb_id)
            store_checksums(connection)
            yield connection
            if is_in_transaction(connection):
                return
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")
        with _translate_creation_error(path):
            _move_database(temporary_path, path)


def is_in_transaction(connection: Connection) -> bool:
    """Return True if a transaction is open. SQLite rolls back automatically after errors such as a full disk."""
    driver = connection.connection.driver_connection
    return driver is not None and bool(driver.in_transaction)


def copy_database(connection: Connection, target: Path) -> None:
    """Copy the state that ``connection`` reads to the self-contained file ``target``."""
    with get_engine(target, "mode=rwc").connect() as target_connection:
        try:
            _get_driver(connection).backup(_get_driver(target_connection))
        except sqlite3.Error as error:
            raise convert_error(error, target) from error
        target_connection.exec_driver_sql("PRAGMA journal_mode = DELETE")


def _get_driver(connection: Connection) -> sqlite3.Connection:
    driver = connection.connection.driver_connection
    assert isinstance(driver, sqlite3.Connection)
    return driver


def _begin_read(path: Path, parameters: str) -> Connection:
    connection = get_engine(path, parameters).connect()
    try:
        connection.exec_driver_sql("BEGIN")
        prepare_read(connection, path)
    except BaseException:
        connection.close()
        raise
    return connection


def _begin_wal_read(path: Path) -> Connection | None:
    """Begin a read, creating the WAL if necessary. Return None if that fails, as on a full disk, and none is needed."""
    try:
        return _begin_read(path, "mode=rw")
    except KbgateError as error:
        if isinstance(error, BusyError) or has_wal_content(path):
            raise
        return None


def _join_existing_wal(path: Path) -> Connection | None:
    """Begin a read through the WAL of a process that has write access. Return None if there is no WAL."""
    for attempts_left in reversed(range(SIDECAR_ATTEMPT_COUNT)):
        remove_own_empty_wal(path)
        if not get_sidecar_path(path, "-wal").exists():
            break
        try:
            return _begin_read(path, "mode=ro&readonly_shm=1")
        except KbgateError:  # the writer is creating or deleting its WAL
            remove_own_empty_wal(path)
            if not attempts_left:
                raise
            time.sleep(SIDECAR_RETRY_SECONDS)
    return None


@contextmanager
def _detect_modification(path: Path) -> Iterator[None]:
    """Raise ``BusyError`` if the file is modified during the block, whose result or error is then unreliable."""
    before = path.stat()
    try:
        yield
    finally:
        with suppress(FileNotFoundError):
            if os.path.samestat(before, after := path.stat()) and after.st_mtime_ns != before.st_mtime_ns:
                raise BusyError(f"{path} was modified during a read without write access. Retry, or read a snapshot.")


@contextmanager
def _translate_creation_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        hint = "Choose a path in a writable directory with free space."
        raise KbgateError(f"Cannot create {path}: {error.strerror}. {hint}") from error


def _move_database(temporary_path: Path, path: Path) -> None:
    sync_path(temporary_path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        # SQLite would replay the WAL of a deleted knowledge base into the new file.
        for suffix in WAL_SUFFIXES:
            get_sidecar_path(path, suffix).unlink(missing_ok=True)
    try:
        os.link(temporary_path, path)
    except OSError as error:
        if path.exists():
            raise BusyError(f"Another process created {path} first, so nothing was saved. Retry.") from error
        temporary_path.rename(path)  # the file system does not support hard links
    sync_path(path.parent)


def _acquire_write_lock(connection: Connection, path: Path) -> None:
    connection.exec_driver_sql(f"PRAGMA busy_timeout = {_LOCK_ATTEMPT_MILLISECONDS}")
    deadline = time.monotonic() + WRITE_LOCK_TIMEOUT_SECONDS
    logged = False
    while not is_in_transaction(connection):
        try:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        except BusyError:
            if time.monotonic() > deadline:
                raise
            if not logged:
                logger.info("Waiting for another process to release the write lock on %s.", path)
            logged = True


def _create_tables(connection: Connection, kb_id: str) -> None:
    connection.exec_driver_sql(f"PRAGMA application_id = {schema.APPLICATION_ID}")
    connection.exec_driver_sql(f"PRAGMA user_version = {schema.FORMAT_VERSION}")
    schema.metadata.create_all(connection, checkfirst=False)
    connection.execute(schema.identity.insert().values(id=kb_id))
    initial_version = {"number": 0, "commit_id": kb_id, "created_at": get_timestamp(), "description": "create"}
    connection.execute(schema.versions.insert().values(**initial_version, added=0, removed=0, edits=0))


def _check_is_file(path: Path) -> None:
    if not path.exists():
        raise KbgateError(f"There is no knowledge base at {path}. Check the path, or run `kbgate kb import`.")
    if not path.is_file():
        raise KbgateError(WRONG_FORMAT_MESSAGE.format(path))


def _check_format(connection: Connection, path: Path) -> int:
    if connection.exec_driver_sql("PRAGMA application_id").scalar_one() != schema.APPLICATION_ID:
        raise KbgateError(WRONG_FORMAT_MESSAGE.format(path))
    format_version = connection.exec_driver_sql("PRAGMA user_version").scalar_one()
    if format_version > schema.FORMAT_VERSION:
        raise KbgateError(
            f"{path} has format version {format_version}, but this kbgate supports up to version "
            f"{schema.FORMAT_VERSION}. Upgrade kbgate."
        )
    if format_version < 1:
        raise CorruptionError(path, f"format version {format_version}")
    return int(format_version)
