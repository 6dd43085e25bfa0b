"""Typed results and their JSON serializer, shared by the CLI, the Python API and the server.

Every JSON key is written out here. A field added to ``Prediction.to_json`` appears in all of those outputs.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kbgate.linking.mentions import Mention

SCORE_DECIMALS = 4

# The released JSON layouts of a mention. The two row layouts end with the score, and only "row" omits the sources.
# Only "explanation" includes an empty list of entities.
type MentionLayout = Literal["row", "row_with_sources", "link", "explanation"]


class EntityCandidate(NamedTuple):
    """Another record that an entity's span may refer to. ``score`` is on the scale of ``Entity.score``."""

    id: str | None
    name: str
    type: str
    source: str
    score: float

    def to_json(self) -> dict[str, Any]:
        """Return one item of an entity's ``candidates``."""
        score = round(self.score, SCORE_DECIMALS)
        return {"id": self.id, "name": self.name, "type": self.type, "source": self.source, "score": score}


class Entity(NamedTuple):
    """A slot value at code points ``[start, end)``, and its KB record. The record's fields are None if there is none.

    ``score`` estimates the probability that the span and the record are both correct.
    """

    start: int
    end: int
    text: str
    slot: str
    type: str | None
    id: str | None
    name: str | None
    source: str | None
    match: str | None
    score: float
    attributes: Mapping[str, str]
    candidates: tuple[EntityCandidate, ...]

    def to_json(self) -> dict[str, Any]:
        """Return one item of a prediction's ``entities``."""
        return {
            "start": self.start,
            "end": self.end,
            "text": self.text,
            "slot": self.slot,
            "type": self.type,
            "id": self.id,
            "name": self.name,
            "source": self.source,
            "match": self.match,
            "score": round(self.score, SCORE_DECIMALS),
            "attributes": dict(self.attributes),
            "candidates": [candidate.to_json() for candidate in self.candidates],
        }


class Prediction(NamedTuple):
    """The top label and its calibrated score. ``abstain`` is true if ``score`` is below the abstention threshold."""

    label: str
    score: float
    abstain: bool
    truncated: bool = False  # the text exceeded the network's maximum length

    @property
    def entities(self) -> None:
        """None, since entities were not requested. ``ParsedPrediction`` has them."""
        return None

    def to_json(self) -> dict[str, Any]:
        """Return the ``prediction`` field of a result."""
        return _serialize_label(self)


class ParsedPrediction(NamedTuple):
    """The fields of a ``Prediction``, and the entities in text order. ``Prediction`` stays a tuple of four."""

    label: str
    score: float
    abstain: bool
    truncated: bool
    entities: tuple[Entity, ...]
    hypothesis: int | None = None  # for an n-best list, the index of the text that the offsets refer to

    def to_json(self) -> dict[str, Any]:
        """Return the ``prediction`` field of a result."""
        fields = _serialize_label(self)
        fields["entities"] = [entity.to_json() for entity in self.entities]
        return fields


type AnyPrediction = Prediction | ParsedPrediction


def _serialize_label(prediction: AnyPrediction) -> dict[str, Any]:
    fields = {
        "label": prediction.label,
        "score": round(prediction.score, SCORE_DECIMALS),
        "abstain": prediction.abstain,
    }
    return fields | {"truncated": True} if prediction.truncated else fields


class LabelScore(NamedTuple):
    """A label and its probability."""

    label: str
    score: float

    def to_json(self) -> dict[str, Any]:
        """Return one item of an explanation's label list."""
        return {"label": self.label, "score": round(self.score, SCORE_DECIMALS)}


class LabelRanking(NamedTuple):
    """The top labels of one text in descending order of score, and the abstention threshold for that text."""

    labels: list[LabelScore]
    threshold: float


@dataclass(frozen=True)
class PredictionBatch:
    """One task's predictions for a batch, as columns."""

    labels: tuple[str, ...]
    probabilities: NDArray[np.float32]  # [row, label]
    thresholds: NDArray[np.float32]
    used_network: NDArray[np.bool_]
    truncated: NDArray[np.bool_]

    def to_predictions(self) -> list[Prediction]:
        """Return one ``Prediction`` for each row."""
        # tuple.__new__ bypasses the generated constructor, which would take 10% of the fast preset's time.
        return list(map(tuple.__new__, repeat(Prediction), zip(*self._get_columns(), strict=True)))

    def to_parsed_predictions(self, entities: Sequence[tuple[Entity, ...]]) -> list[ParsedPrediction]:
        """Return one ``ParsedPrediction`` for each row, given each row's ``entities``."""
        rows = zip(*self._get_columns(), entities, [None] * len(entities), strict=True)
        return list(map(tuple.__new__, repeat(ParsedPrediction), rows))

    def get_answered_mask(self) -> NDArray[np.bool_]:
        """Mark the rows that do not abstain."""
        return np.asarray(self.probabilities.max(1) >= self.thresholds)

    def rank_labels(self, row: int, limit: int | None = None) -> list[LabelScore]:
        """Return the top ``limit`` labels of ``row`` in descending order of score."""
        scores = self.probabilities[row]
        label_ids = np.argsort(-scores, kind="stable")[:limit]
        return [LabelScore(self.labels[label_id], float(scores[label_id])) for label_id in label_ids]

    def _get_columns(self) -> list[list[Any]]:
        label_ids = self.probabilities.argmax(1)
        scores = self.probabilities[np.arange(len(label_ids)), label_ids]
        columns = (np.array(self.labels, object)[label_ids], scores, scores < self.thresholds, self.truncated)
        return [column.tolist() for column in columns]


