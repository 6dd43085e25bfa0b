"""A trained model with its linker: the object that routes utterances."""

import copy
import logging
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kbgate.atomic_io import PathLike
from kbgate.errors import KbgateError
from kbgate.kb.store import KnowledgeBase
from kbgate.linking.linker import Linker
from kbgate.linking.mentions import MentionBatch, MentionProvider
from kbgate.model.cascade import run_cascade
from kbgate.model.components import KnowledgeMetadata, Model
from kbgate.model.results import Explanation, Prediction, PredictionBatch, explain
from kbgate.model.serialization import load_model
from kbgate.model.type_features import TypeSetEncoder, get_distinct_type_set_ids
from kbgate.text.language_detection import infer_languages
from kbgate.text.normalization import DEFAULT_NORMALIZATION

logger = logging.getLogger(__name__)

PREDICTION_BATCH_SIZE = 2_000
_UNTOLD = -1  # the language of a text whose script does not tell it, and which therefore abstains


class Classifier:
    """Routes utterances with one version of a knowledge base. It never changes, and threads may share it."""

    def __init__(self, model: Model, linker: Linker) -> None:
        _check_linker(model, linker)
        self.model = model
        self.linker = linker
        self._encoder = TypeSetEncoder(model.domains)
        self._domains_met = set(model.domains)
        self._noting = threading.Lock()

    @classmethod
    def load(
        cls,
        folder: PathLike,
        *,
        kb: KnowledgeBase | PathLike | None = None,
        providers: Sequence[MentionProvider] = (),
        device: str | None = None,
        threads: int | None = None,
    ) -> Classifier:
        """Open a saved model, with ``kb`` or else the knowledge base that it was trained with."""
        model = load_model(Path(folder), device=device, threads=threads)
        if kb is None and model.knowledge and model.knowledge.kb_path:
            kb = _recorded_kb(Path(folder), model.knowledge)
        if model.knowledge is None and (kb or providers):
            logger.warning("The model %s reads text alone, so mentions do not change its answers.", folder)
        opened = None if kb is None else KnowledgeBase.open(kb)
        if opened and model.domains and not providers and opened.get_domain_displays().keys().isdisjoint(model.domains):
            logger.warning(
                "%s has none of the domains that the model %s knows, so it cannot help.", opened.path, folder
            )
        return cls(model, Linker(opened, providers=providers))

    @property
    def id(self) -> str:
        """A random id, new for each training."""
        return self.model.id

    def with_linker(self, linker: Linker) -> Classifier:
        """Return the same model with other knowledge, such as ``linker.with_names(...)``."""
        _check_linker(self.model, linker)
        classifier = copy.copy(self)
        classifier.linker = linker
        return classifier

    def refreshed(self) -> Classifier:
        """Return a classifier with the knowledge base as it is now: this one, if that has not changed."""
        linker = self.linker.refreshed()
        return self if linker is self.linker else self.with_linker(linker)

    def predict(self, text: str, *, language: str | None = None, task: str | None = None) -> Prediction:
        """Route one utterance."""
        return self.predict_many([text], language=language, task=task)[0]

    def predict_many(
        self, texts: Iterable[str], *, language: str | None = None, task: str | None = None
    ) -> list[Prediction]:
        """Route a batch. No answer depends on the others."""
        task = self.resolve_task(task)
        predictions = []
        for links in self.link_batches(texts):
            predictions += self.predict_batch(links, language=language, task=task)[task].to_predictions()
        return predictions

    def predict_tasks(self, texts: Iterable[str], *, language: str | None = None) -> list[dict[str, Prediction]]:
        """Answer every task of a joint model in one pass."""
        return [
            row for links in self.link_batches(texts) for row in _by_row(self.predict_batch(links, language=language))
        ]

    def explain(self, text: str, *, language: str | None = None, task: str | None = None) -> Explanation:
        """Give the top labels with and without knowledge, and each mention's effect on the answer."""
        task = self.resolve_task(task)
        return explain(text, self.linker, lambda links: self.predict_batch(links, language=language, task=task)[task])

    def prediction_fields(
        self, links: MentionBatch, language: str | None = None, task: str | None = None
    ) -> list[dict[str, Any]]:
        """Return the fields that an annotated row gains."""
        answers = self.predict_batch(links, language=language, task=task)
        if self.model.is_joint and task is None:
            return [{"predictions": {name: one.to_json() for name, one in row.items()}} for row in _by_row(answers)]
        return [{"prediction": one.to_json()} for one in answers[self.resolve_task(task)].to_predictions()]

    def predict_batch(
        self, links: MentionBatch, *, language: str | None = None, task: str | None = None
    ) -> dict[str, PredictionBatch]:
        """Answer ``task``, or every task, for a batch that ``linker.link_batch`` gave."""
        tasks = list(self.model.tasks) if task is None else [self.resolve_task(task)]
        if self.model.knowledge:
            self._note_new_domains(links)
        elif self.linker.normalization != DEFAULT_NORMALIZATION:
            links = Linker(None).link_batch(links.normalized.texts)  # a text-only model learned from default folding
        languages = self._languages(links.normalized.texts, language)
        answers = run_cascade(self.model, self._encoder, links, np.maximum(languages, 0), tasks)
        if self.model.is_joint:
            for one in answers.values():
                one.thresholds[languages == _UNTOLD] = np.inf
        return answers

    def link_batches(self, texts: Iterable[str]) -> Iterator[MentionBatch]:
        """Link texts in batches of the size that ``answer`` is quickest with."""
        if isinstance(texts, str):
            raise KbgateError("This takes a list of texts. For one text, call predict.")
        for batch in batched(texts, PREDICTION_BATCH_SIZE):
            try:
                links = self.linker.link_batch(batch)
            except TypeError:
                for value in (value for value in batch if not isinstance(value, str)):
                    raise KbgateError(f"{value!r} is not a text. Drop missing values, and pass strings.") from None
                raise
            yield links

    def resolve_task(self, task: str | None) -> str:
        """Return the task named, which may be left out where the model has only one."""
        tasks = self.model.tasks
        if task in tasks or (task is None and len(tasks) == 1):
            return task or next(iter(tasks))
        if not self.model.is_joint:
            raise KbgateError(f"This model has no task {task!r}: it is not a joint model. Leave --task out.")
        cause = "This model has several tasks" if task is None else f"This model has no task {task!r}"
        raise KbgateError(f"{cause}. Pass --task with one of: {', '.join(tasks)}.")

    def _languages(self, texts: Sequence[str], language: str | None) -> NDArray[np.int64]:
        known = self.model.languages
        if not self.model.is_joint:
            return np.zeros(len(texts), np.int64)
        if language is None:
            return np.array(
                [known.index(name) if name else _UNTOLD for name in infer_languages(texts, known)], np.int64
            )
        if language not in known:
            raise KbgateError(f"This model has no language {language!r}. Pass --language one of: {', '.join(known)}.")
        return np.full(len(texts), known.index(language))

    def _note_new_domains(self, links: MentionBatch) -> None:
        domains = {domain for sense in get_distinct_type_set_ids(links) for domain in links.type_sets[sense].domains}
        with self._noting:
            new = domains - self._domains_met
            self._domains_met.update(new)
        for domain in sorted(new):
            logger.warning("The model never saw the domain %r, so it is ignored until retraining.", domain)


