"""The spaCy component "kbgate". spaCy imports this module through an entry point, so it imports little itself."""

from collections.abc import Iterable, Iterator
from typing import Any

from spacy.language import Language
from spacy.tokens import Doc
from spacy.util import minibatch


class KbgateComponent:
    """Sets ``doc.cats``, ``doc.ents`` with ``kb_id``, and ``doc._.kbgate``, the JSON form of the prediction."""

    def __init__(self, model: str, kb: str | None, language: str | None, task: str | None) -> None:
        from kbgate.model.classifier import Classifier

        self.classifier = Classifier.load(model, kb=kb)
        self._task, self._language = self.classifier.resolve_task(task), language
        self._arguments = model, kb, language, task
        Doc.set_extension("kbgate", default=None, force=True)

    def __call__(self, doc: Doc) -> Doc:
        return next(self.pipe([doc]))

    def pipe(self, docs: Iterable[Doc], batch_size: int = 1_000) -> Iterator[Doc]:
        """Annotate ``docs`` in batches. Each batch uses the KB's latest version."""
        from kbgate.linking.batching import batch_texts

        for batch in minibatch(docs, batch_size):
            self.classifier, remaining = self.classifier.refreshed(), iter(batch)
            for texts in batch_texts(doc.text for doc in batch):
                parsed = self.classifier.parse_batch(texts, language=self._language, task=self._task)
                output = parsed.outputs[self._task]
                for prediction, scores in zip(
                    parsed.predictions[self._task], output.probabilities.tolist(), strict=True
                ):
                    doc = next(remaining)
                    doc.cats.update(zip(output.labels, scores, strict=True))
                    doc._.kbgate = prediction.to_json()
                    _set_entities(doc, doc._.kbgate["entities"])
                    yield doc

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments  # nlp.pipe(n_process=N) pickles the components


def _set_entities(doc: Doc, entities: list[dict[str, Any]]) -> None:
    """Add ``entities``, expanded to whole tokens. They replace the earlier entities that they overlap."""
    spans, next_token = [], 0
    for entity in entities:
        start, end, slot, kb_id = entity["start"], entity["end"], entity["slot"], entity["id"] or ""
        span = doc.char_span(start, end, slot, kb_id, alignment_mode="expand")
        if span and span.start >= next_token:  # two entities may share a token, which can have only one
            spans.append(span)
            next_token = span.end
    covered = {token.i for span in spans for token in span}
    doc.ents = (*spans, *(span for span in doc.ents if covered.isdisjoint(range(span.start, span.end))))


@Language.factory(
    "kbgate",
    default_config={"kb": None, "language": None, "task": None},
    assigns=["doc.cats", "doc.ents", "token.ent_kb_id"],
)
def create_component(
    nlp: Language, name: str, model: str, kb: str | None, language: str | None, task: str | None
) -> KbgateComponent:
    """Load the directory ``model``. ``kb`` defaults to the one that it records."""
    return KbgateComponent(model, kb, language, task)
