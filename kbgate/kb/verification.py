"""Detection of a corrupt knowledge base."""

from pathlib import Path

from sqlalchemy import select

from kbgate.kb import format_1
from kbgate.kb.checksums import find_checksum_mismatches
from kbgate.kb.engine import CorruptionError
from kbgate.kb.queries import VersionView
from kbgate.kb.schema import MANUAL_SOURCE, facts


def verify_database(view: VersionView, path: Path) -> None:
    """Raise ``CorruptionError`` for the file ``path`` unless its structure and checksums are valid."""
    message = view.connection.exec_driver_sql("PRAGMA main.integrity_check(1)").scalar()
    if message != "ok":
        raise CorruptionError(path, str(message).splitlines()[-1])
    if view.get_format_version() == 1:
        _verify_source_digests(VersionView(view.connection), path)
    elif tables := find_checksum_mismatches(view.connection):
        raise CorruptionError(path, f"checksum mismatch in the table {tables[0]}")


def _verify_source_digests(view: VersionView, path: Path) -> None:
    """Check the current names of each imported source, which is all that format 1 has checksums for."""
    columns = facts.c["key", "type", "entity", "alias"]
    for source in view.get_sources():
        query = select(*columns).where(facts.c.source == source.name, facts.c.until.is_(None)).order_by(*columns)
        if source.name != MANUAL_SOURCE and format_1.compute_digest(view.connection.execute(query)) != source.digest:
            raise CorruptionError(path, f"checksum mismatch in source {source.name!r}")
