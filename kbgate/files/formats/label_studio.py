"""Label Studio's JSON export: tasks whose annotations hold a choice, which is the label, and labelled regions."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

from kbgate.errors import KbgateError
from kbgate.files.columns import ColumnSelector, format_cells
from kbgate.files.formats.json_document import JsonDocument
from kbgate.files.formats.labeled_rows import LabeledRow, build_corpus_table
from kbgate.files.row_batch import TableContents, make_line_error

logger = logging.getLogger(__name__)


def read_document(document: JsonDocument, selectors: Sequence[ColumnSelector]) -> TableContents | None:
    """Return a row for each distinct annotation, or None if ``document`` is not a list of tasks."""
    selectors_by_role = {selector.role: selector for selector in selectors}
    tasks = document.value
    if "text" not in selectors_by_role or not isinstance(tasks, list) or not tasks or not _is_task(tasks[0]):
        return None
    if selectors_by_role["text"].match_headers(list(tasks[0])):
        return None
    text_field = _choose_text_field(tasks[0]["data"], selectors_by_role["text"], document.file)
    control = selectors_by_role["label"].identifier if "label" in selectors_by_role else None
    rows: list[LabeledRow] = []
    unlabeled_lines = []
    for line, task in document.iter_items(*document.find_value([])):
        if not _is_task(task):
            raise make_line_error(document.file, line, "expected a task with data and annotations. Correct it.")
        annotations = list(_iter_annotations(task, control))
        if not annotations and "label" in selectors_by_role:
            unlabeled_lines.append(line)
        elif "label" not in selectors_by_role:
            annotations = annotations[:1] or [([], [])]
        rows += [LabeledRow(line, task["data"].get(text_field), *annotation) for annotation in annotations]
    if unlabeled_lines:
        message = "%s: skipped %d task(s) with no annotated choice, the first on line %d."
        logger.warning(message, document.file, len(unlabeled_lines), unlabeled_lines[0])
    headers = (selectors_by_role["text"].identifier or "text", control or "label")
    return build_corpus_table(document.file, rows, selectors, headers)


def _is_task(value: Any) -> bool:
    match value:
        case {"data": dict(), "annotations": list()}:
            return True
    return False


def _choose_text_field(data: dict[str, Any], selector: ColumnSelector, file: str) -> str:
    fields = [key for key, value in data.items() if isinstance(value, str)]
    if (field := selector.find_column(fields, file)) is None and len(fields) != 1:
        raise KbgateError(f"{file}: the tasks' data has {format_cells(fields)}. Select one with --text-column.")
    return field or fields[0]


def _iter_annotations(task: dict[str, Any], control: str | None) -> Iterator[tuple[list[Any], list[Any]]]:
    """Yield the distinct (choices, spans) of ``task``. ``control``, if set, is the ``from_name`` of the choices."""
    annotations = [item for item in task["annotations"] if isinstance(item, dict) and not item.get("was_cancelled")]
    seen = set()
    for annotation in [item for item in annotations if item.get("ground_truth")] or annotations:
        choices: list[Any] = []
        spans = []
        for result in results if isinstance(results := annotation.get("result"), list) else ():
            match result:
                case {"value": {"labels": list(), "start": _} as span}:
                    spans.append(span)
                # Choices with offsets describe a region and not the whole text.
                case {"value": {"choices": list(values)} as value} if "start" not in value:
                    choices += values if control in (None, result.get("from_name")) else []
        if choices and (key := (str(choices), *sorted(map(str, spans)))) not in seen:
            seen.add(key)
            yield choices, spans