def transpose_predictions[T](columns: Mapping[str, Sequence[T]]) -> list[dict[str, T]]:
    """Convert one list of predictions for each task to one dict of predictions by task for each row."""
    (first_task, first_column), *other_columns = columns.items()
    rows = [{first_task: prediction} for prediction in first_column]
    for task, column in other_columns:
        for row, prediction in zip(rows, column, strict=True):
            row[task] = prediction
    return rows


@dataclass(frozen=True)
class MentionEffect:
    """The ablation of one mention: the decrease in the predicted label's score, and the top label without it."""

    mention: Mention
    effect: float
    label_without: str

    def to_json(self) -> dict[str, Any]:
        """Return one item of an explanation's ``mentions``."""
        ablation = {"effect": round(self.effect, SCORE_DECIMALS), "label_without": self.label_without}
        return serialize_mention(self.mention, "explanation") | ablation


@dataclass(frozen=True)
class Explanation:
    """A prediction, the top labels with all mentions and with none, and the effect of each mention."""

    prediction: Prediction
    with_knowledge: list[LabelScore]
    without_knowledge: list[LabelScore]
    mentions: list[MentionEffect]

    def to_json(self) -> dict[str, Any]:
        """Return the ``explanation`` field of a result."""
        return {
            "with_knowledge": [label.to_json() for label in self.with_knowledge],
            "without_knowledge": [label.to_json() for label in self.without_knowledge],
            "mentions": [effect.to_json() for effect in self.mentions],
        }


@dataclass(frozen=True, slots=True)
class ResultFormat:
    """The options of ``Result.to_json``."""

    mention_layout: MentionLayout
    by_task: bool = False  # write ``predictions`` and ``explanations``, keyed by task, instead of the singular fields
    spans: bool = False


class Result(NamedTuple):
    """The output for one text. The mappings are keyed by task, and are empty unless they were requested."""

    format: ResultFormat
    text: str
    mentions: list[Mention]
    predictions: Mapping[str, AnyPrediction] = MappingProxyType({})
    explanations: Mapping[str, Explanation] = MappingProxyType({})
    rankings: Mapping[str, LabelRanking] = MappingProxyType({})  # serialized only by the Rasa endpoint
    hypothesis: int | None = None  # for an n-best list, the index of ``text`` in it

    def to_json(self) -> dict[str, Any]:
        """Return the JSON object of ``predict``, ``link``, the server and a row of ``annotate``."""
        result_format, text, mentions, predictions, explanations, _, hypothesis = self
        fields: dict[str, Any] = {
            "text": text,
            "mentions": [serialize_mention(mention, result_format.mention_layout) for mention in mentions],
            "domains": sorted({domain for mention in mentions for domain in mention.domains}),
        }
        if hypothesis is not None:
            fields["hypothesis"] = hypothesis
        if predictions:
            fields |= serialize_task_values("prediction", predictions, result_format.by_task)
        if result_format.spans:
            fields |= serialize_spans(mentions, predictions)
        if explanations:
            fields |= serialize_task_values("explanation", explanations, result_format.by_task)
        return fields


def serialize_mention(mention: Mention, layout: MentionLayout) -> dict[str, Any]:
    """Return ``mention`` as a JSON object with the keys and the key order of ``layout``."""
    fields = {
        "start": mention.start,
        "end": mention.end,
        "text": mention.text,
        "types": [*mention.types],
        "domains": [*mention.domains],
        "score": mention.score,
    }
    if layout == "row" and not mention.entities and mention.match == "exact":  # the common case
        return fields
    if mention.entities or layout == "explanation":
        fields["entities"] = [*mention.entities]
    if mention.entity_count is not None:
        fields["entity_count"] = mention.entity_count
    if mention.match != "exact":
        fields["match"] = mention.match
    if layout != "row":
        fields["sources"] = [*mention.sources]
    if layout in {"row", "row_with_sources"}:
        fields["score"] = fields.pop("score")  # move it to the end
    return fields


def serialize_task_values(key: str, values: Mapping[str, AnyPrediction | Explanation], by_task: bool) -> dict[str, Any]:
    """Return the only one of ``values`` under ``key``, or with ``by_task``, all of them under the plural of ``key``."""
    if by_task:
        return {f"{key}s": {task: value.to_json() for task, value in values.items()}}
    [task] = values
    return {key: values[task].to_json()}


def serialize_spans(mentions: Iterable[Mention], predictions: Mapping[str, AnyPrediction]) -> dict[str, Any]:
    """Return the ``spans`` field. spaCy's ``doc.ents`` rejects overlaps, so a mention gets only its entity's type."""
    entities = (entity for prediction in predictions.values() for entity in prediction.entities or ())
    types = {(entity.start, entity.end): entity.type for entity in entities}
    spans = [
        {
            "start": mention.start,
            "end": mention.end,
            "label": types.get((mention.start, mention.end)) or mention.types[0],
        }
        for mention in mentions
    ]
    return {"spans": spans}
