"""Batched inference for the server: each batch uses one snapshot, and each request fails independently."""

import logging
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from kbgate.errors import KbgateError
from kbgate.linking.search import TooManyMatchesError
from kbgate.model.annotator import Annotator
from kbgate.model.classifier import Classifier, LanguageIds
from kbgate.model.results import Result
from kbgate.pipelines.serving import rasa, schemas
from kbgate.pipelines.serving.responses import ResponseBuilder
from kbgate.pipelines.serving.schemas import InferenceRequest, RequestError
from kbgate.pipelines.serving.snapshots import ServingSnapshot
from kbgate.pipelines.serving.transport import CLIENT_CLOSED_REQUEST

logger = logging.getLogger(__name__)

# A larger request runs in slices, which bounds its memory, its holds of the GIL, and the work after a disconnect.
MAX_SLICE_SIZE = 16_384

type Outcome = ResponseBuilder | RequestError


class _GroupKey(NamedTuple):
    """Requests with equal keys, no ``names`` and no ``nbest`` share one call to the model."""

    schema: type[InferenceRequest]
    language: str | None = None
    task: str | None = None
    attributes: tuple[tuple[str, str], ...] = ()
    entities: bool = False
    explain: bool = False
    fuzzy: bool = False


@dataclass(frozen=True)
class BatchProcessor:
    """Runs requests on ``snapshot``. ``language`` and ``task`` are the defaults for requests that omit them."""

    snapshot: ServingSnapshot
    language: str | None = None
    task: str | None = None
    is_cancelled: Callable[[], bool] = lambda: False

    def process_requests(self, requests: Sequence[InferenceRequest]) -> list[Outcome]:
        """Return the response or the error of each of ``requests``."""
        groups: defaultdict[_GroupKey | int, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            is_separate = request.names or (isinstance(request, schemas.PredictRequest) and request.nbest)
            groups[index if is_separate else self._get_group_key(request)].append(index)
        outcomes: dict[int, Outcome] = {}
        for indexes in groups.values():
            outcomes.update(zip(indexes, self._process_group([requests[index] for index in indexes]), strict=True))
        return [outcomes[index] for index in range(len(requests))]

    def _get_group_key(self, request: InferenceRequest) -> _GroupKey:
        if isinstance(request, schemas.LinkRequest):
            return _GroupKey(type(request), fuzzy=request.fuzzy)
        assert isinstance(request, schemas.ModelRequest)
        options = request.language or self.language, request.task or self.task, tuple(request.attributes.items())
        if isinstance(request, schemas.PredictRequest):
            return _GroupKey(type(request), *options, request.entities, request.explain)
        return _GroupKey(type(request), *options, entities=True)

    def _process_group(self, requests: Sequence[InferenceRequest]) -> Sequence[Outcome]:
        """Run ``requests`` together. If that fails, retry them individually to isolate the error."""
        try:
            return self._run_inference(requests)
        except Exception as error:
            if len(requests) == 1:
                return [_convert_error(error, bool(self.snapshot.classifier.linker.providers))]
        return [outcome for request in requests for outcome in self._process_group([request])]

    def _run_inference(self, requests: Sequence[InferenceRequest]) -> list[ResponseBuilder]:
        key = self._get_group_key(requests[0])
        link_only = key.schema is schemas.LinkRequest
        classifier, ignored_types = self.snapshot.apply_names(requests[0].names, link_only=link_only)
        _validate_language_and_task(classifier, key)
        responses = [ResponseBuilder(request, self.snapshot, ignored_types) for request in requests]
        if len(requests) == 1:
            for results in self._annotate_requests(classifier, key, requests):
                responses[0].add_results(results)
        else:
            remaining = (result for part in self._annotate_requests(classifier, key, requests) for result in part)
            for request, response in zip(requests, responses, strict=True):
                response.add_results(list(islice(remaining, len(request.utterances))))
        for response in responses:
            response.finish()
        return responses

    def _annotate_requests(
        self, classifier: Classifier, key: _GroupKey, requests: Sequence[InferenceRequest]
    ) -> Iterator[list[Result]]:
        """Yield the results for the concatenated texts of ``requests``, one slice at a time."""
        link_only, request = key.schema is schemas.LinkRequest, requests[0]
        annotator = Annotator(
            classifier.linker if link_only else classifier,
            language=key.language,
            task=key.task,
            entities=key.entities,
            attributes=dict(key.attributes) or None,
            fuzzy=key.fuzzy,
        )
        if isinstance(request, schemas.PredictRequest) and request.nbest:
            yield [annotator.annotate_nbest(request.texts, confidences=request.confidences, explain=key.explain)]
            return
        top_k = int(key.schema is schemas.PlaygroundRequest)  # a ranking has the abstention threshold
        if key.schema is schemas.ParseRequest:
            top_k = rasa.get_ranking_length(classifier.get_labels(key.task))
        needs_languages = classifier.model.is_joint and key.language is None and not link_only
        language_ids = _infer_language_ids(classifier, requests) if needs_languages else None
        texts = [text for request in requests for text in request.utterances]
        for rows in _slice_texts(texts, request):
            if self.is_cancelled():
                raise RequestError(CLIENT_CLOSED_REQUEST, "The request was cancelled.")
            slice_ids = None if language_ids is None else language_ids[rows]
            yield annotator.annotate_texts(texts[rows], explain=key.explain, top_k=top_k, language_ids=slice_ids)


def _slice_texts(texts: Sequence[str], request: InferenceRequest) -> Iterator[slice]:
    """Partition ``texts`` into slices of one text or of at most ``MAX_SLICE_SIZE``, by the estimates of ``request``."""
    start = total_size = 0
    for index, size in enumerate(map(request.estimate_text_size, texts)):
        if total_size + size > MAX_SLICE_SIZE and index > start:
            yield slice(start, index)
            start, total_size = index, 0
        total_size += size
    if texts:
        yield slice(start, len(texts))


def _validate_language_and_task(classifier: Classifier, key: _GroupKey) -> None:
    model = classifier.model
    if key.language is not None and model.is_joint and key.language not in model.languages:
        choices = ", ".join(model.languages)
        raise RequestError(422, f"This model has no language {key.language!r}. Pass one of: {choices}.")
    needs_task = key.task is not None or (key.schema is schemas.ParseRequest and len(model.tasks) > 1)
    if needs_task and key.task not in model.tasks:
        hint = f"Pass one of: {', '.join(model.tasks)}" if model.is_joint else "It is not a joint model. Omit task"
        cause = "A Rasa response needs one task" if key.task is None else f"This model has no task {key.task!r}"
        raise RequestError(422, f"{cause}. {hint}.")


def _infer_language_ids(classifier: Classifier, requests: Sequence[InferenceRequest]) -> LanguageIds:
    """Infer languages for each request separately, so that its acceptance does not depend on the rest of the batch."""
    try:
        return np.concatenate([classifier.resolve_languages(request.utterances, None) for request in requests])
    except KbgateError:
        hint = f"Pass language, one of: {', '.join(classifier.model.languages)}"
        raise RequestError(422, f"Cannot infer the language of a text from its script. {hint}.") from None


def _convert_error(error: Exception, has_providers: bool) -> RequestError:
    # The message of an exception may quote the utterance, so it is never logged.
    if isinstance(error, RequestError):
        return error
    if isinstance(error, TooManyMatchesError):
        return RequestError(422, str(error))
    if isinstance(error, KbgateError):  # the input is valid, so a mention provider or the KB's file failed
        origin, status = ("mention provider", 502) if has_providers else ("knowledge base", 503)
        logger.warning("A request failed because of a %s error, which was returned to the client.", origin)
        return RequestError(status, str(error))
    stack_trace = "".join(traceback.format_tb(error.__traceback__))
    logger.error("A request failed with %s:\n%s", type(error).__name__, stack_trace)
    return RequestError(500, "Internal server error. The server's log has the stack trace.")
