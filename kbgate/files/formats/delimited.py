"""CSV, TSV and plain lines: separator detection and row parsing."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from itertools import chain

from kbgate.files.columns import ColumnSelector, TableOptions
from kbgate.files.headers import Header, RawRows, build_contents, choose_header, count_non_blank
from kbgate.files.row_batch import MalformedRow, TableContents
from kbgate.files.streams import UNDECODABLE, UNDECODABLE_MESSAGE, TextStream, get_suffix
from kbgate.files.writers import unescape_formula

SEPARATORS = ("\t", ",", ";", "|", "，")
NO_SEPARATOR = ""
_SUFFIX_SEPARATORS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
_EXCEL_DECLARATION = re.compile(r'"?sep=([^"\n])"?[^\w\n]*\n', re.IGNORECASE)
_SAMPLE_LINES = 200
_UNCLOSED_QUOTE_MESSAGE = 'a quoted cell is not closed, or is too long. Close it, and escape an inner quote as "".'

type _TextBlocks = Iterator[tuple[int, str]]


def read_table(text: TextStream, options: TableOptions, selectors: Sequence[ColumnSelector]) -> TableContents:
    """Read ``text`` as a delimited table, or as one value per line if no separator is detected."""
    blocks = text.iter_blocks()
    first_line, block = next(((line, block) for line, block in blocks if not block.isspace()), (1, ""))
    declared = NO_SEPARATOR if options.format == "lines" else options.separator
    if declared != NO_SEPARATOR and (declaration := _EXCEL_DECLARATION.match(block)):
        declared, first_line, block = declared or declaration[1], first_line + 1, block[declaration.end() :]
    line_count = block.count("\n", 0, len(block) - len(block.lstrip())) + _SAMPLE_LINES
    head = "\n".join(block.split("\n", line_count)[:line_count])
    default = _SUFFIX_SEPARATORS.get(f".{options.format}" if options.format else get_suffix(text.name), NO_SEPARATOR)
    samples = {
        separator: next(_parse_blocks(iter([(first_line, head)]), separator)).get_sample()
        for separator in (dict.fromkeys((default, *SEPARATORS)) if declared is None else [declared])
    }
    has_header = options.header
    if options.format == "lines" and has_header is None:
        # Lines are data, except that a CSV or TSV file may start with the header of the requested column.
        first_row = next(iter(samples[NO_SEPARATOR].cells), [])
        is_table_file = get_suffix(text.name) in _SUFFIX_SEPARATORS
        has_header = is_table_file and any(selector.match_headers(first_row) for selector in selectors[:1])
    separator, header = _choose_layout(samples, selectors, has_header)
    batches = _parse_blocks(chain([(first_line, block)], blocks), separator)
    return build_contents(text.name, samples[separator], header, batches, separator)


def _choose_layout(
    samples: dict[str, RawRows], selectors: Sequence[ColumnSelector], has_header: bool | None
) -> tuple[str, Header | None]:
    """Return the separator with the best header; else one with a uniform row width; else the first in ``samples``."""
    default = next(iter(samples))
    uniform = next((separator for separator in samples if _has_uniform_width(samples[separator], separator)), default)
    layouts = []
    for separator in dict.fromkeys((uniform, *samples)):
        lines = samples[separator].line_numbers
        header = choose_header(samples[separator], selectors, has_header)
        if header is None or (separator not in (default, uniform) and len(header.cells) == 1):
            continue
        # In plain lines, "text, please", or "name" after the first line, is data and not a header.
        is_table = header.match_count > 1 or separator == uniform != NO_SEPARATOR or default != NO_SEPARATOR
        if is_table or (header.line == lines[0] and (separator == default or len(lines) == 1)):
            layouts.append((separator, header))
    return max(layouts, key=lambda layout: layout[1].match_count) if layouts else (uniform, None)


def _has_uniform_width(sample: RawRows, separator: str) -> bool:
    # Sentences often contain commas, but rarely tabs or equal comma counts. The first third may be a title.
    rows = sample.cells[len(sample.cells) // 3 :] if len(sample.cells) > 3 else sample.cells
    widths = Counter(len(row) for row in rows if count_non_blank(row))
    if separator == "\t":
        return 2 * widths[1] < len(rows)
    return separator != "，" and len(rows) > 1 and len(widths) == 1 and 1 not in widths


def _parse_blocks(blocks: _TextBlocks, separator: str) -> Iterator[RawRows]:
    for first_line, block in blocks:
        if block.isspace():
            yield RawRows([], [], blank_count=block.count("\n"))
            continue
        lines = block.removesuffix("\n").split("\n")
        cells = None if UNDECODABLE in block else _parse_single_line_rows(lines, separator, '"' in block)
        if cells is None:
            batch = _parse_row_by_row(first_line, lines, separator, blocks)
        else:
            batch = RawRows(range(first_line, first_line + len(lines)), cells)
        if separator and (cells is None or "'" in block):
            for row in batch.cells:
                for index, cell in enumerate(row):
                    if cell[:1] == "'":
                        row[index] = unescape_formula(cell)
        yield batch


def _parse_single_line_rows(lines: list[str], separator: str, has_quotes: bool) -> list[list[str]] | None:
    """Fast path: return the rows if each of ``lines`` is exactly one valid row, otherwise None."""
    if not separator:
        return [[line] for line in lines]
    if not has_quotes:
        return [line.split(separator) for line in lines]
    try:
        cells = list(csv.reader(lines, delimiter=separator, strict=True))
    except csv.Error:
        return None
    return cells if len(cells) == len(lines) else None


def _parse_row_by_row(line: int, lines: list[str], separator: str, blocks: _TextBlocks) -> RawRows:
    """Slow path: a quoted cell may continue into later ``blocks``, and a malformed row consumes only its own line."""
    pending = deque(lines)
    line_numbers, cells, malformed = [], [], []
    # Stopping at the first row that ends on a block boundary keeps memory use constant.
    while pending:
        consumed = [pending.popleft()]
        row = _parse_row(consumed, pending, separator, blocks)
        if row is None or UNDECODABLE in "".join(consumed):
            problem = _UNCLOSED_QUOTE_MESSAGE if row is None else UNDECODABLE_MESSAGE
            malformed.append(MalformedRow(line, problem, "\n".join(consumed).replace(UNDECODABLE, "\ufffd")))
        else:
            line_numbers.append(line)
            cells.append(row)
        line += len(consumed)
    return RawRows(line_numbers, cells, malformed)


def _parse_row(consumed: list[str], pending: deque[str], separator: str, blocks: _TextBlocks) -> list[str] | None:
    """Parse the row that starts at ``consumed[0]``, moving its continuation lines from ``pending`` to ``consumed``."""
    if not separator or '"' not in consumed[0]:
        return consumed[0].split(separator) if separator else consumed[:1]

    def iter_lines() -> Iterator[str]:
        yield consumed[0] + "\n"
        while True:
            if not pending:
                if (next_block := next(blocks, None)) is None:
                    return
                pending.extend(next_block[1].removesuffix("\n").split("\n"))
            consumed.append(pending.popleft())
            yield consumed[-1] + "\n"

    try:
        row = next(csv.reader(iter_lines(), delimiter=separator, strict=True))
        if separator != "\t" or not any("\n" in cell and "\t" in cell for cell in row):
            return row
    except csv.Error:
        pass
    pending.extendleft(reversed(consumed[1:]))
    del consumed[1:]
    # Spreadsheets quote TSV cells and most other programs do not, so in TSV an invalid quote is literal text.
    return consumed[0].split(separator) if separator == "\t" else None
