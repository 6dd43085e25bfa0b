"""Exported Dialogflow ES agents: training phrases as a corpus, and entities as a name list."""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kbgate.errors import KbgateError
from kbgate.files.columns import ColumnSelector
from kbgate.files.formats.json_document import JsonDocument
from kbgate.files.formats.labeled_rows import LabeledRow, build_corpus_table, build_name_batch, has_role
from kbgate.files.formats.snips import join_phrase, read_entry
from kbgate.files.row_batch import RowBatch, TableContents
from kbgate.files.streams import open_text
from kbgate.formatting import format_list

logger = logging.getLogger(__name__)

_LANGUAGE_FILE = re.compile(r"(?P<stem>.+)_(?P<kind>usersays|entries)_(?P<language>[\w-]+)\.json")
_IGNORED_ENTITY = "@sys.ignore"


def find_phrase_files(directory: Path) -> list[Path]:
    """Return the training phrase files of the agent in ``directory``, in its default language."""
    return _find_language_files(directory, "intents", "usersays")


def read_document(document: JsonDocument, selectors: Sequence[ColumnSelector]) -> TableContents | None:
    """Return the phrases of a file ``INTENT_usersays_LANGUAGE.json``, or None for any other ``document``."""
    match = _LANGUAGE_FILE.fullmatch((path := Path(document.file)).name)
    if not (match and match["kind"] == "usersays" and isinstance(document.value, list) and has_role(selectors, "text")):
        return None
    intent, rows = _read_definition(path).get("name"), []
    for line, phrase in document.iter_items(*document.find_value([])):
        if isinstance(phrase, dict) and phrase.get("isTemplate"):
            logger.warning("%s, line %d: a phrase in template mode is skipped.", document.file, line)
            continue
        text, spans = join_phrase(phrase, "data", ("alias", "meta"), document.file, line)
        annotated_chunks = (chunk for chunk in phrase["data"] if chunk.get("alias") or chunk.get("meta"))
        pairs = zip(spans, annotated_chunks, strict=True)
        spans = [
            span | {"slot": str(span["slot"]).removeprefix("@")}
            for span, chunk in pairs
            if chunk.get("meta") != _IGNORED_ENTITY
        ]
        rows.append(LabeledRow(line, text, intent, spans))
    return build_corpus_table(document.file, rows, selectors)


def read_agent_names(directory: Path) -> Iterator[RowBatch]:
    """Yield the entries of each entity type in ``directory``, except regular expressions and composite entries."""
    for path in _find_language_files(directory, "entities", "entries"):
        definition, document = _read_definition(path), _read_json(path)
        if not isinstance(document.value, list):
            raise KbgateError(f"{document.file} is not a list of Dialogflow entity entries. Export the agent again.")
        if not definition.get("isRegexp"):
            items = document.iter_items(*document.find_value([]))
            rows = [read_entry(entry, definition["name"], document.file, line) for line, entry in items]
            yield build_name_batch(document.file, [row for row in rows if not re.search(r"(^|\s)@\w", row.name)])


def _find_language_files(directory: Path, subdirectory: str, kind: str) -> list[Path]:
    files_by_language: dict[str, list[Path]] = {}
    for path in sorted((directory / subdirectory).glob(f"[!.]*_{kind}_*.json")):
        if match := _LANGUAGE_FILE.fullmatch(path.name):
            files_by_language.setdefault(match["language"].lower(), []).append(path)
    if len(files_by_language) <= 1:
        return next(iter(files_by_language.values()), [])
    language = str(_read_object(directory / "agent.json").get("language")).lower()
    languages = format_list(files_by_language)
    if language not in files_by_language:
        raise KbgateError(f"{directory} has several languages ({languages}) and no default. Pass the files of one.")
    logger.info("%s has the languages %s. Reading its default language, %s.", directory, languages, language)
    return files_by_language[language]


def _read_definition(language_file: Path) -> dict[str, Any]:
    """Return the definition beside ``language_file``. Its ``name`` may have characters that a file name cannot."""
    stem = _LANGUAGE_FILE.sub(r"\g<stem>", language_file.name)
    return {"name": stem} | _read_object(language_file.with_name(f"{stem}.json"))


def _read_object(path: Path) -> dict[str, Any]:
    value = _read_json(path).value if path.is_file() else None
    return value if isinstance(value, dict) else {}


def _read_json(path: Path) -> JsonDocument:
    with open_text(path, "utf-8") as text:
        return JsonDocument(text.name, text.read())
