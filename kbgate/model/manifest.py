"""A saved model's manifest, which has the checksum of every other file and, from format 2, its own."""

import hashlib
import json
from pathlib import Path
from typing import Any

from kbgate.atomic_io import compute_file_checksum
from kbgate.errors import KbgateError

FORMAT_VERSION = 2
MANIFEST_FILE = "kbgate-model.json"


def write_manifest(directory: Path, contents: dict[str, Any]) -> None:
    """Write ``contents`` as the manifest of the files that are in ``directory``."""
    paths = sorted(path for path in directory.rglob("*") if path.is_file() and path != directory / MANIFEST_FILE)
    checksums = {path.relative_to(directory).as_posix(): compute_file_checksum(path) for path in paths}
    manifest = {"format_version": FORMAT_VERSION} | contents | {"files": checksums}
    manifest["checksum"] = _compute_checksum(manifest)
    (directory / MANIFEST_FILE).write_text(json.dumps(manifest, indent=1), "utf-8")


def read_manifest(directory: Path) -> dict[str, Any]:
    """Return the manifest in ``directory``. Raise ValueError if it or any file that it lists is damaged."""
    manifest: dict[str, Any] = json.loads((directory / MANIFEST_FILE).read_bytes())
    if (version := manifest["format_version"]) > FORMAT_VERSION:
        raise KbgateError(
            f"The model {directory} has format version {version}, and this kbgate reads up to "
            f"version {FORMAT_VERSION}. Upgrade kbgate."
        )
    if (version != 1 or "checksum" in manifest) and manifest.get("checksum") != _compute_checksum(manifest):
        raise ValueError(f"{MANIFEST_FILE} was edited or does not match its checksum")
    for name, checksum in manifest["files"].items():
        if not (directory / name).is_file() or compute_file_checksum(directory / name) != checksum:
            raise ValueError(f"{name} is missing or does not match its checksum")
    return manifest


def _compute_checksum(manifest: dict[str, Any]) -> str:
    """Hash the values instead of the file, so that a change of indentation or line endings is harmless."""
    values = {key: value for key, value in manifest.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()
