"""Comparing two knowledge bases or two models on a corpus."""

import logging
from dataclasses import dataclass, replace

from kbgate.atomic_io import PathLike
from kbgate.errors import KbgateError
from kbgate.evaluation.comparison import Comparison, compare_routers
from kbgate.evaluation.metrics import infer_task
from kbgate.evaluation.route_changes import Router
from kbgate.files.columns import TableOptions
from kbgate.files.corpus import CorpusSource, list_corpus_files, read_texts
from kbgate.files.tables import DEFAULT_TABLE_OPTIONS
from kbgate.kb.store import KnowledgeBase
from kbgate.linking.linker import Linker
from kbgate.model.classifier import Classifier
from kbgate.pipelines.guard import DEFAULT_MAX_DROP, check_max_drop
from kbgate.pipelines.model_source import ModelSource, list_model_inputs, open_classifier
from kbgate.pipelines.opening import InferenceConfig
from kbgate.pipelines.reports.pages import ReportFile, format_title, write_report

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Side:
    """A model, a KB and a KB version. The new side's ``model`` and ``kb`` default to the old side's."""

    model: ModelSource | None = None
    kb: PathLike | None = None
    version: int | None = None


def compare(
    file: CorpusSource,
    old: Side,
    new: Side | None = None,
    *,
    max_drop: float = DEFAULT_MAX_DROP,
    language: str | None = None,
    task: str | None = None,
    cnprobase: str | None = None,
    device: str | None = None,
    options: TableOptions = DEFAULT_TABLE_OPTIONS,
    report: ReportFile | None = None,
) -> Comparison:
    """Compare ``new`` with ``old`` on ``file``. Without ``new`` and ``old.version``, compare the KB's last change."""
    new = new or Side()
    check_max_drop(max_drop)
    if old.model is None:
        raise KbgateError("The old side has no model. Pass --model.")
    if not (examples := list(read_texts(file, options))):
        raise KbgateError(f"{format_title(file)} has no texts. Pass at least one row.")
    config = InferenceConfig(old.kb, cnprobase, device, language, task)
    before = open_classifier(old.model, config)
    if new.model is not None:
        after = open_classifier(new.model, replace(config, kb=new.kb or old.kb))
    elif before.model.knowledge is None:
        raise KbgateError("The old side is a text-only model, so no KB change affects it. Pass --new-model.")
    else:
        after = before if new.kb is None else _replace_kb(before, KnowledgeBase.open(new.kb))
    if report:
        model_files = [*list_model_inputs(old.model, before), *list_model_inputs(new.model or old.model, after)]
        report.check_path([*list_corpus_files(file, options), *model_files])
    after = _select_version(after, new.version)
    if new.model is None and new.kb is None and old.version is None:
        old = replace(old, version=max(after.linker.version - 1, 0))
    before = _select_version(before, old.version)
    task = infer_task(before if before.model.is_joint else after, examples, task)
    old_router = Router(before, before.resolve_task(task if before.model.is_joint else None), language)
    new_router = Router(after, after.resolve_task(task if after.model.is_joint else None), language)
    old_router.check_labels(examples)
    comparison = compare_routers(old_router, new_router, examples, max_drop)
    if not comparison.has_labels:
        logger.warning("No row has a label, so the comparison cannot fail. To select labels, pass --label-column.")
    if report:
        write_report(report, "comparison.html", title=format_title(file), comparison=comparison)
    return comparison


def _select_version(classifier: Classifier, version: int | None) -> Classifier:
    if version is None:
        return classifier
    if classifier.linker.kb is None:
        raise KbgateError(f"Cannot select version {version} without a knowledge base. Pass --kb or --new-model.")
    return _replace_kb(classifier, classifier.linker.kb.at(version))


def _replace_kb(classifier: Classifier, kb: KnowledgeBase) -> Classifier:
    return classifier.with_linker(Linker(kb, providers=classifier.linker.providers))
