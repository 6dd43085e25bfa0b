"""Export of a knowledge base as a name list, in other tools' formats, or as a snapshot with its index."""

import logging
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count, groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

import orjson
import yaml
from sqlalchemy import func, select

from kbgate.atomic_io import PathLike, check_output_file, replace_file, write_atomically
from kbgate.errors import KbgateError
from kbgate.files.cells import join_list
from kbgate.files.row_batch import format_cell
from kbgate.files.writers import write_csv
from kbgate.formatting import format_list
from kbgate.kb import schema
from kbgate.kb.connection import copy_database
from kbgate.kb.engine import CorruptionError
from kbgate.kb.facts import Fact
from kbgate.kb.queries import VersionView
from kbgate.kb.records import DETAIL_ROLES, DetailSummary
from kbgate.kb.sidecars import has_wal_content
from kbgate.kb.store import KnowledgeBase
from kbgate.linking.index_cache import get_index_path, load_snapshot, read_index_metadata, write_index

logger = logging.getLogger(__name__)

_FORMATS_BY_SUFFIX = {".csv": "csv", ".tsv": "tsv", ".jsonl": "jsonl", ".yml": "rasa", ".yaml": "rasa"}
_COLUMNS = ("name", "type", "aliases")
_RASA_KEYS = {"version", "nlu", "lookup", "synonym", "examples"}


def export_names(
    kb: KnowledgeBase,
    output: PathLike,
    *,
    format: str | None = None,
    source: str | None = None,
    type: str | None = None,
    overwrite: bool = False,
) -> int:
    """Write the visible facts of ``kb`` to ``output``, filtered by ``source`` and ``type``. Return their count."""
    path = Path(output)
    write_facts = _WRITERS.get(format or _FORMATS_BY_SUFFIX.get(path.suffix.lower(), ""))
    if write_facts is None:
        cause = f"Unknown format {format!r}" if format else f"Cannot infer the format of {path.name}"
        raise KbgateError(f"{cause}. Pass --format with one of: {', '.join(_WRITERS)}.")
    check_output_file(path, overwrite=overwrite, inputs=[kb.path])
    counter = count()  # zip advances it once for each fact written
    with kb.open_view() as view, write_atomically(path) as temporary_path:
        conditions = []
        known = {"source": [record.name for record in view.get_sources()], "type": sorted(view.get_type_counts())}
        for column, value in (("source", source), ("type", type)):
            if value is None:
                continue
            if value not in known[column]:
                raise KbgateError(f"Unknown {column} {value!r}. Choose from: {format_list(known[column], limit=50)}.")
            conditions.append(schema.facts.c[column] == value)
        summaries = [record.details for record in view.get_sources() if source in (None, record.name)]
        roles = tuple(role for role in DETAIL_ROLES if any(role in summary.roles for summary in summaries))
        attribute_names = tuple(sorted({name for summary in summaries for name in summary.attribute_names}))
        if write_facts is not _WRITERS["rasa"] and sum("id" in summary.roles for summary in summaries) > 1:
            _log_shared_id(view, type)
        facts = (fact for fact, _ in zip(view.iter_facts(*conditions), counter, strict=False))
        write_facts(temporary_path, facts, DetailSummary(roles, attribute_names))
    return next(counter)


def snapshot(
    kb: KnowledgeBase, output: PathLike, *, overwrite: bool = False, overwrite_unrelated: bool = False
) -> KnowledgeBase:
    """Copy ``kb`` to ``output``, with its compiled indexes. The copy is verified, and usable in a read-only directory.

    ``overwrite`` replaces only a copy of the same knowledge base, and ``overwrite_unrelated`` any file.
    """
    from kbgate.linking.fuzzy.cache import export_fuzzy_index, get_fuzzy_index_path, read_fuzzy_metadata  # slow import

    path = Path(output)
    target = path.resolve()
    overwrite |= overwrite_unrelated
    check_output_file(path, overwrite=overwrite, inputs=[kb.path])
    if path.exists() and not overwrite_unrelated:
        _check_is_copy(path, kb)
    index_path, fuzzy_path = get_index_path(target), get_fuzzy_index_path(target)
    for cache_path, read_metadata in ((index_path, read_index_metadata), (fuzzy_path, read_fuzzy_metadata)):
        if read_metadata(cache_path) is None:  # an existing index is a cache, but any other file needs overwrite
            check_output_file(cache_path, overwrite=overwrite)
    if has_wal_content(target):
        raise KbgateError(f"{target}-wal contains writes that would corrupt a copy at {path}. Choose another path.")
    with write_atomically(path) as temporary_path:
        with kb.open_view() as view:
            copy_database(view.connection, temporary_path)
        copy = KnowledgeBase(temporary_path)
        try:
            copy.verify()
        except CorruptionError as error:
            raise KbgateError(f"{CorruptionError(kb.path, error.cause)} Nothing was written to {path}.") from error
        # Another process may commit meanwhile, so the index of kb is only a starting point.
        index = load_snapshot(copy, load_snapshot(kb).compiled_index).compiled_index
        assert index is not None
        write_index(index, get_index_path(temporary_path))
        export_fuzzy_index(kb, copy, get_fuzzy_index_path(temporary_path))
        # Move the indexes first, so that a server that detects the new file does not have to compile them.
        replace_file(get_fuzzy_index_path(temporary_path), fuzzy_path)
        replace_file(get_index_path(temporary_path), index_path)
    return KnowledgeBase.open(path)


