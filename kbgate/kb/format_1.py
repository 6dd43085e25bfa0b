"""Read access to format 1, which has version-1 keys and no IDs, details, derived aliases or checksums."""

import hashlib
from collections.abc import Iterable
from itertools import batched

from sqlalchemy import Connection

from kbgate.kb import schema

SOURCE_PROFILE = '{"from_format_1":true}'
_DIGEST_BATCH_SIZE = 5_000  # part of the format: each batch hashes its types before its lines
_VIEW_QUERIES = {
    "facts": "SELECT *, '' AS id, '' AS origin_key FROM main.facts",
    "sources": f"SELECT *, '{SOURCE_PROFILE}' AS profile FROM main.sources",
    **{
        table.name: f"SELECT {', '.join(f'NULL AS {column.name}' for column in table.c)} WHERE 0"
        for table in (schema.entities, schema.removed_ids)
    },
}


def create_views(connection: Connection) -> None:
    """Present the file as format 2. Temporary views take precedence over its tables, and do not modify it."""
    for name, query in _VIEW_QUERIES.items():
        connection.exec_driver_sql(f"CREATE TEMPORARY VIEW IF NOT EXISTS {name} AS {query}")


def compute_digest(sorted_rows: Iterable[tuple[str, ...]]) -> str:
    """Return a source's format-1 digest, from its distinct rows of key, type, entity and alias."""
    digest = hashlib.sha256()
    for rows in batched(sorted_rows, _DIGEST_BATCH_SIZE, strict=False):
        lines = [f"{key}\x1f{entity}\x1f{alias}" for key, _, entity, alias in rows]
        digest.update("\x1e".join([row[1] for row in rows] + lines).encode())
    return digest.hexdigest()
