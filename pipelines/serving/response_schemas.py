"""Response schemas. Their names and docstrings are published in the OpenAPI document.

Results are serialized by ``kbgate.model.results`` and ``rasa``, which is faster. Tests validate them against these.
"""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from kbgate.linking.mentions import MatchKind


class _Schema(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class _Span(_Schema):
    start: int
    """The offset of the first code point in the text."""
    end: int
    """The offset after the last code point."""


class Mention(_Span):
    """A name of the knowledge base that occurs in the text."""

    text: str
    """The span as the text spells it."""
    types: list[str]
    """The raw types of the name."""
    domains: list[str]
    """The domains that the types map to."""
    score: float
    """From 0 to 1. It is low for common words and ambiguous names."""
    match: MatchKind = "exact"
    """How the span matches the name. Omitted if exact."""
    entities: list[str] = []
    """The canonical names, best first and at most 20. Present for an alias or an inexact match."""
    entity_count: int | None = None
    """The number of canonical names, if entities is truncated."""
    sources: list[str] = []
    """The sources of the name. Present in explanations and with CN-Probase."""


class EntityCandidate(_Schema):
    """Another record that the span may refer to."""

    id: str | None
    """The record's ID, if it has one."""
    name: str
    """The record's canonical name."""
    type: str
    """The record's raw type."""
    source: str
    """The record's source."""
    score: float
    """On the scale of the entity's score."""


class Entity(_Span):
    """A slot value, and the record that it refers to."""

    text: str
    """The span as the text spells it."""
    slot: str
    """The learned slot, or the chosen type for a model that was trained without span labels."""
    type: str | None
    """The record's raw type. Null if no record fits."""
    id: str | None
    """The record's ID. Null if no record fits, or if it has none."""
    name: str | None
    """The record's canonical name. Null if no record fits."""
    source: str | None
    """The record's source. Null if no record fits."""
    match: MatchKind | None
    """How the span matches the record's name. Null if no record fits."""
    score: float
    """The estimated probability that both the span and the record are correct."""
    attributes: dict[str, str]
    """The record's attributes."""
    candidates: list[EntityCandidate]
    """At most five other records, best first."""


class LabelScore(_Schema):
    """A label and its score."""

    label: str
    """One of the model's labels."""
    score: float
    """The calibrated probability of the label."""


class Prediction(LabelScore):
    """The best label, and the entities."""

    abstain: bool
    """True if score is below the model's threshold."""
    truncated: bool = False
    """Present if the network read only the start of the text."""
    entities: list[Entity] = []
    """In text order, without overlaps. Omitted if the request sets entities to false."""


class MentionEffect(Mention):
    """A mention, and the result of predicting the text without it."""

    effect: float
    """The decrease in the predicted label's score."""
    label_without: str
    """The best label without the mention."""


class Explanation(_Schema):
    """The effect of knowledge on a prediction."""

    with_knowledge: list[LabelScore]
    """The top three labels."""
    without_knowledge: list[LabelScore]
    """The top three labels with every mention removed."""
    mentions: list[MentionEffect]
    """The first 50 mentions."""


class LinkResult(_Schema):
    """The mentions of one text."""

    text: str
    """The text, unchanged."""
    mentions: list[Mention]
    """In text order."""
    domains: list[str]
    """The sorted domains of all mentions."""


class PredictResult(LinkResult):
    """The mentions and the prediction of one text, as in a row of kbgate annotate."""

    hypothesis: int | None = None
    """With nbest: the index of the chosen text."""
    prediction: Prediction | None = None
    """Present unless predictions is."""
    predictions: dict[str, Prediction] = {}
    """By task. Present for a joint model if no task is set."""
    explanation: Explanation | None = None
    """With explain, beside prediction."""
    explanations: dict[str, Explanation] = {}
    """With explain, beside predictions."""


class _Provenance(_Schema):
    kb_version: int
    """The knowledge base version that the whole response used. 0 without a knowledge base."""
    model_id: str
    """The ID of the model that the whole response used."""
    ignored_types: list[str] = []
    """The types in the request's names that map to no usable domain, if there are any."""


class LinkResults(_Provenance):
    """The response of /link."""

    results: list[LinkResult]
    """One for each text."""


class Results(_Provenance):
    """The response of /predict."""

    results: list[PredictResult]
    """One for each text, or one in all with nbest."""


class Problem(_Schema):
    """An error."""

    detail: str
    """The cause and a hint."""


class ModelHealth(_Schema):
    """The loaded model."""

    id: str
    """Generated by each training run."""
    path: str
    """The directory that is watched for a new model."""
    preset: str | None
    """The preset that it was trained with."""
    languages: list[str] | None
    """Null unless it is a joint model."""
    tasks: list[str] | None
    """Null unless it is a joint model."""
    error: str | None
    """Why the model that is now at path is not in use."""


class SourceHealth(_Schema):
    """One source of the loaded knowledge base version."""

    name: str
    """The name of the source."""
    names: int
    """The number of names."""
    last_accepted_at: str
    """When its names were last written. A refresh that changes nothing does not update this."""


class KbHealth(_Schema):
    """The loaded knowledge base version."""

    path: str
    """The file that is watched for a new version."""
    version: int
    """The version number."""
    commit_id: str
    """A random ID of the version. Unlike the number, it differs after a rebuild."""
    error: str | None
    """Why the knowledge base that is now at path is unusable."""
    sources: list[SourceHealth]
    """The sources of this version."""


class Status(_Schema):
    """The server's status, without the details that need the API key."""

    status: Literal["ok", "degraded"]
    """A degraded server still responds, using the last model and knowledge base that were usable."""


class Health(Status):
    """The server's status."""

    model: ModelHealth
    """The model in use, and the error of its last reload."""
    kb: KbHealth | None
    """Null without a knowledge base."""
    kb_version: int
    """The loaded version, or 0."""


class RasaIntent(_Schema):
    """An intent and its score."""

    name: str
    """For a retrieval intent, the part before the slash."""
    confidence: float
    """The probability of the label, summed over the sub-intents of a retrieval intent."""


class RasaEntity(_Span):
    """An entity in Rasa's format."""

    entity: str
    """The slot without its role."""
    value: object
    """The record's name, the value of a synonym, or the text. In a button's payload, any JSON value."""
    extractor: str
    """Always kbgate."""
    role: str | None = None
    """Present if the slot has a role."""
    confidence_entity: float | None = None
    """The entity's score. Omitted for a button's payload."""
    id: str | None = None
    """The record's ID, if it has one."""


class RasaParse(_Provenance):
    """The response of Rasa's /model/parse."""

    text: str
    """The message."""
    intent: RasaIntent
    """The best intent, or nlu_fallback."""
    entities: list[RasaEntity]
    """One for each span."""
    intent_ranking: list[RasaIntent]
    """The top ten intents, after nlu_fallback on abstention."""
    response_selector: dict[str, object] = {}
    """If the model has retrieval intents: all_retrieval_intents, and the response and ranking of each."""


class RasaStatus(_Schema):
    """The response of Rasa's /status."""

    model_file: str
    """The name of the model's directory."""
    model_id: str
    """The ID of the loaded model."""
    num_active_training_jobs: int = 0
    """Always 0."""


class RasaVersion(_Schema):
    """The response of Rasa's /version."""

    version: str
    """The Rasa release whose API this server follows."""
    minimum_compatible_version: str
    """The same release, as in Rasa's response."""
    kbgate_version: str
    """The version of this server."""
