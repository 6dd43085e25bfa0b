"""The SQLAlchemy engine for a knowledge base file, and the conversion of SQLite's errors."""

import os
import sqlite3
import zlib
from functools import lru_cache
from pathlib import Path
from urllib.parse import quote

from sqlalchemy import Engine, NullPool, create_engine, event
from sqlalchemy.engine import ExceptionContext

from kbgate.errors import KbgateError

_READ_TIMEOUT_SECONDS = 30.0
_PRIMARY_ERROR_CODE_MASK = 0xFF
READ_ONLY_MESSAGE = "{} is read-only. Make it, its directory and any -wal and -shm files writable, or modify a copy."
WRONG_FORMAT_MESSAGE = "{} is not a kbgate knowledge base. Pass the path of one, or a new path to import into."


class BusyError(KbgateError):
    """Another process is writing to the knowledge base."""


class ReadOnlyError(KbgateError):
    """SQLite cannot write to the knowledge base or to its WAL."""


class CorruptionError(KbgateError):
    """The knowledge base at ``path`` is damaged."""

    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(path, str(cause))
        self.path, self.cause = path, str(cause)

    def __str__(self) -> str:
        return f"{self.path} is corrupt ({self.cause}). Restore a snapshot, or rebuild it."


def convert_error(error: sqlite3.Error, path: Path) -> KbgateError:
    match getattr(error, "sqlite_errorcode", 0) & _PRIMARY_ERROR_CODE_MASK:
        case sqlite3.SQLITE_BUSY:
            return BusyError(f"Another process holds the write lock on {path}. Retry when it has finished.")
        case sqlite3.SQLITE_NOTADB:
            return KbgateError(WRONG_FORMAT_MESSAGE.format(path))
        case sqlite3.SQLITE_CORRUPT:
            return CorruptionError(path, error)
        case sqlite3.SQLITE_READONLY:
            return ReadOnlyError(READ_ONLY_MESSAGE.format(path))
    return KbgateError(
        f"Cannot use {path}: {error}. Check its permissions, and the free space in its directory and in TMPDIR."
    )


@lru_cache(maxsize=32)
def get_engine(path: Path, parameters: str) -> Engine:
    # path is passed to SQLite as an escaped URI, because a SQLAlchemy URL would parse ? and % as syntax.
    uri = f"file:{quote(os.fsencode(path), safe='')}?{parameters}"  # Path.as_uri imports the slow urllib.request

    def connect() -> sqlite3.Connection:
        driver = sqlite3.connect(uri, uri=True, timeout=_READ_TIMEOUT_SECONDS, check_same_thread=False)
        driver.create_function("crc32", 1, zlib.crc32, deterministic=True)
        return driver

    engine = create_engine(
        "sqlite://",
        creator=connect,
        poolclass=NullPool,
        isolation_level="AUTOCOMMIT",  # BEGIN is issued explicitly, because the driver omits it for reads
    )

    @event.listens_for(engine, "handle_error")
    def handle_error(context: ExceptionContext) -> None:
        if isinstance(context.original_exception, sqlite3.Error):
            raise convert_error(context.original_exception, path)
        if isinstance(context.original_exception, UnicodeEncodeError):
            raise KbgateError(f"{context.original_exception.object!a} is not valid Unicode. Encode it as UTF-8.")
        if isinstance(context.original_exception, UnicodeDecodeError):
            raise CorruptionError(path, "invalid UTF-8")
        # Otherwise Ctrl-C would invalidate the connection before the savepoint is rolled back.
        context.is_disconnect = False

    return engine
