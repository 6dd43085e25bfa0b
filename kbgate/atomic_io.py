"""Output path validation, atomic writes and file checksums."""

import errno
import os
import shutil
import sys
import tempfile
import time
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kbgate.errors import KbgateError

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]

_FILE_MANAGER_METADATA = (".DS_Store", "Thumbs.db")
_STAGING_PREFIX, _STAGING_SUFFIX = ".kbgate-", ".partial"
_LOCK_FILE, _NEW_DIRECTORY, _BACKUP_DIRECTORY = "staging.lock", "new", "replaced"
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
_DISK_FULL_BYTES = 1 << 16
_WINDOWS_RETRY_DELAYS_SECONDS = (0.1, 0.4, 1.5, 3.0)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # from Linux's headers; RENAME_SWAP on macOS is also 2


def flatten_paths(*groups: Paths | None) -> list[PathLike]:
    """Flatten arguments that may each be one path, a sequence of paths or None."""
    present = [group for group in groups if group is not None]
    return [path for group in present for path in ([group] if isinstance(group, str | os.PathLike) else group)]


def compute_file_checksum(path: Path) -> int:
    """Return the CRC-32 of ``path``, which detects accidental corruption and is fast enough for every load."""
    checksum = 0
    with path.open("rb") as stream:
        while block := stream.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def check_output_file(path: Path, *, overwrite: bool, inputs: Iterable[PathLike] = ()) -> None:
    """Reject a ``path`` that is one of ``inputs``, is not a regular file, or exists without ``overwrite``."""
    _check_output_path(path, inputs)
    if path.exists() and not path.is_file():
        kind = "a directory" if path.is_dir() else "not a regular file"
        raise KbgateError(f"{path} is {kind}. Pass the path of a file to write.")
    if path.exists() and not overwrite:
        raise KbgateError(f"{path} already exists. Pass --overwrite to replace it, or choose another path.")


def check_output_directory(
    path: Path, *, replaceable_names: Collection[str], overwrite: bool, inputs: Iterable[PathLike] = ()
) -> None:
    """Reject a ``path`` that holds any file outside ``replaceable_names``, or is non-empty without ``overwrite``.

    ``replaceable_names`` are relative POSIX paths. The path of a subdirectory covers all of its contents.
    """
    _check_output_path(path, inputs)
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    foreign_names = list(_find_foreign_names(path, replaceable_names)) if path.is_dir() else [path.name]
    if foreign_names:
        raise KbgateError(
            f"{path} holds a file that kbgate did not write ({min(foreign_names)}). Choose a new or empty directory."
        )
    if not overwrite:
        raise KbgateError(f"{path} already exists. Pass --overwrite to replace it, or choose another path.")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which durably replaces ``path`` if the block succeeds."""
    target = path.resolve()
    with ExitStack() as stack:
        with _translate_os_errors(path):
            target.parent.mkdir(parents=True, exist_ok=True)
            staging_directory = stack.enter_context(open_staging_directory(target.parent))
            temporary_path = staging_directory / _NEW_DIRECTORY / target.name
            temporary_path.parent.mkdir()
        try:
            yield temporary_path
        except Exception as error:
            if isinstance(error, KbgateError) or not _is_disk_full(error, staging_directory):
                raise
            raise _make_disk_full_error(path) from error
        with _translate_os_errors(path):
            if temporary_path.is_dir():
                _replace_directory(temporary_path, target, staging_directory / _BACKUP_DIRECTORY)
            else:
                replace_file(temporary_path, target)


@contextmanager
def open_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a private temporary directory in ``parent``. If the process is killed, the next call deletes it."""
    recover_interrupted_writes(parent)
    while True:
        directory = Path(tempfile.mkdtemp(prefix=_STAGING_PREFIX, suffix=_STAGING_SUFFIX, dir=parent))
        with _own_staging_directory(directory) as is_owner:
            if is_owner:  # otherwise a concurrent recovery locked it first, and is deleting it
                yield directory
                return


def recover_interrupted_writes(parent: Path) -> None:
    """Delete the staging directories that killed processes left in ``parent``, and restore what they had moved."""
    for directory in parent.glob(f"{_STAGING_PREFIX}*{_STAGING_SUFFIX}"):
        with suppress(OSError):  # its owner may have just deleted it, or ``parent`` may be read-only
            is_own = sys.platform == "win32" or directory.lstat().st_uid == os.geteuid()
            if is_own and directory.is_dir(follow_symlinks=False):
                with _own_staging_directory(directory):
                    pass


