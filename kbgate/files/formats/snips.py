"""Snips NLU datasets, and the files of the Snips benchmark, which map an intent to its utterances."""

from collections.abc import Iterator, Sequence
from typing import Any

from kbgate.errors import KbgateError
from kbgate.files.columns import ColumnSelector
from kbgate.files.formats.json_document import JsonDocument
from kbgate.files.formats.labeled_rows import LabeledRow, NameRow, build_corpus_table, build_name_batch, has_role
from kbgate.files.markup import MarkedText, join_chunks
from kbgate.files.row_batch import TableContents, make_line_error


def read_document(document: JsonDocument, selectors: Sequence[ColumnSelector]) -> TableContents | None:
    """Return the utterances of ``document``, or its entities for the role ``name``. Return None if it is not Snips."""
    root = document.value
    if not isinstance(root, dict):
        return None
    intents = root.get("intents")
    if isinstance(intents, dict) and any(isinstance(item, dict) and "utterances" in item for item in intents.values()):
        if has_role(selectors, "name"):
            return _read_entities(document)
        items = _iter_items(document, ["intents"], "utterances")
    elif any(map(_is_utterance_list, root.values())):
        items = _iter_items(document, [], None)
    else:
        return None
    if not has_role(selectors, "text"):
        return None
    rows = []
    for intent, line, utterance in items:
        text, spans = join_phrase(utterance, "data", ("slot_name", "entity"), document.file, line)
        rows.append(LabeledRow(line, text, intent, spans))
    return build_corpus_table(document.file, rows, selectors)


def join_phrase(phrase: Any, key: str, slot_keys: Sequence[str], file: str, line: int) -> MarkedText:
    """Join the chunks in ``phrase[key]``. A chunk's slot is the value of the first of ``slot_keys`` that it has."""
    chunks = phrase.get(key) if isinstance(phrase, dict) else None
    if not isinstance(chunks, list) or not all(
        isinstance(chunk, dict) and isinstance(chunk.get("text", ""), str) for chunk in chunks
    ):
        raise make_line_error(
            file, line, f'expected an utterance such as {{"{key}": [{{"text": "..."}}]}}. Correct it.'
        )
    slots = (next(filter(None, map(chunk.get, slot_keys)), None) for chunk in chunks)
    return join_chunks(
        (chunk.get("text", ""), [{"slot": slot}] if slot else []) for chunk, slot in zip(chunks, slots, strict=True)
    )


def read_entry(entry: Any, entity_type: str, file: str, line: int) -> NameRow:
    """Return the entity ``{"value": ..., "synonyms": [...]}``, which is the same in Snips and Dialogflow."""
    match entry:
        case {"value": str(value)} if isinstance(synonyms := entry.get("synonyms") or [], list):
            return NameRow(line, value, entity_type, [synonym for synonym in synonyms if synonym != value])
    raise make_line_error(file, line, 'expected an entry such as {"value": "...", "synonyms": []}. Correct it.')


def _is_utterance_list(value: Any) -> bool:
    match value:
        case [{"data": [{"text": str()}, *_]} as first, *_]:
            return "text" not in first
    return False


def _read_entities(document: JsonDocument) -> TableContents:
    items = _iter_items(document, ["entities"], "data") if isinstance(document.value.get("entities"), dict) else ()
    if not (rows := [read_entry(entry, name, document.file, line) for name, line, entry in items]):
        raise KbgateError(f"{document.file} has no Snips entity values. Pass a name list.")
    return build_name_batch(document.file, rows).to_contents()


def _iter_items(document: JsonDocument, keys: list[str], list_key: str | None) -> Iterator[tuple[str, int, Any]]:
    """Yield (name, line, item) for the arrays in the object at ``keys``, each directly or under ``list_key``."""
    start, groups = document.find_value(keys)
    for name, group_start in document.locate_keys(start).items():
        items, items_start = groups[name], group_start
        if list_key is not None:
            if not isinstance(items, dict) or list_key not in items:
                continue
            items, items_start = items[list_key], document.locate_keys(group_start)[list_key]
        if isinstance(items, list):
            yield from ((name, line, item) for line, item in document.iter_items(items_start, items))
