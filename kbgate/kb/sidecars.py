"""The files beside a knowledge base, and their ownership when several users share its directory.

SQLite cannot write while the WAL or its index belongs to another user, so a reader without write access leaves neither.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

SIDECAR_RETRY_SECONDS = 0.01
SIDECAR_ATTEMPT_COUNT = 20
WAL_SUFFIXES = ("-wal", "-shm")


def get_sidecar_path(path: Path, suffix: str) -> Path:
    """Return ``path`` with ``suffix`` appended to its file name."""
    return path.with_name(path.name + suffix)


def has_wal_content(path: Path) -> bool:
    """Return True if the database ``path`` has a non-empty WAL, which may hold committed writes."""
    try:
        return get_sidecar_path(path, "-wal").stat().st_size > 0
    except FileNotFoundError:
        return False


def is_writable(path: Path) -> bool:
    """Return True if this process may write to the file or directory ``path``."""
    return os.access(path, os.W_OK)


def can_write_sidecars(path: Path) -> bool:
    """Return True if files that this process creates beside ``path`` cannot lock out the user who modifies it."""
    return is_writable(path.parent) and (is_writable(path) or _is_own_file(path))


def remove_own_empty_wal(path: Path) -> None:
    """Delete the WAL that SQLite recreates for a reader without write access, just after a writer deleted one."""
    wal_path = get_sidecar_path(path, "-wal")
    with suppress(OSError):
        if not is_writable(path) and not _is_own_file(path) and _is_own_file(wal_path) and not has_wal_content(path):
            wal_path.unlink()


def remove_foreign_wal(path: Path) -> None:
    """Delete the empty WAL and its index if another user's read left them, since SQLite cannot write with them."""
    sidecars = [get_sidecar_path(path, suffix) for suffix in WAL_SUFFIXES]
    for _ in range(SIDECAR_ATTEMPT_COUNT):
        foreign_paths = [sidecar for sidecar in sidecars if not is_writable(sidecar) and sidecar.exists()]
        if not foreign_paths:
            return
        time.sleep(SIDECAR_RETRY_SECONDS)  # a running reader deletes its own
    with suppress(OSError):
        if not has_wal_content(path):
            for sidecar in foreign_paths:
                sidecar.unlink()


def _is_own_file(path: Path) -> bool:
    return not hasattr(os, "geteuid") or path.stat().st_uid == os.geteuid()
