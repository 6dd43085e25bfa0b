"""The page at ``/``, which shows one utterance's prediction with and without knowledge."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from starlette.datastructures import QueryParams

from kbgate.pipelines.reports.pages import render_template
from kbgate.pipelines.serving.authentication import Authenticator
from kbgate.pipelines.serving.schemas import MAX_TEXT_LENGTH, PlaygroundRequest, RequestError
from kbgate.pipelines.serving.service import InferenceService
from kbgate.pipelines.serving.snapshots import ServingSnapshot
from kbgate.pipelines.serving.transport import read_body

_MAX_ENTITY_ROWS = 50


def add_playground_routes(app: FastAPI, service: InferenceService, authenticator: Authenticator) -> None:
    """Add the page and its form handler to ``app``."""

    def render_page(snapshot: ServingSnapshot, status: int = 200, **values: Any) -> Response:
        model = snapshot.classifier.model
        context: dict[str, Any] = {
            "text": "",
            "language": service.options.language,
            "languages": model.languages if len(model.languages) > 1 else (),
            "result": None,
            "error": None,
            "reload_errors": [error for error in (service.live.model_error, service.live.kb_error) if error],
            "model_id": model.id,
            "kb_version": snapshot.version,
            "max_length": MAX_TEXT_LENGTH,
            "max_entity_rows": _MAX_ENTITY_ROWS,
        }
        return HTMLResponse(render_template("playground.html", **context | values), status)

    @app.get("/", include_in_schema=False)
    async def get_playground(request: Request) -> Response:
        authenticator.check_request(request)
        return render_page(service.live.current)

    # The form uses POST, so that no utterance is stored in a browser's history or a proxy's log.
    @app.post("/", include_in_schema=False)
    async def submit_playground_form(request: Request) -> Response:
        authenticator.check_request(request)
        form, snapshot = QueryParams(await read_body(request)), service.live.current
        text = form.get("text", "")[:MAX_TEXT_LENGTH]
        language = form["language"] if form.get("language") in snapshot.classifier.model.languages else None
        inputs: dict[str, Any] = {"text": text, "language": language or service.options.language}
        try:
            response = await service.run_request(
                PlaygroundRequest(texts=[text], language=language, attributes={}), request
            )
        except RequestError as error:
            return render_page(snapshot, error.status, error=str(error), **inputs)
        return render_page(response.snapshot, result=response.results[0], **inputs)
