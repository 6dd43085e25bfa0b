"""Reading request bodies, detecting disconnects, and building JSON responses."""

import asyncio
from collections.abc import Coroutine
from typing import Any

import orjson
from fastapi import Request, Response
from pydantic import ValidationError
from starlette.requests import ClientDisconnect

from kbgate.formatting import format_validation_error
from kbgate.pipelines.serving.response_schemas import Problem
from kbgate.pipelines.serving.schemas import InferenceRequest, RequestError

MAX_BODY_BYTES = 2_000_000
READ_IDLE_TIMEOUT_SECONDS = 5.0
READ_TIMEOUT_SECONDS = 20.0  # for the whole body; less than the shutdown timeout
CLIENT_CLOSED_REQUEST = 499  # nginx's status, which only the metrics see
_MAX_REPORTED_ERRORS = 3
_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": 'Basic realm="kbgate", charset="UTF-8", Bearer'},  # Basic makes a browser prompt
    408: {"Connection": "close"},
    503: {"Retry-After": "1"},
}


async def read_body(request: Request) -> bytes:
    """Return the complete body of ``request``, unless the client stalls or disconnects."""
    get_time, chunks = asyncio.get_running_loop().time, []
    deadline = get_time() + READ_TIMEOUT_SECONDS
    try:
        async with asyncio.timeout(READ_IDLE_TIMEOUT_SECONDS) as timeout:
            async for chunk in request.stream():
                if chunk:  # the stream ends with an empty chunk
                    chunks.append(chunk)
                    timeout.reschedule(min(get_time() + READ_IDLE_TIMEOUT_SECONDS, deadline))
    except ClientDisconnect:
        raise RequestError(400, "The connection closed before the request body was complete.") from None
    except TimeoutError:
        raise RequestError(408, "The request body did not arrive in time. Check its Content-Length.") from None
    return b"".join(chunks)


def parse_body[Schema: InferenceRequest](body: bytes, schema: type[Schema]) -> Schema:
    """Validate ``body`` against ``schema``.

    Unlike FastAPI's slower parser, this rejects lone surrogates and needs no Content-Type, which Rasa clients omit.
    """
    try:
        return schema.model_validate_json(body)
    except ValidationError as error:
        messages = format_validation_error(error)[:_MAX_REPORTED_ERRORS]
        raise RequestError(422, f"{' '.join(messages)} See /docs for the request schema.") from None


async def cancel_on_disconnect[T](request: Request, coroutine: Coroutine[Any, Any, T]) -> T:
    """Return the result of ``coroutine``, or cancel it if the client of ``request``, whose body was read, leaves."""
    work, disconnect = asyncio.create_task(coroutine), asyncio.create_task(_wait_for_disconnect(request))
    try:
        done, _ = await asyncio.wait((work, disconnect), return_when=asyncio.FIRST_COMPLETED)
    finally:
        work.cancel()
        disconnect.cancel()
    if work not in done:
        raise RequestError(CLIENT_CLOSED_REQUEST, "The connection closed before the response was ready.")
    return work.result()


async def _wait_for_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def build_openapi_arguments(schema: type[InferenceRequest]) -> dict[str, Any]:
    """Return the route arguments that document a body which ``parse_body`` validates against ``schema``."""
    json_schema = schema.model_json_schema()
    # OpenAPI cannot resolve a local reference, so the definition is inlined.
    json_schema["properties"]["names"]["items"] = json_schema.pop("$defs")["Name"]
    body = {"required": True, "content": {"application/json": {"schema": json_schema}}}
    responses = {
        401: {"description": "The server has an API key, and the request's is missing or wrong.", "model": Problem},
        408: {"description": "The body did not arrive in time.", "model": Problem},
        413: {"description": f"The body exceeds {MAX_BODY_BYTES:,} bytes."},
        422: {"description": "The request is malformed or exceeds a limit.", "model": Problem},
        502: {"description": "CN-Probase failed.", "model": Problem},
        503: {"description": "The server is overloaded.", "model": Problem},
    }
    return {"openapi_extra": {"requestBody": body}, "responses": responses}


async def handle_request_error(_request: Request, error: RequestError) -> Response:
    """Convert ``error`` to a JSON response."""
    body = orjson.dumps({"detail": str(error)})
    return Response(body, error.status, _HEADERS_BY_STATUS.get(error.status), "application/json")
