"""Manifests: TOML files of sources and redirects, fully validated before anything is fetched."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, StringConstraints, ValidationError

from kbgate.atomic_io import PathLike
from kbgate.errors import KbgateError
from kbgate.files.streams import parse_toml
from kbgate.formatting import format_validation_error
from kbgate.kb.facts import Redirect
from kbgate.kb_sources.base import FetchContext, ManifestTable, NonEmptyStr, OneOrMore, Source
from kbgate.kb_sources.registry import get_source_class

PACKS_DIRECTORY = Path(__file__).parent / "packs"
MAX_MANIFEST_BYTES = 10_000_000


class _RootTable(ManifestTable):
    source: list[dict[str, Any]] = Field(default_factory=list)
    redirects: dict[NonEmptyStr, OneOrMore[NonEmptyStr]] = Field(default_factory=dict)
    display: dict[NonEmptyStr, NonEmptyStr] = Field(default_factory=dict)
    mirror: NonEmptyStr | None = None
    wikidata_url: NonEmptyStr | None = None
    contact: Annotated[NonEmptyStr, StringConstraints(max_length=200)] | None = None


class _InvalidSource(Source):
    """Placeholder for a source that failed validation, for example because its plugin was uninstalled."""

    errors: list[str]

    def read(self, visit: FetchContext) -> None:
        raise KbgateError(" ".join(self.errors))


@dataclass(frozen=True)
class Manifest:
    """A validated manifest. ``identity`` is a pack name or an absolute file path."""

    identity: str
    text: str
    sources: tuple[Source, ...]
    redirects: tuple[Redirect, ...]
    mirror: str | None
    contact: str | None
    wikidata_url: str | None

    @property
    def is_pack(self) -> bool:
        """Whether this is a built-in pack."""
        return not Path(self.identity).is_absolute()

    @property
    def base_directory(self) -> Path:
        """The directory that relative paths are resolved against."""
        return PACKS_DIRECTORY if self.is_pack else Path(self.identity).parent


def list_packs() -> list[str]:
    """Return the names of the built-in packs."""
    return sorted(path.stem for path in PACKS_DIRECTORY.glob("*.toml") if "." not in path.stem)


def load_manifest(manifest_or_pack: PathLike) -> Manifest:
    """Load a manifest file or a built-in pack. A pack name takes precedence, so a file named zh needs ``./zh``."""
    path = Path(manifest_or_pack)
    if manifest_or_pack not in list_packs():
        if not path.is_file():
            raise KbgateError(f"{path} is not a manifest file or a pack. The packs are: {', '.join(list_packs())}.")
        path = path.parent.resolve() / path.name
    return parse_manifest(read_manifest_text(str(path)), str(path))


def read_manifest_text(identity: str) -> str:
    """Return the current contents of the manifest file or pack ``identity``."""
    path = Path(identity) if Path(identity).is_absolute() else PACKS_DIRECTORY / f"{identity}.toml"
    if path.stat().st_size > MAX_MANIFEST_BYTES:
        raise KbgateError(f"{path} exceeds the manifest size limit of {MAX_MANIFEST_BYTES:,} bytes. Check the path.")
    try:
        # TOML requires UTF-8, and a manifest has too few non-ASCII characters for reliable encoding detection.
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise KbgateError(f"{path} is not UTF-8, which TOML requires. Save it again as UTF-8.") from None


def parse_manifest(text: str, identity: str, *, lenient: bool = False) -> Manifest:
    """Validate ``text`` and report all errors at once. If ``lenient``, an invalid source raises only when read."""
    tables = parse_toml(text, identity, "Correct the manifest.")
    errors: list[str] = []
    if not isinstance(tables.get("source", []), list):
        errors.append("source must be written [[source]], with two brackets.")
        del tables["source"]
    root = _validate_table(_RootTable, tables, "", errors)
    source_tables = [table for table in tables.get("source", ()) if isinstance(table, dict)]
    sources = [_parse_source(table, position) for position, table in enumerate(source_tables, 1)]
    if not lenient:
        errors += [error for source in sources if isinstance(source, _InvalidSource) for error in source.errors]
    duplicates = [name for name, count in Counter(source.name for source in sources).items() if count > 1]
    errors += [f"source {name!r}: duplicate name. Give each source a unique name." for name in duplicates]
    if not errors and root and not (root.source or root.redirects):
        errors.append("the manifest has no [[source]] and no [redirects]. Add one.")
    if errors or root is None:
        raise KbgateError(f"{identity}: " + ("\n  " if len(errors) > 1 else "") + "\n  ".join(errors))
    redirects = tuple(
        Redirect(type_, domain, root.display.get(domain))
        for type_, domains in root.redirects.items()
        for domain in domains
    )
    return Manifest(identity, text, tuple(sources), redirects, root.mirror, root.contact, root.wikidata_url)


def _parse_source(table: dict[str, Any], position: int) -> Source:
    name = table.get("name") or position
    errors: list[str] = []
    try:
        if source := _validate_table(get_source_class(table.get("kind")), table, f"source {name!r}: ", errors):
            return source
    except KbgateError as error:
        errors.append(f"source {name!r}: {error}")
    return _InvalidSource.model_construct(name=str(name), kind=str(table.get("kind")), errors=errors)


def _validate_table[T: ManifestTable](
    schema: type[T], table: dict[str, Any], prefix: str, errors: list[str]
) -> T | None:
    """Return ``table`` as ``schema``. If it is invalid, append messages with ``prefix`` to ``errors`` instead."""
    try:
        return schema.model_validate(table)
    except ValidationError as error:
        keys = [field.alias or name for name, field in schema.model_fields.items()]
        # OneOrMore wraps a scalar in a list, so index 0 may not exist in the user's file.
        errors += [prefix + message.replace(".0: ", ": ", 1) for message in format_validation_error(error, keys)]
        return None
