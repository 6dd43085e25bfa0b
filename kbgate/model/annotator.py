"""Linking and optional prediction that produce one ``Result`` for each text."""

import copy
from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import TYPE_CHECKING, NamedTuple

from kbgate.errors import KbgateError
from kbgate.linking.batching import batch_texts
from kbgate.linking.linker import Linker
from kbgate.linking.mentions import MentionBatch
from kbgate.model.entities_nbest import choose_hypothesis, validate_hypotheses
from kbgate.model.results import (
    AnyPrediction,
    LabelRanking,
    PredictionBatch,
    Result,
    ResultFormat,
    transpose_predictions,
)

if TYPE_CHECKING:  # linking alone must not import SciPy
    from kbgate.model.classifier import Attributes, Classifier, LanguageIds


class AnnotatedBatch(NamedTuple):
    """A batch's mentions, its probabilities by task, and each row's predictions. The last two need a classifier."""

    mentions: MentionBatch
    outputs: Mapping[str, PredictionBatch]
    predictions: Sequence[Mapping[str, AnyPrediction]]


class Annotator:
    """Links texts and, if ``source`` is a classifier, predicts ``task`` or all tasks. Thread-safe.

    With ``entities``, each prediction has entities, whose records do not contradict ``attributes``. ``fuzzy``
    adds fuzzy matches to the mentions, and changes no prediction.
    """

    def __init__(
        self,
        source: Linker | Classifier,
        *,
        language: str | None = None,
        task: str | None = None,
        spans: bool = False,
        entities: bool = False,
        attributes: Attributes = None,
        fuzzy: bool = False,
    ) -> None:
        if attributes and not entities:
            raise KbgateError(
                "--attribute restricts entities, so it has no effect with --no-entities. Omit one of them."
            )
        self.linker = source if isinstance(source, Linker) else source.linker
        self.classifier = None if isinstance(source, Linker) else source
        self._language, self._task, self._entities, self._attributes = language, task, entities, attributes
        self._fuzzy = fuzzy
        by_task = self.classifier is not None and self.classifier.model.is_joint and task is None
        self.format = ResultFormat("row_with_sources" if self.linker.providers else "row", by_task, spans)

    def annotate_batch(self, texts: Sequence[str], language_ids: LanguageIds | None = None) -> AnnotatedBatch:
        """Return the columns that every output format is built from, for one batch from ``batch_texts``."""
        if (classifier := self.classifier) is None:
            return AnnotatedBatch(self.linker.link_batch(texts, fuzzy=self._fuzzy), {}, [])
        language, task = self._language if language_ids is None else language_ids, self._task
        columns: Mapping[str, Sequence[AnyPrediction]]
        if self._entities:
            parsed = classifier.parse_batch(texts, language=language, task=task, attributes=self._attributes)
            mentions, outputs, columns = parsed
        else:
            mentions = self.linker.link_batch(texts)
            outputs = classifier.predict_batch(mentions, language=language, task=task)
            columns = {name: output.to_predictions() for name, output in outputs.items()}
        if self._fuzzy:
            mentions = self.linker.link_batch(texts, fuzzy=True)
        return AnnotatedBatch(mentions, outputs, transpose_predictions(columns))

    def annotate_texts(
        self, texts: Sequence[str], *, explain: bool = False, top_k: int = 0, language_ids: LanguageIds | None = None
    ) -> list[Result]:
        """Return one result for each of ``texts``, ranking ``top_k`` labels. ``language_ids`` overrides inference."""
        batches = list(batch_texts(texts))
        if self.classifier and language_ids is None:
            language_ids = self.classifier.resolve_languages(
                [text for batch in batches for text in batch], self._language
            )
        results: list[Result] = []
        for batch in batches:
            batch_ids = None if language_ids is None else language_ids[len(results) : len(results) + len(batch)]
            results += self._build_results(batch, batch_ids, explain, top_k)
        return results

    def annotate_nbest(
        self,
        hypotheses: Sequence[str],
        *,
        confidences: Sequence[float] | None = None,
        explain: bool = False,
        top_k: int = 0,
    ) -> Result:
        """Return the result for the most plausible of a recognizer's ``hypotheses``, and its ``hypothesis`` index."""
        if (classifier := self.classifier) is None:
            raise KbgateError("Choosing among n-best hypotheses needs a model. Pass one, or link each hypothesis.")
        validate_hypotheses(hypotheses, confidences)
        language_ids = classifier.infer_language_ids(hypotheses, self._language)
        parser = copy.copy(self)
        parser._entities = True  # the choice depends on the entities, even if the result omits them
        results = parser.annotate_texts(hypotheses, language_ids=language_ids)
        columns = [[result.predictions[task] for result in results] for task in results[0].predictions]
        index = choose_hypothesis(columns, confidences)
        if explain or top_k or not self._entities:
            [results[index]] = self._build_results([hypotheses[index]], language_ids[[index]], explain, top_k)
        return results[index]._replace(hypothesis=index)

    def _build_results(
        self, texts: Sequence[str], language_ids: LanguageIds | None, explain: bool, top_k: int
    ) -> list[Result]:
        batch, outputs, predictions = self.annotate_batch(texts, language_ids)
        mentions = self.linker.build_mentions(batch)
        if (classifier := self.classifier) is None or language_ids is None:
            return list(map(Result, repeat(self.format), texts, mentions))
        results = list(map(Result, repeat(self.format), texts, mentions, predictions))
        ablated = self.linker.link_many(texts) if explain and self._fuzzy else mentions
        for row, text in enumerate(texts if explain or top_k else ()):
            explanations, rankings = {}, {}
            for task, output in outputs.items():
                if explain:
                    explanations[task] = classifier.ablate_mentions(text, ablated[row], language_ids[row], task)
                if top_k:
                    rankings[task] = LabelRanking(output.rank_labels(row, top_k), float(output.thresholds[row]))
            results[row] = results[row]._replace(explanations=explanations, rankings=rankings)
        return results
