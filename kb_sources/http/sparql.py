"""SPARQL queries, with the error formats of the two engines that serve Wikidata: Blazegraph and QLever."""

import re

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from kbgate.errors import KbgateError
from kbgate.kb_sources.http.client import HttpClient, Request, Response, parse_json_response
from kbgate.kb_sources.http.secrets import redact_secrets

_MAX_MESSAGE_CHARACTERS = 300
_TRAILER_BYTES = 1 << 16
_TIMEOUT_MESSAGE = re.compile(r"TimeoutException|\btimed out\b|\b(?:request|query) timeout\b", re.IGNORECASE)
_TIMEOUT_TRAILER = re.compile(rb"TimeoutException|Operation timed out")
_TIMEOUT_ERROR = "reported a query timeout. Decrease page_size, narrow the query with where, or use a dump."
_JAVA_EXCEPTION = re.compile(r"^(?:\w+\.)+\w*Exception\b.*", re.MULTILINE)
_HTML_MARKUP = re.compile(r"<(style|script)\b.*?(?:</\1>|\Z)|<[^<>]*>", re.IGNORECASE | re.DOTALL)


class RdfTerm(BaseModel):
    """An IRI or a literal."""

    value: str
    language: str = Field("", alias="xml:lang")


type SparqlRow = dict[str, RdfTerm]


class _SparqlResults(BaseModel):
    bindings: list[SparqlRow]


class _SparqlResponse(BaseModel):
    results: _SparqlResults


class _JsonError(BaseModel):
    message: str = Field(validation_alias=AliasChoices("exception", "message"))  # QLever's key, then Wikimedia's


def run_query(client: HttpClient, url: str, query: str) -> list[SparqlRow]:
    """Return the rows of ``query`` from the endpoint ``url``."""
    request = Request(url, {"format": "json", "query": query}, {"Accept": "application/sparql-results+json"})
    return client.fetch_result(request, _SparqlResponse, _parse_response).results.bindings


def parse_error_body(body: bytes) -> str:
    """Return the server's message. Raise for a query timeout, whose status, 429 or 5xx, would cause a retry."""
    try:
        message = _JsonError.model_validate_json(body).message
    except ValidationError:
        text = body.decode("utf-8", "replace")
        # Blazegraph echoes the query before its exception, and wraps that in other exceptions.
        exception = _JAVA_EXCEPTION.search(text)
        message = exception[0].rpartition("ExecutionException: ")[2] if exception else _HTML_MARKUP.sub(" ", text)
    if _TIMEOUT_MESSAGE.search(message):
        raise KbgateError(_TIMEOUT_ERROR)
    return " ".join(redact_secrets(message).split())[:_MAX_MESSAGE_CHARACTERS]


def _parse_response(response: Response) -> _SparqlResponse:
    try:
        return parse_json_response(response, _SparqlResponse)
    except KbgateError:
        # If a query times out during streaming, the JSON is truncated and followed by the error.
        if _TIMEOUT_TRAILER.search(response.body[-_TRAILER_BYTES:]):
            raise KbgateError(_TIMEOUT_ERROR) from None
        raise
