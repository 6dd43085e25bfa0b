"""MindMeld query files: one utterance per line, with markup such as ``{Rome|city|destination}``."""

from collections.abc import Sequence

from kbgate.errors import KbgateError
from kbgate.files.columns import ColumnSelector, TableOptions
from kbgate.files.formats.labeled_rows import LabeledRow, build_corpus_table
from kbgate.files.markup import parse_mindmeld_markup
from kbgate.files.row_batch import TableContents, make_line_error
from kbgate.files.streams import TextStream


def read_table(text: TextStream, options: TableOptions, selectors: Sequence[ColumnSelector]) -> TableContents:
    """Read the queries of ``text``. As in MindMeld, a line that starts with ``-`` and text after a tab are ignored."""
    rows = []
    for line, content in enumerate(text, 1):
        if (query := content.strip().partition("\t")[0]) and not query.startswith("-"):
            try:
                utterance, spans = parse_mindmeld_markup(query)
            except KbgateError as error:
                raise make_line_error(text.name, line, str(error)) from error
            rows.append(LabeledRow(line, utterance, None, spans))
    return build_corpus_table(text.name, rows, selectors, ("text", None))
