"""fastText training lines: ``__label__music play the paper moon``."""

from collections.abc import Sequence
from functools import partial

from kbgate.files.columns import ColumnSelector, TableOptions
from kbgate.files.row_batch import CellRowBatch, MalformedRow, TableContents
from kbgate.files.streams import UNDECODABLE, UNDECODABLE_MESSAGE, TextStream
from kbgate.formatting import format_list

PREFIX = "__label__"
COLUMNS = ("text", "label")


def read_table(text: TextStream, options: TableOptions, selectors: Sequence[ColumnSelector]) -> TableContents:
    """Read each line of ``text`` as an utterance and one label, which may be at any position in the line."""
    return TableContents(COLUMNS, (partial(_parse_block, text.name, line, block) for line, block in text.iter_blocks()))


def _parse_block(file: str, first_line: int, block: str) -> CellRowBatch:
    lines, cells, malformed = [], [], []
    for line, content in enumerate(block.split("\n"), first_line):
        words = content.split()
        # Many tutorials put a comma after the label, either attached or as a separate token.
        labels = list(dict.fromkeys(word[len(PREFIX) :].rstrip(",") for word in words if word.startswith(PREFIX)))
        if UNDECODABLE in content:
            malformed.append(MalformedRow(line, UNDECODABLE_MESSAGE, content.replace(UNDECODABLE, "\ufffd")))
        elif len(labels) > 1:
            problem = f"multi-label lines are not supported, got {format_list(labels)}. Keep one label per line."
            malformed.append(MalformedRow(line, problem, content))
        elif words:
            lines.append(line)
            text = " ".join(word for word in words if not word.startswith(PREFIX))
            cells.append([text.removeprefix(", "), labels[0] if labels else ""])
    return CellRowBatch(file, COLUMNS, lines, cells, malformed_rows=malformed)
