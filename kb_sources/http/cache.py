"""A SQLite cache of validated responses, shared by threads and processes."""

import hashlib
import os
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

from kbgate.errors import KbgateError

_BUSY_TIMEOUT_SECONDS = 60
# Existing caches use these table and column names, so they must not change.
_SCHEMA = "CREATE TABLE IF NOT EXISTS replies_v1 (request BLOB PRIMARY KEY, reply TEXT NOT NULL, saved REAL NOT NULL)"


def get_cache_path(namespace: str, identity: str) -> Path:
    """Return the cache file of the crawl or service ``identity``, in the subdirectory ``namespace``."""
    default_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kbgate"
    directory = Path(os.environ.get("KBGATE_CACHE") or default_directory)
    return directory / namespace / f"{_hash_text(identity).hex()[:32]}.sqlite"


def remove_expired_caches(directory: Path, ttl_seconds: float) -> None:
    """Delete the caches in ``directory`` that were last written more than ``ttl_seconds`` ago."""
    for path in directory.glob("*.sqlite"):
        with suppress(OSError):  # another process may delete the file first
            if path.stat().st_mtime < time.time() - ttl_seconds:
                path.unlink()


class ResponseCache:
    """Maps request keys to responses. Only a hash of each key is stored, since a key can contain an utterance."""

    def __init__(self, path: Path, ttl_seconds: float) -> None:
        self.path = path
        self._ttl_seconds = ttl_seconds

    def get_response(self, key: str) -> str | None:
        """Return the response stored under ``key``, or None if it is missing or expired."""
        if not self.path.exists():
            return None
        query = "SELECT reply FROM replies_v1 WHERE request = ? AND saved > ?"
        rows = self._execute_sql(query, _hash_text(key), time.time() - self._ttl_seconds)
        return rows[0][0] if rows else None

    def store_response(self, key: str, response: str) -> None:
        """Store ``response`` under ``key``."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._execute_sql("INSERT OR REPLACE INTO replies_v1 VALUES (?, ?, ?)", _hash_text(key), response, time.time())

    def _execute_sql(self, statement: str, *values: object) -> list[tuple[str]]:
        # One connection per call is safe across threads and forks.
        try:
            with closing(sqlite3.connect(self.path, timeout=_BUSY_TIMEOUT_SECONDS, isolation_level=None)) as connection:
                connection.execute(_SCHEMA)
                return connection.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            raise KbgateError(
                f"Cannot use the cache {self.path}: {error}. Delete it, or set KBGATE_CACHE to another directory."
            ) from error


def _hash_text(text: str) -> bytes:
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).digest()
