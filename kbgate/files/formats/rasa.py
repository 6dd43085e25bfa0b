"""Rasa training data, in YAML, JSON or Markdown: intents as a corpus, and lookups and synonyms as a name list."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kbgate import limits
from kbgate.atomic_io import PathLike
from kbgate.errors import KbgateError
from kbgate.files.columns import ColumnSelector, TableOptions
from kbgate.files.formats.json_document import JsonDocument
from kbgate.files.formats.labeled_rows import LabeledRow, NameRow, build_corpus_table, build_name_batch, has_role
from kbgate.files.formats.rasa_data import RasaData
from kbgate.files.formats.rasa_markdown import read_markdown
from kbgate.files.formats.rasa_yaml import read_yaml
from kbgate.files.formats.registry import RASA_MARKDOWN_SECTION, is_rasa_markdown
from kbgate.files.row_batch import CellRowBatch, RowBatch, TableContents, format_cell
from kbgate.files.streams import TextStream, get_suffix, open_text

DEFAULT_SYNONYM_TYPE = "synonym"  # for a synonym that no lookup table or annotation gives a type
_NLU_KEY = re.compile(r"""^["']?nlu["']?\s*:|"rasa_nlu_data"(?=\s*:)""", re.MULTILINE)
_NLU_MARKERS = {".yml": _NLU_KEY, ".yaml": _NLU_KEY, ".json": _NLU_KEY, ".md": RASA_MARKDOWN_SECTION}


@dataclass(frozen=True)
class RasaResources:
    """What Rasa data holds besides examples and lookup tables.

    ``synonyms`` maps a lower-case entity text to its value, as Rasa's EntitySynonymMapper does. ``regexes`` holds
    (name, pattern) pairs, which are not compiled. ``ignored`` counts what is not carried over, by kind.
    """

    synonyms: dict[str, str]
    regexes: list[tuple[str, str]]
    ignored: dict[str, int]


def read_table(text: TextStream, options: TableOptions, selectors: Sequence[ColumnSelector]) -> TableContents:
    """Read names, types and aliases if ``selectors`` includes the role ``name``; otherwise texts and labels."""
    data = _parse_file(text)
    if has_role(selectors, "name"):
        return next(_iter_name_batches([data], text.name)).to_contents()
    return build_corpus_table(text.name, data.examples, selectors)


def read_project_names(directory: Path, encoding: str | None) -> list[RowBatch]:
    """Read the names of the project in ``directory``. One file may define the type of another file's synonym."""
    return [*_iter_name_batches(_read_files(find_project_files(directory, encoding), encoding), str(directory))]


def read_rasa_resources(paths: Iterable[PathLike], encoding: str | None = None) -> RasaResources:
    """Return the resources of the Rasa files and projects among ``paths``. Other paths contribute nothing."""
    files: list[Path] = []
    for path in map(Path, paths):
        if path.is_dir():
            files += find_project_files(path, encoding)
        elif path.is_file() and _has_nlu_data(path, encoding):
            files.append(path)
    project = _read_files(files, encoding)
    return RasaResources(
        {synonym.lower(): value for data in project for _, value, synonym in data.synonyms},
        [regex for data in project for regex in data.regexes],
        dict(sum((data.ignored for data in project), Counter[str]())),
    )


def find_project_files(directory: Path, encoding: str | None) -> list[Path]:
    """Return the NLU files of a project or data ``directory``, excluding tests, results and installed packages."""
    paths = []
    for parent, subdirectories, files in os.walk(directory / "data" if (directory / "data").is_dir() else directory):
        subdirectories[:] = sorted({name for name in subdirectories if name[0] != "."} - {"tests", "venv", "results"})
        candidates = (Path(parent, name) for name in sorted(files) if not name.lower().startswith((".", "readme")))
        paths += [path for path in candidates if _has_nlu_data(path, encoding)]
    return paths


def _has_nlu_data(path: Path, encoding: str | None) -> bool:
    if (marker := _NLU_MARKERS.get(get_suffix(path.name))) is None:
        return False
    with open_text(path, encoding) as text:
        return any(marker.search(block) for _, block in text.iter_blocks())


def _read_files(paths: Iterable[Path], encoding: str | None) -> list[RasaData]:
    project = []
    for path in paths:
        with open_text(path, encoding) as text:
            project.append(_parse_file(text))
    return project


def _iter_name_batches(project: Sequence[RasaData], location: str) -> Iterator[CellRowBatch]:
    if not any(data.lookups or data.synonyms for data in project):
        raise KbgateError(f"{location} has no Rasa lookup tables or synonyms. Pass a name list.")
    types: defaultdict[str, set[str]] = defaultdict(set)
    for data in project:
        for value, entity_type in [*(lookup[1:] for lookup in data.lookups), *data.entity_values]:
            types[value.casefold()].add(entity_type)
    # A value that has no type of its own takes the types of all its synonyms.
    synonym_types: defaultdict[str, set[str]] = defaultdict(set)
    for _, value, synonym in (item for data in project for item in data.synonyms):
        synonym_types[value].update(types.get(synonym.casefold(), ()))
    for data in project:
        rows = [NameRow(line, name, table, []) for line, name, table in data.lookups]
        for line, value, synonym in data.synonyms:
            value_types = types.get(value.casefold()) or synonym_types[value] or {DEFAULT_SYNONYM_TYPE}
            rows += [NameRow(line, value, entity_type, [synonym]) for entity_type in sorted(value_types)]
        yield build_name_batch(data.file, rows)


def _parse_file(text: TextStream) -> RasaData:
    data, suffix = RasaData(text.name), get_suffix(text.name)
    if text.head.lstrip().startswith("{") and '"rasa_nlu_data"' in text.head:
        _read_json(JsonDocument(text.name, text.read()), data)
    elif suffix == ".md" or is_rasa_markdown(text.head, suffix):
        read_markdown(text.read(limits.MAX_YAML_LENGTH), data)
    else:
        read_yaml(text.read(limits.MAX_YAML_LENGTH), data)
    return data


def _read_json(document: JsonDocument, data: RasaData) -> None:
    for line, text, intent, entities in _iter_json_items(document, "common_examples", "text", "intent", "entities"):
        data.add_example(LabeledRow(line, text, intent, entities if isinstance(entities, list) else []))
    for line, value, synonyms in _iter_json_items(document, "entity_synonyms", "value", "synonyms"):
        for synonym in synonyms if isinstance(synonyms, list) else ():
            data.add_item("synonym", value, line, format_cell(synonym))
    for line, name, pattern in _iter_json_items(document, "regex_features", "name", "pattern"):
        data.add_item("regex", name, line, format_cell(pattern))
    for line, table, elements in _iter_json_items(document, "lookup_tables", "name", "elements"):
        if isinstance(elements, str):
            data.skip_lookup_file(line, elements)
        for element in elements if isinstance(elements, list) else ():
            data.add_item("lookup", table, line, format_cell(element))


def _iter_json_items(document: JsonDocument, section: str, *fields: str) -> Iterator[Any]:
    """Yield the line number and ``fields`` of each item in ``section``. All but the last field are strings."""
    root = document.value.get("rasa_nlu_data")
    if not isinstance(root, dict) or not root.get(section):
        return
    for block in document.read_rows(*document.find_value(["rasa_nlu_data", section])).blocks:
        batch = block()
        if batch.malformed_rows:
            raise batch.malformed_rows[0].to_error(batch.file)
        columns = [*map(batch.get_strings, fields[:-1]), batch.get_values(fields[-1])]
        yield from zip(batch.line_numbers, *columns, strict=True)
