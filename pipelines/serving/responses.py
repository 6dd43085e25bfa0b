"""Incremental JSON encoding of one request's results, under a size limit."""

from collections.abc import Iterable
from typing import Any

import orjson

from kbgate.model.results import Result
from kbgate.pipelines.serving import rasa
from kbgate.pipelines.serving.metrics import PredictionCounts
from kbgate.pipelines.serving.schemas import InferenceRequest, ParseRequest, PlaygroundRequest, RequestError
from kbgate.pipelines.serving.snapshots import ServingSnapshot

MAX_RESPONSE_BYTES = 100_000_000
_MAX_SHORT_TEXT_LENGTH = 100  # a longer text can have so many large entities that each must be counted


class ResponseBuilder:
    """The response to ``request``. Results are encoded and released as they arrive, on the inference thread."""

    def __init__(self, request: InferenceRequest, snapshot: ServingSnapshot, ignored_types: list[str]) -> None:
        self.snapshot = snapshot
        self.counts = PredictionCounts()
        self.results: list[Result] = []  # kept only for the playground
        self.body = b""
        self._request, self._ignored_types = request, ignored_types
        self._chunks: list[bytes] = []
        self._byte_count = 0

    def add_results(self, results: list[Result]) -> None:
        """Append ``results``, or raise ``RequestError`` if the response becomes too large."""
        if isinstance(self._request, PlaygroundRequest):  # its predictions are not traffic, so they are not counted
            self.results += results
            return
        self.counts.add_results(results)
        if isinstance(self._request, ParseRequest):
            self._encode_rows(rasa.serialize_result(result, self.snapshot.classifier.model) for result in results)
        else:
            self._encode_rows(map(Result.to_json, results))

    def finish(self) -> None:
        """Set ``body`` to the complete JSON document."""
        provenance = get_provenance(self.snapshot)
        if self._ignored_types:
            provenance["ignored_types"] = self._ignored_types
        if isinstance(self._request, ParseRequest):
            parts = [self._chunks[0].removesuffix(b"}")]
        else:
            parts = [b'{"results":[', b",".join(self._chunks), b"]"]
        self._chunks = []
        self.body = b"".join([*parts, b",", orjson.dumps(provenance).removeprefix(b"{")])

    def _encode_rows(self, rows: Iterable[dict[str, Any]]) -> None:
        for row in rows:
            byte_count = self._byte_count
            value = row if len(row["text"]) <= _MAX_SHORT_TEXT_LENGTH else self._encode_items(row)
            self._byte_count = byte_count  # the items are counted again as part of the row
            self._chunks.append(self._encode_value(value))

    def _encode_items(self, value: Any) -> Any:
        """Return ``value`` with the items of its lists encoded one by one, so that the limit stops it early."""
        if isinstance(value, dict):
            return {key: self._encode_items(item) for key, item in value.items()}
        if isinstance(value, list):
            return orjson.Fragment(b"[%b]" % b",".join(map(self._encode_value, value)))
        return value

    def _encode_value(self, value: Any) -> bytes:
        encoded = orjson.dumps(value)
        self._byte_count += len(encoded)
        if self._byte_count > MAX_RESPONSE_BYTES:
            hint = "Send fewer or shorter texts, or set entities to false"
            raise RequestError(422, f"The response would exceed {MAX_RESPONSE_BYTES:,} bytes. {hint}.")
        return encoded


def get_provenance(snapshot: ServingSnapshot) -> dict[str, Any]:
    """Return the fields that name the knowledge base version and the model of a response."""
    return {"kb_version": snapshot.version, "model_id": snapshot.classifier.id}
