"""The contents of a Rasa training data file, independent of its syntax."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from kbgate.errors import KbgateError
from kbgate.files.formats.labeled_rows import LabeledRow
from kbgate.files.markup import parse_rasa_markup
from kbgate.files.row_batch import make_line_error

logger = logging.getLogger(__name__)

ITEM_KINDS = ("intent", "lookup", "synonym", "regex")
_MAX_OFFSET_DIGITS = 9


@dataclass
class RasaData:
    """The contents of one Rasa file. ``ignored`` counts what kbgate does not use, by a description of its kind."""

    file: str
    examples: list[LabeledRow] = field(default_factory=list)
    lookups: list[tuple[int, str, str]] = field(default_factory=list)  # line, name, table
    synonyms: list[tuple[int, str, str]] = field(default_factory=list)  # line, value, synonym
    regexes: list[tuple[str, str]] = field(default_factory=list)  # name, pattern
    entity_values: list[tuple[str, str]] = field(default_factory=list)  # value, entity type
    ignored: Counter[str] = field(default_factory=Counter)

    def add_item(self, kind: str, name: str, line: int, text: str) -> None:
        """Add the example ``text`` of the item ``name``, whose ``kind`` is one of ``ITEM_KINDS``."""
        if kind == "intent":
            try:
                utterance, spans = parse_rasa_markup(text)
            except KbgateError as error:
                raise make_line_error(self.file, line, str(error)) from error
            self.add_example(LabeledRow(line, utterance, name, spans))
        elif kind == "lookup":
            self.lookups.append((line, text, name))
        elif kind == "synonym":
            self.synonyms.append((line, name, text))
        else:
            self.regexes.append((name, text))

    def add_example(self, example: LabeledRow) -> None:
        """Add ``example`` and its entities. An entity whose value differs from its text declares a synonym."""
        if example.label:
            self.examples.append(example)
        else:
            self.ignored["examples with no intent"] += 1
        for span in example.spans:
            if (text := _get_span_text(span, example.text)) and isinstance(span.get("entity"), str):
                value = span["value"] if isinstance(span.get("value"), str) and span["value"] else text
                self.entity_values.append((value, span["entity"]))
                if value != text:
                    self.synonyms.append((example.line, value, text))
                if span.get("group") is not None:
                    self.ignored["entity groups"] += 1

    def skip_lookup_file(self, line: int, path: str) -> None:
        """Report that the lookup table at ``line`` names the file ``path``, which is not read."""
        self.ignored["lookup tables in separate files"] += 1
        logger.warning("%s, line %d: %s is not read. Import that file with --type.", self.file, line, path)


def _get_span_text(span: Any, text: str) -> str:
    offsets = [str(span.get(key)) for key in ("start", "end")] if isinstance(span, dict) else [""]
    is_valid = all(offset.isdecimal() and len(offset) <= _MAX_OFFSET_DIGITS for offset in offsets)
    return text[int(offsets[0]) : int(offsets[1])] if is_valid else ""
