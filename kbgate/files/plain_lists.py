"""Checks of a name list that has one column and no header, since any text file can be read as one."""

import logging
import re

from kbgate.files.row_batch import CellRowBatch, RowBatch, make_line_error

logger = logging.getLogger(__name__)

_MAX_PREAMBLE_LINES = 5
_SAMPLE_LINES = 30
_CREDIT = re.compile(
    r"(by\s*[@:：]|(compiled|collected|created|generated|exported|maintained) (by|on|from)\b|©|copyright\s+[©(0-9]"
    r"|(source|author|credits?|licen[cs]e|date|(last )?updated?"
    r"|作者|来源|來源|整理者?|出典|作成者|日期|更新(日期?|时间|時間)?)\s*[:：]"
    r"|https?://|#+\s|//\s)",
    re.IGNORECASE,
)
_DATE = re.compile(r"(19|20)[0-9]{2}[-./年][0-9]{1,2}[-./月][0-9]{1,2}日?(\s+[0-9:]+|\s*更新)?\Z")


def reject_tab_separated_lines(batch: RowBatch) -> None:
    """Raise if most rows of ``batch`` contain a tab, as the lines of a word-frequency list do."""
    sample = batch.get_strings(batch.columns[0])[:_SAMPLE_LINES]
    lines = [line for line, name in zip(batch.line_numbers, sample, strict=False) if "\t" in name.strip()]
    if 2 * len(lines) > len(sample):
        problem = (
            "the lines have tab-separated columns, so a whole line is not a name. Omit --format lines, and pass "
            "--name-column 1, with --popularity-column 2 if that column is a frequency."
        )
        raise make_line_error(batch.file, lines[0], problem)


def skip_preamble(batch: RowBatch) -> RowBatch:
    """Return the first ``batch`` of a list without the credit and date lines above its names."""
    names, lines = list(map(str.strip, batch.get_strings(batch.columns[0]))), batch.line_numbers
    indices = [index for index, name in enumerate(names[:_SAMPLE_LINES]) if _CREDIT.match(name) or _DATE.match(name)]
    # In a list of dates or URLs, such lines continue past the top.
    if not indices or (count := indices[-1] + 1) > _MAX_PREAMBLE_LINES or count == len(names):
        return batch
    other_count = count - len(indices)
    precedes_blank_line = lines[count] > lines[count - 1] + 1
    has_credit = any(map(_CREDIT.match, names[:count]))
    if not (other_count <= 1 if precedes_blank_line else has_credit and not other_count):
        message = "%s, line %d: %r is read as a name. If it is a credit or a date, delete it."
        logger.warning(message, batch.file, lines[indices[0]], names[indices[0]][:60])
        return batch
    message = "%s: skipped the credit or date above line %d. To read every line as a name, pass --no-header."
    logger.warning(message, batch.file, lines[count])
    cells = [[name] for name in names[count:]]
    return CellRowBatch(batch.file, batch.columns, lines[count:], cells, blank_count=batch.blank_count)