def _check_is_copy(path: Path, kb: KnowledgeBase) -> None:
    try:
        if KnowledgeBase.open(path).id == kb.id:
            return
        cause = "is a different knowledge base"
    except KbgateError:
        cause = "is not a readable knowledge base"
    raise KbgateError(
        f"{path} {cause}, so it was not replaced with {kb.path}. To replace it, pass --overwrite-unrelated."
    )


def _log_shared_id(view: VersionView, raw_type: str | None) -> None:
    """Warn if sources use one ID for different names, since an ID is unique only within its source."""
    columns = schema.facts.c
    query = select(columns.id, columns.type).where(columns.id != "", view.build_visible_filter())
    query = query.where(*([columns.type == raw_type] if raw_type else [])).group_by(columns.id, columns.type)
    if shared := view.connection.execute(query.having(func.min(columns.entity) != func.max(columns.entity))).first():
        message = "Sources use the ID %r of type %s for different names. To keep IDs unique, export each with --source."
        logger.warning(message, *shared)


def _write_table(path: Path, facts: Iterable[Fact], details: DetailSummary, separator: str) -> None:
    columns = [*_COLUMNS, *details.roles]
    attribute_headers = [f"attribute {name}" if name in columns else name for name in details.attribute_names]

    def format_row(fact: Fact) -> list[str]:
        values = _serialize_fact(fact, columns).values()
        cells = [join_list(value) if isinstance(value, tuple) else format_cell(value) for value in values]
        return cells + [fact.attributes.get(name, "") for name in details.attribute_names]

    write_csv(path, columns + attribute_headers, map(format_row, facts), separator)


def _write_fact_lines(path: Path, facts: Iterable[Fact], details: DetailSummary) -> None:
    columns = [*_COLUMNS, *details.roles, *(["attributes"] if details.attribute_names else [])]
    _write_jsonl(path, (_serialize_fact(fact, columns) for fact in facts))


def _write_jsonl(path: Path, records: Iterable[dict[str, Any]]) -> None:
    with path.open("wb") as file:
        file.writelines(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE) for record in records)


def _serialize_fact(fact: Fact, columns: Iterable[str]) -> dict[str, Any]:
    return {column: getattr(fact, column) for column in columns}


def _iter_spacy_patterns(facts: Iterable[Fact]) -> Iterator[dict[str, str]]:
    for fact in facts:
        for pattern in (fact.name, *fact.aliases):
            yield {"label": fact.type, "pattern": pattern, "id": fact.id or fact.name}


class _RasaDumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    """Writes multiline strings as literal block scalars, as in Rasa's files."""


def _represent_rasa_string(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    # Rasa parses YAML 1.2, in which names that PyYAML leaves plain, such as 000858 and 1e3, are numbers.
    style = "|" if "\n" in text else None if text in _RASA_KEYS else '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_RasaDumper.add_representer(str, _represent_rasa_string)


def _write_rasa(path: Path, facts: Iterable[Fact]) -> None:
    def format_examples(names: Iterable[str]) -> str:
        return "".join(f"- {' '.join(name.split())}\n" for name in dict.fromkeys(names))

    items = []
    synonyms: dict[str, list[str]] = {}
    for raw_type, group in groupby(facts, attrgetter("type")):
        names: list[str] = []
        for fact in group:
            names += (fact.name, *fact.aliases)
            if fact.aliases:
                synonyms.setdefault(fact.name, []).extend(fact.aliases)
        items.append({"lookup": raw_type, "examples": format_examples(names)})
    items += [{"synonym": name, "examples": format_examples(aliases)} for name, aliases in synonyms.items()]
    with path.open("w", encoding="utf-8") as file:
        yaml.dump({"version": "3.1", "nlu": items}, file, _RasaDumper, allow_unicode=True, sort_keys=False)


_WRITERS: dict[str, Callable[[Path, Iterable[Fact], DetailSummary], None]] = {
    "csv": partial(_write_table, separator=","),
    "tsv": partial(_write_table, separator="\t"),
    "jsonl": _write_fact_lines,
    "rasa": lambda path, facts, _details: _write_rasa(path, facts),
    "spacy": lambda path, facts, _details: _write_jsonl(path, _iter_spacy_patterns(facts)),
}
