"""Request schemas and their limits, which docs/files.md lists.

The names and docstrings of the pydantic models are published in the OpenAPI document.
"""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from kbgate import limits
from kbgate.errors import KbgateError
from kbgate.kb.facts import Fact
from kbgate.model.classifier import MAX_EXPLAINED_MENTIONS
from kbgate.model.entities_nbest import validate_hypotheses

MAX_TEXTS = 1_000
MAX_TEXT_LENGTH = 10_000
MAX_NAMES = 10_000
MAX_EXPLAINED_TEXTS = 10
_NAMES_PER_TEXT = 10  # indexing this many names costs about as much as predicting one text
_MIN_TEXT_SIZE = 16  # a text's fixed cost, in characters

Text = Annotated[str, Field(max_length=MAX_TEXT_LENGTH)]
ShortString = Annotated[str, Field(max_length=limits.MAX_NAME_LENGTH, pattern=r"\S")]
ShortStrings = Annotated[tuple[ShortString, ...], Field(max_length=MAX_NAMES, fail_fast=True)]
Attributes = Annotated[
    dict[ShortString, Annotated[str, Field(max_length=limits.MAX_ATTRIBUTE_LENGTH)]],
    Field(max_length=limits.MAX_ATTRIBUTE_COUNT, default_factory=dict),
]


class Name(BaseModel):
    """A record that applies to this request only, such as one of the user's contacts."""

    model_config = ConfigDict(extra="forbid")

    name: Annotated[ShortString, Field(description="The canonical name.")]
    type: Annotated[ShortString, Field(description="The raw type, which the knowledge base's redirects map.")]
    aliases: Annotated[ShortStrings, Field(description="Other names of the record.")] = ()
    id: Annotated[ShortString | None, Field(description="Returned with the entity.")] = None
    popularity: Annotated[
        float | None, Field(ge=0, allow_inf_nan=False, description="Ranks records of the same name.")
    ] = None
    related: Annotated[ShortStrings, Field(description="Names of related entities, such as a song's singer.")] = ()
    attributes: Annotated[Attributes, Field(description="Returned with the entity.")]
    reading: Annotated[ShortString | None, Field(description="The pronunciation of name, in kana.")] = None

    def to_fact(self) -> Fact:
        """Return this record for ``Linker.with_names``."""
        details = self.id, self.popularity, self.related, self.attributes, self.reading
        return Fact(self.name, self.type, self.aliases, *details)


class InferenceRequest(BaseModel):
    """The base class of the requests that are queued for inference."""

    model_config = ConfigDict(extra="forbid")

    names: Annotated[
        tuple[Name, ...], Field(max_length=MAX_NAMES, fail_fast=True, description="Records for this request only.")
    ] = ()

    @property
    def utterances(self) -> list[str]:
        """The texts of the request."""
        raise NotImplementedError

    @property
    def cost(self) -> int:
        """The share of ``max_queue`` that the request takes, as an equivalent number of texts."""
        return max(len(self.utterances), 1) + len(self.names) // _NAMES_PER_TEXT

    def estimate_size(self) -> int:
        """Return the estimated work of the whole request, as an equivalent number of characters."""
        return max(sum(map(self.estimate_text_size, self.utterances)), _MIN_TEXT_SIZE) + self._count_name_items()

    def estimate_text_size(self, text: str) -> int:
        """Return the estimated work for ``text``, as an equivalent number of characters."""
        return max(len(text), _MIN_TEXT_SIZE)

    def _count_name_items(self) -> int:
        return sum(1 + len(name.aliases) + len(name.related) for name in self.names)

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if self.names and self._count_name_items() > MAX_NAMES:
            raise ValueError(f"names may contain at most {MAX_NAMES:,} names and aliases, related names included")
        # Nested names match many times at each character, so the cost is their number times the text length.
        if self.names and sum(map(len, self.utterances)) > MAX_TEXT_LENGTH:
            raise ValueError(f"With names, texts may have at most {MAX_TEXT_LENGTH:,} characters in total. Send fewer")
        return self


class _BatchRequest(InferenceRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [{"texts": ["放林小满的纸月亮"]}]})

    texts: Annotated[list[Text], Field(max_length=MAX_TEXTS, fail_fast=True, description="The utterances.")]

    @property
    def utterances(self) -> list[str]:
        return self.texts


class LinkRequest(_BatchRequest):
    """Texts to link."""

    fuzzy: Annotated[bool, Field(description="Also match names by sound and with typos.")] = False


class ModelRequest(InferenceRequest):
    """The base class of the requests that run the model."""

    language: Annotated[
        ShortString | None, Field(description="For a joint model. Default: --language, or inferred.")
    ] = None
    task: Annotated[ShortString | None, Field(description="For a joint model. Default: --task.")] = None
    attributes: Annotated[
        Attributes, Field(description="Entities resolve to no record that has another value for one of these.")
    ]


class PredictRequest(ModelRequest, _BatchRequest):
    """Texts to link and classify."""

    entities: Annotated[bool, Field(description="Set to false to skip entities, which is faster.")] = True
    explain: Annotated[bool, Field(description="Add the top labels with and without knowledge.")] = False
    nbest: Annotated[
        bool, Field(description="texts are a recognizer's hypotheses for one utterance, best first: return one result.")
    ] = False
    confidences: Annotated[
        list[float] | None,
        Field(max_length=MAX_TEXTS, fail_fast=True, description="With nbest: the recognizer's score for each text."),
    ] = None

    def estimate_text_size(self, text: str) -> int:
        # An explanation predicts the text again without each mention, and mentions are at least 2 characters long.
        repeat_count = 3 + min(len(text) // 2, MAX_EXPLAINED_MENTIONS) if self.explain else 1
        return max(len(text), _MIN_TEXT_SIZE) * repeat_count

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.attributes and not self.entities:
            raise ValueError("attributes restricts entities, so it has no effect with entities set to false. Omit one")
        if self.nbest:
            try:
                validate_hypotheses(self.texts, self.confidences)
            except KbgateError as error:
                raise ValueError(str(error)) from error
            if sum(map(len, self.texts)) > MAX_TEXT_LENGTH:
                raise ValueError(f"With nbest, texts may have at most {MAX_TEXT_LENGTH:,} characters in total")
        elif self.confidences is not None:
            raise ValueError("confidences applies only to an n-best list. Set nbest to true")
        elif self.explain and len(self.texts) > MAX_EXPLAINED_TEXTS:
            raise ValueError(f"explain accepts at most {MAX_EXPLAINED_TEXTS} texts, got {len(self.texts)}. Send fewer")
        return self


class PlaygroundRequest(PredictRequest):
    """The form of the page at /, which has one text."""

    explain: bool = True


class ParseRequest(ModelRequest):
    """A message from a Rasa client. Other fields, such as message_id, are ignored."""

    model_config = ConfigDict(extra="ignore", json_schema_extra={"examples": [{"text": "放林小满的纸月亮"}]})

    text: Annotated[Text, Field(description="The utterance, or a button's payload such as /greet.")]

    @property
    def utterances(self) -> list[str]:
        return [self.text]


class RequestError(KbgateError):
    """An error that is returned to the client with the HTTP ``status``."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status
