"""Rasa training data in Markdown, as Rasa 1 and 2 read it."""

import re

from kbgate.files.formats.rasa_data import ITEM_KINDS, RasaData
from kbgate.files.row_batch import make_line_error

_COMMENT = re.compile(r"<!--.*?(?:--!?>|\Z)", re.DOTALL)
_SECTION = re.compile(r"##+([^:#][^:]*):(.+)")


def read_markdown(source: str, data: RasaData) -> None:
    """Add the sections of ``source``, such as ``## intent:greet``, to ``data``."""
    source = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), source)
    kind = name = ""
    for line, content in enumerate(map(str.strip, source.split("\n")), 1):
        if section := _SECTION.match(content):
            kind, name = map(str.strip, section.groups())
            if kind not in ITEM_KINDS:
                problem = f"a section must be an intent, lookup, synonym or regex, got {kind[:40]!r}. Correct it."
                raise make_line_error(data.file, line, problem)
        elif kind and content.startswith(("-", "*", "+")):
            data.add_item(kind, name, line, content[1:].strip())
        elif kind == "lookup" and content and not content.startswith("#"):
            data.skip_lookup_file(line, content)
