"""The optional API key."""

import base64
import hashlib
import hmac
import os
from contextlib import suppress
from typing import Any

import orjson
from fastapi import Request

from kbgate.errors import KbgateError
from kbgate.pipelines.serving.options import API_KEY_VARIABLE
from kbgate.pipelines.serving.schemas import RequestError


class Authenticator:
    """Checks requests against the key in the environment. Without a key, it accepts every request."""

    def __init__(self) -> None:
        key = os.environ.get(API_KEY_VARIABLE)
        if key is not None and not key.strip():  # a secret that failed to load must not open the server
            raise KbgateError(f"{API_KEY_VARIABLE} is empty. Set it to a key, or unset it to serve without one.")
        self.is_enabled = key is not None
        # Digests have equal lengths, so the comparison does not reveal the length of the key.
        self._digest = hashlib.sha256(os.fsencode(key or "").strip()).digest()

    def is_authorized(self, request: Request, rasa_body: bytes = b"") -> bool:
        """Return whether a header, the ``token`` parameter or the ``token`` field of ``rasa_body`` has the key."""
        if not self.is_enabled:
            return True
        keys = [_read_authorization(request), request.query_params.get("token", "").encode(errors="replace")]
        keys += [request.headers.get("x-api-key", "").encode("latin-1"), _read_body_token(rasa_body)]
        return any(hmac.compare_digest(hashlib.sha256(key).digest(), self._digest) for key in keys)

    def check_request(self, request: Request, rasa_body: bytes = b"") -> None:
        """Raise a ``RequestError`` with status 401 unless ``is_authorized``."""
        if not self.is_authorized(request, rasa_body):
            raise RequestError(401, "The API key is missing or wrong. Send the header `Authorization: Bearer KEY`.")

    def declare_scheme(self, document: dict[str, Any]) -> dict[str, Any]:
        """Return the OpenAPI ``document``, with the bearer scheme if there is a key, so that /docs can send it."""
        if self.is_enabled:
            document["components"]["securitySchemes"] = {"apiKey": {"type": "http", "scheme": "bearer"}}
            document["security"] = [{"apiKey": []}]
        return document


def _read_authorization(request: Request) -> bytes:
    """Return a bearer token, or the password of Basic credentials."""
    scheme, _, credentials = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
    if scheme.lower() == b"basic":
        with suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2]
    return credentials.strip() if scheme.lower() == b"bearer" else b""


def _read_body_token(body: bytes) -> bytes:
    """Return the ``token`` of a Rasa ``nlu:`` endpoint, which Rasa sends in the JSON body and nowhere else."""
    with suppress(orjson.JSONDecodeError):
        if body and isinstance(fields := orjson.loads(body), dict) and isinstance(token := fields.get("token"), str):
            return token.encode()
    return b""
