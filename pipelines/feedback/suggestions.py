"""Suggesting the names and aliases that a log asks for and the KB lacks."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from kbgate.atomic_io import PathLike
from kbgate.errors import KbgateError
from kbgate.evaluation.batches import iter_log_batches
from kbgate.files.cells import split_list
from kbgate.files.columns import TableOptions
from kbgate.files.corpus import CorpusSource, list_corpus_files, read_texts
from kbgate.files.tables import DEFAULT_TABLE_OPTIONS
from kbgate.files.writers import check_table_output, write_table
from kbgate.kb.store import KnowledgeBase
from kbgate.linking.batching import batch_texts
from kbgate.pipelines.feedback.observations import Observation, SlotObserver
from kbgate.pipelines.feedback.templates import TemplateObserver
from kbgate.pipelines.model_source import ModelSource, list_model_inputs, open_classifier
from kbgate.pipelines.opening import InferenceConfig
from kbgate.text.normalization import NormalizationOptions, normalize_names

logger = logging.getLogger(__name__)

COLUMNS = ("name", "type", "aliases", "id", "count", "match", "example")


class Suggestion(NamedTuple):
    """A new ``name``, or if ``alias`` is set, a spelling that ``match`` links to the record ``name`` and ``id``."""

    name: str
    type: str
    alias: str | None
    id: str | None
    row_count: int
    match: str | None
    example: str

    def to_json(self) -> dict[str, Any]:
        """Return a row of a name list, with the keys in ``COLUMNS``."""
        return dict(zip(COLUMNS, self, strict=True)) | {"aliases": [self.alias] if self.alias else []}


@dataclass(frozen=True)
class SuggestionReport:
    """The ``suggestions`` in descending order of count, and the ``row_count`` of the log."""

    suggestions: list[Suggestion]
    row_count: int


def suggest_names(
    log: CorpusSource,
    model: ModelSource,
    count: int = 100,
    *,
    min_count: int = 2,
    output: PathLike | None = None,
    config: InferenceConfig = InferenceConfig(),  # noqa: B008
    options: TableOptions = DEFAULT_TABLE_OPTIONS,
    overwrite: bool = False,
) -> SuggestionReport:
    """Return up to ``count`` names and aliases that at least ``min_count`` rows of ``log`` ask for.

    ``output`` is a name list for ``kb add --from``. The KB is not modified.
    """
    if count < 1 or min_count < 1:
        raise KbgateError(f"count and min_count must be at least 1, got count={count} and min_count={min_count}.")
    classifier = open_classifier(model, config)
    linker, task_name = classifier.linker, classifier.resolve_task(config.task)
    if linker.kb is None or classifier.model.knowledge is None:
        raise KbgateError("The model was trained without a knowledge base, so it knows no types. Train it with --kb.")
    if output is not None:
        inputs = [*list_corpus_files(log, options), *list_model_inputs(model, classifier)]
        check_table_output(Path(output), overwrite=overwrite, inputs=inputs)
    task, row_count = classifier.model.tasks[task_name], 0
    observer = SlotObserver(task) if task.slots else TemplateObserver(linker)
    for batch in iter_log_batches(read_texts(log, options), "Parsing"):
        observer.add_batch(batch, classifier.parse_many(batch.texts, language=config.language, task=task_name))
        row_count += sum(batch.counts)
    if not row_count:
        raise KbgateError("The log has no texts. Check the path and --text-column.")
    if observer.counter.was_pruned:
        logger.info("The log has too many distinct values to count exactly, so low counts are lower bounds.")
    ranked = _rank_observations(list(observer.iter_observations()), linker.normalization, min_count)
    suggestions = list(islice(_drop_curated(ranked, linker.kb, linker.normalization), count))
    if output is not None:
        write_table(Path(output), COLUMNS, map(_format_row, suggestions))
    return SuggestionReport(suggestions, row_count)


def _rank_observations(
    observations: list[Observation], options: NormalizationOptions, min_count: int
) -> Iterator[tuple[str, Suggestion]]:
    """Yield one suggestion for each match key, with its most frequent spelling and interpretation, best first."""
    batches = batch_texts(observation.text for observation in observations)
    groups: defaultdict[str, list[Observation]] = defaultdict(list)
    for key, item in zip(
        (key for texts in batches for key in normalize_names(texts, options)), observations, strict=True
    ):
        groups[key].append(item)
    totals = {key: sum(item.row_count for item in group) for key, group in groups.items()}
    scores = {key: sum(item.row_count * item.score for item in group) for key, group in groups.items()}
    for key in sorted(
        (key for key in groups if totals[key] >= min_count), key=lambda key: (-totals[key], -scores[key])
    ):
        spellings, interpretations = Counter[str](), Counter[Any]()
        for item in groups[key]:
            spellings[item.text] += item.row_count
            interpretations[item.type, item.fuzzy_match] += item.row_count
        [(text, _)], [((raw_type, record), _)] = spellings.most_common(1), interpretations.most_common(1)
        example = max(groups[key], key=lambda item: item.row_count).example
        if record:
            yield key, Suggestion(record.name, raw_type, text, record.id, totals[key], record.match, example)
        else:
            yield key, Suggestion(text, raw_type, None, None, totals[key], None, example)


def _drop_curated(
    ranked: Iterable[tuple[str, Suggestion]], kb: KnowledgeBase, options: NormalizationOptions
) -> Iterator[Suggestion]:
    """Drop the names that are too short to link, blocked or removed, or that ``kb`` stores under that type."""
    blocked_keys = set(normalize_names(kb.get_blocked_names(), options))
    for key, suggestion in ranked:
        if len(key) >= options.min_length and key not in blocked_keys:
            entries = kb.lookup(suggestion.alias or suggestion.name)
            if not any(entry.type == suggestion.type or entry.status == "removed" for entry in entries):
                yield suggestion


def _format_row(suggestion: Suggestion) -> Suggestion:
    """Write an alias as a JSON list if a list cell would split it."""
    if (alias := suggestion.alias) and split_list(alias) != (alias,):
        return suggestion._replace(alias=orjson.dumps([alias]).decode())
    return suggestion
