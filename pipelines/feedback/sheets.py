"""The output files of ``kbgate select``: a sheet to correct, or Label Studio's tasks and labeling configuration."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import orjson

from kbgate.atomic_io import PathLike, check_output_file, write_atomically
from kbgate.files.spans import SpanLabel, read_spans
from kbgate.files.writers import TABLE_SUFFIXES, check_table_output, write_table
from kbgate.model.components import Model
from kbgate.model.results import SCORE_DECIMALS, Entity

logger = logging.getLogger(__name__)

_TASKS_SUFFIX, _CONFIG_SUFFIX = ".json", ".xml"


class SelectedRow(NamedTuple):
    """A text and the model's guesses. ``entities`` is None if the model was trained without span labels."""

    text: str
    label: str
    score: float
    alternative: str  # the second most probable label
    row_count: int  # of the log's rows that have this text
    line: int
    entities: tuple[Entity, ...] | None

    def to_json(self) -> dict[str, Any]:
        """Return a row of the sheet, with the entities as span labels."""
        fields: dict[str, Any] = {"text": self.text, "label": self.label}
        if self.entities is not None:
            fields["entities"] = [{"start": item.start, "end": item.end, "slot": item.slot} for item in self.entities]
        score = round(self.score, SCORE_DECIMALS)
        return fields | {"score": score, "alternative": self.alternative, "count": self.row_count, "line": self.line}


def check_sheet_output(path: Path, *, overwrite: bool, inputs: Sequence[PathLike]) -> None:
    """Reject an unusable ``path`` before the log is read."""
    check_table_output(path, overwrite=overwrite, inputs=inputs, suffixes=(*TABLE_SUFFIXES, _TASKS_SUFFIX))
    if path.suffix.lower() == _TASKS_SUFFIX:
        check_output_file(path.with_suffix(_CONFIG_SUFFIX), overwrite=overwrite, inputs=inputs)


def write_sheet(path: Path, rows: Sequence[SelectedRow], model: Model, task: str) -> None:
    """Write ``rows``, which ``task`` of ``model`` predicted, in the format of the suffix of ``path``."""
    if path.suffix.lower() == _TASKS_SUFFIX:
        config_path = path.with_suffix(_CONFIG_SUFFIX)
        with write_atomically(path) as tasks_file, write_atomically(config_path) as config_file:
            tasks_file.write_bytes(
                orjson.dumps([_build_task(row, model.id) for row in rows], option=orjson.OPT_INDENT_2)
            )
            config_file.write_text(_build_labeling_config(model, task), "utf-8")
        logger.info("Wrote Label Studio's labeling configuration to %s.", config_path)
        return
    records = [row.to_json() for row in rows]
    for record in records if path.suffix.lower() != ".jsonl" and "entities" in records[0] else ():
        record["entities"] = _format_span_cell(record["text"], record["entities"])
    write_table(path, list(records[0]), [list(record.values()) for record in records])


def _format_span_cell(text: str, spans: list[dict[str, Any]]) -> str:
    """Return ``text`` with Rasa's markup, which is easy to edit, or JSON if brackets or roles make that ambiguous."""
    markup = text
    for span in reversed(spans):
        start, end, slot = span.values()
        entity, _, role = slot.partition(":")
        annotation = orjson.dumps({"entity": entity, "role": role}).decode() if role else f"({entity})"
        markup = f"{markup[:start]}[{markup[start:end]}]{annotation}{markup[end:]}"
    parsed = read_spans(markup, text) or ()
    slots = [(span.start, span.end, span.learned_slot) if isinstance(span, SpanLabel) else None for span in parsed]
    return markup if slots == [tuple(span.values()) for span in spans] else orjson.dumps(spans).decode()


def _build_task(row: SelectedRow, model_id: str) -> dict[str, Any]:
    results = [{"from_name": "intent", "to_name": "text", "type": "choices", "value": {"choices": [row.label]}}]
    for entity in row.entities or ():
        value: Any = {"start": entity.start, "end": entity.end, "text": entity.text, "labels": [entity.slot]}
        results.append({"from_name": "slots", "to_name": "text", "type": "labels", "value": value})
    prediction = {"model_version": f"kbgate {model_id[:8]}", "score": round(row.score, SCORE_DECIMALS)}
    data = {"text": row.text, "count": row.row_count, "line": row.line}
    return {"data": data, "predictions": [prediction | {"result": results}]}


def _build_labeling_config(model: Model, task: str) -> str:
    view = ElementTree.Element("View")
    if tagger := model.tasks[task].slots:
        labels = ElementTree.SubElement(view, "Labels", name="slots", toName="text")
        labels.extend(ElementTree.Element("Label", value=slot) for slot in tagger.slot_names)
    ElementTree.SubElement(view, "Text", name="text", value="$text")
    choices = ElementTree.SubElement(view, "Choices", name="intent", toName="text", choice="single", showInline="true")
    choices.extend(
        ElementTree.Element("Choice", value=name) for name in (*model.tasks[task].labels, *model.out_of_scope)
    )
    ElementTree.indent(view)
    return ElementTree.tostring(view, "unicode") + "\n"
