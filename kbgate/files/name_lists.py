"""Readers of name lists and redirect tables."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, compress, repeat
from pathlib import Path
from tempfile import SpooledTemporaryFile

from kbgate import limits
from kbgate.atomic_io import PathLike
from kbgate.errors import KbgateError
from kbgate.files.cells import split_list
from kbgate.files.columns import TableOptions
from kbgate.files.name_spool import NameBatch, NameSpool
from kbgate.files.plain_lists import reject_tab_separated_lines, skip_preamble
from kbgate.files.record_columns import RecordColumns
from kbgate.files.row_batch import RowBatch, make_line_error, normalize_category
from kbgate.files.streams import get_display_name
from kbgate.files.tables import DEFAULT_TABLE_OPTIONS, Table, open_table
from kbgate.formatting import format_list
from kbgate.kb.facts import Fact, Redirect

logger = logging.getLogger(__name__)

BLANK_NAME = "blank name"
BLANK_TYPE = "blank type"
LONG_NAME = f"name over {limits.MAX_NAME_LENGTH} characters"
_INVISIBLE = "\u200b\u200c\u200d\u2060\ufeff \t\u3000\xa0"
_SPOOL_MEMORY_BYTES = 16_000_000


@dataclass(eq=False)
class NameList:
    """A lazy iterable of the facts in ``path``. The fields from ``row_count`` on are final once a fact is yielded.

    The whole file is read first, since its last row can rule out a detected column or respell a type.
    """

    path: PathLike
    type: str | None
    options: TableOptions
    names_only: bool = False
    row_count: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    used_columns: dict[str, str] = field(default_factory=dict)  # header -> role, for the optional columns
    rejected_columns: dict[str, str] = field(default_factory=dict)  # header -> cause
    unstored_columns: list[str] = field(default_factory=list)

    def __iter__(self) -> Iterator[Fact]:
        return chain.from_iterable(self._iter_fact_batches())

    def _iter_fact_batches(self) -> Iterator[Iterator[Fact]]:
        self.row_count = 0
        self.skipped.clear()
        columns = RecordColumns(get_display_name(self.path), self.options)
        with SpooledTemporaryFile(_SPOOL_MEMORY_BYTES) as file:
            spool = NameSpool(file)
            for batch in self._iter_name_batches(columns):
                spool.append(batch)
            if not self.names_only:
                self._finish_columns(columns, spool)
            if variants := spool.find_type_variants():
                replacements = format_list(f"{variant!r} as {canonical!r}" for variant, canonical in variants.items())
                logger.warning("%s: some types differ only by case or width. Reading %s.", columns.file, replacements)
            for lines, names, types, aliases, values in spool:
                canonical_types = map(variants.get, types, types, strict=True) if variants else types
                rows = zip(
                    names, canonical_types, aliases or repeat(()), *columns.build_fields(values, lines), strict=False
                )
                # Equivalent to Fact(...) without its Python-level constructor, which would double the read time.
                yield map(tuple.__new__, repeat(Fact), rows)

    def _iter_name_batches(self, columns: RecordColumns) -> Iterator[NameBatch]:
        if Path(self.path).is_dir():
            from kbgate.files.formats import dialogflow, rasa

            batches = list(dialogflow.read_agent_names(Path(self.path)))
            for batch in batches or rasa.read_project_names(Path(self.path), self.options.encoding):
                yield self._parse_batch(batch, "name", "type", columns)
            return
        with open_table(self.path, self.options, ["name", "type", "aliases", *columns.identifiers]) as table:
            name_column, type_column = table.require_column("name"), self._find_type_column(table)
            table_batches = table.iter_batches()
            for first_batch in table_batches:
                yield self._parse_batch(self._check_first_batch(first_batch, table), name_column, type_column, columns)
                if first_batch.line_numbers:
                    break
            for batch in table_batches:
                yield self._parse_batch(batch, name_column, type_column, columns)

    def _check_first_batch(self, batch: RowBatch, table: Table) -> RowBatch:
        if not table.is_plain_list or not batch.line_numbers:
            return batch
        if self.options.format == "lines":
            reject_tab_separated_lines(batch)
        return skip_preamble(batch) if self.options.header is None else batch

    def _find_type_column(self, table: Table) -> str | None:
        if self.type is not None:
            if self.options.type_column is not None:
                raise KbgateError("--type and --type-column are mutually exclusive. Pass only one of them.")
            for header in () if self.names_only else self.options.get_selector("type").match_headers(table.columns):
                logger.warning("%s: --type sets every name's type, so the column %r is ignored.", table.file, header)
            return None
        if (column := table.find_column("type")) is None:
            raise KbgateError(
                f"{table.file} has no type column. Set the type of all names with --type, such as --type song, "
                "or select the column with --type-column."
            )
        return column

    def _parse_batch(
        self, batch: RowBatch, name_column: str, type_column: str | None, columns: RecordColumns
    ) -> NameBatch:
        names, lines = list(map(str.strip, batch.get_strings(name_column))), batch.line_numbers
        types = batch.get_categories(type_column) if type_column and not self.type else [str(self.type)] * len(names)
        # Resolved for each batch, since only some rows of a JSON file may have aliases.
        alias_column = self.options.get_selector("aliases").find_column(batch.columns, batch.file)
        aliases = list(map(split_list, batch.get_values(alias_column))) if alias_column else None
        if not self.names_only:
            columns.add_headers(batch.columns, (name_column, type_column, alias_column))
        cells = {
            column: (batch.get_parsed_values if column.role == "popularity" else batch.get_values)(column.header)
            for column in columns.active
        }
        self.row_count += len(names) + batch.blank_count
        if batch.blank_count:
            self.skipped[BLANK_NAME] += batch.blank_count
        has_long_name = max(map(len, chain(names, *aliases or ())), default=0) > limits.MAX_NAME_LENGTH
        if has_long_name or not all(types) or not all(map(str.strip, names, repeat(_INVISIBLE))):
            is_valid = list(map(self._validate_row, names, types, aliases or repeat(()), strict=False))
            lines, names, types = (
                list(compress(lines, is_valid)),
                list(compress(names, is_valid)),
                list(compress(types, is_valid)),
            )
            aliases = aliases and list(compress(aliases, is_valid))
            cells = {column: list(compress(values, is_valid)) for column, values in cells.items()}
        values = {(column.header, column.role): columns.parse_column(column, cells[column], lines) for column in cells}
        return NameBatch(lines, names, types, aliases, values)

    def _validate_row(self, name: str, raw_type: str, aliases: tuple[str, ...]) -> bool:
        if not name.strip(_INVISIBLE):
            self.skipped[BLANK_NAME] += 1
        elif max(map(len, (name, *aliases))) > limits.MAX_NAME_LENGTH:
            self.skipped[LONG_NAME] += 1
        elif not raw_type:
            self.skipped[BLANK_TYPE] += 1
        else:
            return True
        return False

    def _finish_columns(self, columns: RecordColumns, spool: NameSpool) -> None:
        if self.row_count:
            columns.check_named_columns()
        for header, role, is_named in columns.active:
            if role == "id" and not is_named and (repeated := spool.find_repeated_id()):
                columns.rejected[header] = (
                    f"line {repeated.line} repeats the ID {repeated.id!r} of line {repeated.first_line} with another "
                    f"name. If such rows are names of one entity, pass --id-column {header}"
                )
        columns.log_summary()
        self.used_columns = {column.header: column.role for column in columns.active}
        self.rejected_columns, self.unstored_columns = columns.rejected, columns.unstored


def read_names(
    path: PathLike, *, type: str | None = None, options: TableOptions = DEFAULT_TABLE_OPTIONS, names_only: bool = False
) -> NameList:
    """Read a name list, or the entity lists of a Rasa, Dialogflow or Snips project.

    ``type``, if set, is every name's type. With ``names_only``, the optional columns are neither read nor reported.
    """
    if type is not None and not type.strip():
        raise KbgateError("--type is blank. Pass a type such as song.")
    return NameList(path, type and normalize_category(type), options, names_only)


def read_redirects(path: PathLike, options: TableOptions = DEFAULT_TABLE_OPTIONS) -> list[Redirect]:
    """Read rules from the columns type, domain and optionally display. A domain cell may list several domains."""
    rules: dict[Redirect, None] = {}
    with open_table(path, options, ["type", "domain", "display"]) as table:
        type_column, domain_column = table.require_column("type"), table.require_column("domain")
        display_column = table.find_column("display")
        for batch in table.iter_batches():
            displays = batch.get_strings(display_column) if display_column else repeat("")
            types, domain_cells = batch.get_categories(type_column), batch.get_values(domain_column)
            for line, raw_type, cell, display in zip(batch.line_numbers, types, domain_cells, displays, strict=False):
                domains = list(map(normalize_category, split_list(cell)))
                if not raw_type or not domains:
                    raise make_line_error(table.file, line, "a rule needs a type and a domain. Set both.")
                rules.update((Redirect(raw_type, domain, display.strip() or None), None) for domain in domains)
    return list(rules)
