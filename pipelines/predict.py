"""The Python API of ``kbgate predict``."""

from collections.abc import Mapping, Sequence
from typing import Any

from kbgate.model.annotator import Annotator
from kbgate.model.classifier import Classifier
from kbgate.model.results import Result


def predict(
    classifier: Classifier,
    texts: Sequence[str],
    *,
    language: str | None = None,
    task: str | None = None,
    explain: bool = False,
    entities: bool = True,
    attributes: Mapping[str, str] | None = None,
    nbest: bool = False,
) -> list[dict[str, Any]]:
    """Return the JSON object of each of ``texts``. ``explain`` adds ``explanation``, or ``explanations`` by task.

    With ``nbest``, ``texts`` are a recognizer's hypotheses for one utterance, and the list has one object.
    """
    annotator = Annotator(classifier, language=language, task=task, entities=entities, attributes=attributes)
    return [result.to_json() for result in annotate_arguments(annotator, texts, explain=explain, nbest=nbest)]


def annotate_arguments(annotator: Annotator, texts: Sequence[str], *, explain: bool, nbest: bool) -> list[Result]:
    """Return the results of ``kbgate predict`` for ``texts``."""
    if nbest:
        return [annotator.annotate_nbest(texts, explain=explain)]
    return annotator.annotate_texts(texts, explain=explain)