def _recorded_kb(folder: Path, knowledge: KnowledgeMetadata) -> KnowledgeBase:
    """Open the model's own knowledge base: the copy that travelled with it, if there is one, or else the original."""
    if knowledge.relative_kb_path and (beside := folder.resolve() / knowledge.relative_kb_path).is_file():
        with suppress(KbgateError):
            if (kb := KnowledgeBase.open(os.path.normpath(beside))).id == knowledge.kb_id:
                return kb
    if not Path(path := str(knowledge.kb_path)).exists():
        raise KbgateError(f"The model {folder} needs the knowledge base {path}, which is missing. Name it with --kb.")
    return KnowledgeBase.open(path)


def _check_linker(model: Model, linker: Linker) -> None:
    if model.knowledge is None:
        return
    for name in set(model.knowledge.providers) - {provider.name for provider in linker.providers}:
        raise KbgateError(f"This model was trained with mentions from {name}, and needs them. Pass --{name} URL.")
    if model.knowledge.kb_path and linker.kb is None:
        raise KbgateError("This model was trained with a knowledge base, and needs one. Name it with --kb.")
    if linker.normalization != model.knowledge.normalization:
        raise KbgateError(
            f"The knowledge base matches names with {linker.normalization}, but the model was trained with "
            f"{model.knowledge.normalization}. Set those options again, or train again."
        )


def _by_row(answers: dict[str, PredictionBatch]) -> list[dict[str, Prediction]]:
    columns = [one.to_predictions() for one in answers.values()]
    return [dict(zip(answers, row, strict=True)) for row in zip(*columns, strict=True)]
