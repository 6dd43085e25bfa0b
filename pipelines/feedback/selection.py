"""Selecting the rows of a log that are most worth labeling."""

import logging
from dataclasses import dataclass
from pathlib import Path

from kbgate.atomic_io import PathLike
from kbgate.errors import KbgateError
from kbgate.evaluation.batches import iter_log_batches
from kbgate.files.columns import TableOptions
from kbgate.files.corpus import CorpusSource, list_corpus_files, read_texts
from kbgate.files.tables import DEFAULT_TABLE_OPTIONS
from kbgate.formatting import format_count
from kbgate.linking.batching import batch_texts
from kbgate.model.classifier import Classifier
from kbgate.pipelines.feedback.sampling import MAX_TEXT_LENGTH, Candidate, CandidatePool, choose_diverse
from kbgate.pipelines.feedback.sheets import SelectedRow, check_sheet_output, write_sheet
from kbgate.pipelines.model_source import ModelSource, list_model_inputs, open_classifier
from kbgate.pipelines.opening import InferenceConfig
from kbgate.text.normalization import normalize_names

logger = logging.getLogger(__name__)

MAX_SELECTED_ROWS = 10_000
POOL_CAPACITY = 20_000


@dataclass(frozen=True)
class Selection:
    """The selected ``rows``, best first, and the ``row_count`` of the log."""

    rows: list[SelectedRow]
    row_count: int


def select_rows(
    log: CorpusSource,
    model: ModelSource,
    count: int = 100,
    *,
    output: PathLike | None = None,
    exclude: CorpusSource = (),
    config: InferenceConfig = InferenceConfig(),  # noqa: B008
    options: TableOptions = DEFAULT_TABLE_OPTIONS,
    overwrite: bool = False,
) -> Selection:
    """Select ``count`` distinct texts of ``log`` that are not in ``exclude``, by uncertainty and diversity.

    ``output`` is a sheet that ``train`` reads, or with the suffix ``.json``, tasks for Label Studio.
    """
    if not 1 <= count <= MAX_SELECTED_ROWS:
        raise KbgateError(f"The count of rows to select must be from 1 to {MAX_SELECTED_ROWS:,}, got {count:,}.")
    classifier = open_classifier(model, config)
    task = classifier.resolve_task(config.task)
    if output is not None:
        inputs = [*list_corpus_files(log, options), *list_corpus_files(exclude), *list_model_inputs(model, classifier)]
        check_sheet_output(Path(output), overwrite=overwrite, inputs=inputs)
    excluded_batches = batch_texts(example.text for example in read_texts(exclude, name="excluded rows"))
    pool = CandidatePool(POOL_CAPACITY, {key for texts in excluded_batches for key in normalize_names(texts)})
    row_count = 0
    for batch in iter_log_batches(read_texts(log, options), "Scoring"):
        mentions = classifier.linker.link_batch(batch.texts)
        pool.add_batch(
            batch, classifier.predict_batch(mentions, language=config.language, task=task)[task].probabilities
        )
        row_count += sum(batch.counts)
    if not (chosen := choose_diverse(pool.list_candidates(), count)):
        raise KbgateError(
            f"Nothing to select: the log has {format_count(row_count, 'row')}, and none is outside --exclude and at "
            f"most {MAX_TEXT_LENGTH:,} characters long. Check the path and --text-column."
        )
    if len(chosen) < count:
        logger.warning("The log has only %s to select from.", format_count(len(chosen), "distinct text"))
    rows = _predict_rows(classifier, chosen, config.language, task)
    if output is not None:
        write_sheet(Path(output), rows, classifier.model, task)
    return Selection(rows, row_count)


def _predict_rows(
    classifier: Classifier, candidates: list[Candidate], language: str | None, task: str
) -> list[SelectedRow]:
    texts = [candidate.text for candidate in candidates]
    rankings = classifier.predict_top_k(texts, 2, language=language, task=task)
    # Without a tagger, entities are KB mentions. In the sheet, they would become span labels that nobody asked for.
    parsed = classifier.parse_many(texts, language=language, task=task) if classifier.model.tasks[task].slots else []
    entities = [parsed[row].entities if parsed else None for row in range(len(texts))]
    return [
        SelectedRow(candidate.text, best.label, best.score, second.label, candidate.count, candidate.line, row_entities)
        for candidate, (best, second), row_entities in zip(candidates, rankings, entities, strict=True)
    ]