def replace_file(source: Path, target: Path) -> None:
    """Rename ``source`` to ``target``, so that a power failure leaves the old or the new contents."""
    sync_path(source)
    # Windows cannot replace a file while a reader or a virus scanner has it open.
    for delay in _WINDOWS_RETRY_DELAYS_SECONDS if sys.platform == "win32" else ():
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(delay)
    source.replace(target)
    sync_path(target.parent)


def sync_path(path: Path) -> None:
    """Flush the contents of the file ``path``, or the entries of the directory ``path``, to disk."""
    try:
        descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Windows, some network file systems and write-only directories do not support syncing a directory.
        if not (path.is_dir() and error.errno in (errno.EACCES, errno.EINVAL, errno.ENOTSUP)):
            raise


@contextmanager
def _own_staging_directory(directory: Path) -> Iterator[bool]:
    """Yield whether ``directory`` was locked. If so, restore its backups and delete it when the block exits."""
    from filelock import FileLock  # imports asyncio, which is slow

    lock = FileLock(directory / _LOCK_FILE, blocking=False, thread_local=False)
    try:
        lock.acquire()
    except TimeoutError, FileNotFoundError:
        yield False
        return
    try:
        yield True
    finally:
        try:
            for backup_path in (directory / _BACKUP_DIRECTORY).glob("*"):
                if not (directory.parent / backup_path.name).exists():
                    backup_path.rename(directory.parent / backup_path.name)
            # A partly deleted backup must never be restored.
            with suppress(FileNotFoundError):
                (directory / _BACKUP_DIRECTORY).rename(directory / f"{_BACKUP_DIRECTORY}.obsolete")
            shutil.rmtree(directory, ignore_errors=True)
        finally:
            lock.release()
        if sys.platform == "win32":  # an open lock file cannot be deleted there
            with suppress(OSError):
                directory.rmdir()


def _replace_directory(source: Path, target: Path, backup_directory: Path) -> None:
    for path in [*source.rglob("*"), source]:
        sync_path(path)
    if not target.is_dir():
        source.rename(target)
    elif not _exchange_paths(source, target):
        backup_directory.mkdir()
        sync_path(backup_directory.parent)
        target.rename(backup_directory / target.name)
        source.rename(target)
    sync_path(target.parent)


def _exchange_paths(first: Path, second: Path) -> bool:
    """Swap ``first`` and ``second`` atomically. Return False if the platform or the file system cannot."""
    if sys.platform == "win32":
        return False
    import ctypes

    libc = ctypes.CDLL(None)
    if hasattr(libc, "renameat2"):
        return not libc.renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)
    return hasattr(libc, "renamex_np") and not libc.renamex_np(bytes(first), bytes(second), _RENAME_EXCHANGE)


@contextmanager
def _translate_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _DISK_FULL_ERRNOS:
            raise _make_disk_full_error(path) from error
        raise KbgateError(f"Cannot write {path}: {error.strerror}. Choose a path in a writable directory.") from error


def _is_disk_full(error: Exception, directory: Path) -> bool:
    if isinstance(error, OSError) and error.errno:
        return error.errno in _DISK_FULL_ERRNOS
    return shutil.disk_usage(directory).free < _DISK_FULL_BYTES  # torch, safetensors and lxml report no errno


def _make_disk_full_error(path: Path) -> KbgateError:
    return KbgateError(f"Cannot write {path}: the disk is full. Free some disk space, or choose another path.")


def _find_foreign_names(directory: Path, known_names: Collection[str], prefix: str = "") -> Iterator[str]:
    for entry in directory.iterdir():
        if (name := prefix + entry.name) in known_names or entry.name in _FILE_MANAGER_METADATA:
            continue
        if entry.is_dir(follow_symlinks=False) and any(known.startswith(f"{name}/") for known in known_names):
            yield from _find_foreign_names(entry, known_names, f"{name}/")
        else:
            yield name


def _check_output_path(path: Path, inputs: Iterable[PathLike]) -> None:
    """Reject a ``path`` that contains one of ``inputs`` or is not writable, before any work is done."""
    recover_interrupted_writes(path.resolve().parent)
    for source in map(Path, inputs if path.exists() else ()):
        if source.exists() and (source.samefile(path) or source.resolve().is_relative_to(path.resolve())):
            raise KbgateError(f"Writing {path} would replace the input {source}. Choose another output path.")
    if str(path) == "-":
        raise KbgateError("This output cannot go to standard output. Pass a path other than -.")
    ancestor = next((parent for parent in path.resolve().parents if parent.exists()), path)
    if not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
        raise KbgateError(f"Cannot write {path}: {ancestor} is not a writable directory. Choose another path.")
