"""The ASGI application. All endpoints are read-only."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

from kbgate.atomic_io import PathLike
from kbgate.errors import KbgateError
from kbgate.model.classifier import Classifier
from kbgate.pipelines.opening import InferenceConfig
from kbgate.pipelines.serving import rasa, response_schemas, transport
from kbgate.pipelines.serving.authentication import Authenticator
from kbgate.pipelines.serving.metrics import MetricsMiddleware
from kbgate.pipelines.serving.options import DEFAULTS, UTTERANCE_LOGGER, ServerOptions, is_loopback
from kbgate.pipelines.serving.playground import add_playground_routes
from kbgate.pipelines.serving.responses import get_provenance
from kbgate.pipelines.serving.schemas import InferenceRequest, LinkRequest, ParseRequest, PredictRequest, RequestError
from kbgate.pipelines.serving.service import InferenceService
from kbgate.pipelines.serving.snapshots import LiveSnapshot
from kbgate.pipelines.serving.transport import build_openapi_arguments, parse_body, read_body

utterance_logger = logging.getLogger(UTTERANCE_LOGGER)

_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "[::1]")


def create_app(
    classifier: Classifier | PathLike, options: ServerOptions = DEFAULTS, *, config: InferenceConfig | None = None
) -> FastAPI:
    """Return the ASGI application, which reloads the knowledge base during its lifespan.

    If ``classifier`` is a model's directory, it is loaded with ``config``, and is reloaded too.
    """
    allowed_hosts, authenticator = _resolve_allowed_hosts(options), Authenticator()
    config = replace(config or InferenceConfig(), language=options.language, task=options.task)
    live = LiveSnapshot(classifier if isinstance(classifier, Classifier) else Path(classifier), config)
    service = InferenceService(live, options)

    @asynccontextmanager
    async def watch_files(_app: FastAPI) -> AsyncIterator[None]:
        with live:
            yield

    app = FastAPIOffline(
        title="kbgate",
        summary="Routes short utterances with a knowledge base that changes daily.",
        version=version("kbgate"),
        lifespan=watch_files,
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},  # otherwise the page would send its URL to swagger.io
        exception_handlers={RequestError: transport.handle_request_error},
    )
    app.state.live = live
    _add_inference_routes(app, service, authenticator)
    _add_monitoring_routes(app, service, authenticator)
    add_playground_routes(app, service, authenticator)
    generate_document = app.openapi
    app.openapi = lambda: authenticator.declare_scheme(generate_document())  # type: ignore[method-assign]
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=transport.MAX_BODY_BYTES)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=allowed_hosts, www_redirect=False)
    app.add_middleware(MetricsMiddleware, metrics=service.metrics)
    return app


def _resolve_allowed_hosts(options: ServerOptions) -> list[str]:
    """Return the accepted Host headers. A loopback server restricts them to prevent DNS rebinding."""
    for host in options.allowed_hosts:
        if "*" in host.removeprefix("*.") or "/" in host or ":" in host.rpartition("]")[2]:
            examples = "nlu.example.com or *.example.com"
            raise KbgateError(f"--allow-host must be a host name without a port, such as {examples}, got {host!r}.")
    if not options.allowed_hosts and not is_loopback(options.host):
        return ["*"]
    return [*_LOOPBACK_HOSTS, options.host, *options.allowed_hosts]


# The name of a route is part of its OpenAPI operationId, from which clients are generated.
def _add_inference_routes(app: FastAPI, service: InferenceService, authenticator: Authenticator) -> None:
    def add_route(path: str, name: str, schema: type[InferenceRequest], response_model: type) -> Any:
        return app.post(path, name=name, response_model=response_model, **build_openapi_arguments(schema))

    def send_json(body: bytes) -> Response:
        if service.options.log_utterances:
            utterance_logger.info("%s", body.decode())
        return Response(body, media_type="application/json")

    async def handle_request(request: Request, schema: type[InferenceRequest]) -> Response:
        authenticator.check_request(request)
        return send_json((await service.run_request(parse_body(await read_body(request), schema), request)).body)

    @add_route("/predict", "predict", PredictRequest, response_schemas.Results)
    async def predict_texts(request: Request) -> Response:
        """Link and classify texts, and resolve their entities."""
        return await handle_request(request, PredictRequest)

    @add_route("/link", "link", LinkRequest, response_schemas.LinkResults)
    async def link_texts(request: Request) -> Response:
        """Find the mentions in texts."""
        return await handle_request(request, LinkRequest)

    @add_route("/model/parse", "parse", ParseRequest, response_schemas.RasaParse)
    async def parse_message(request: Request) -> Response:
        """Classify one text, and respond in Rasa's format. On abstention the intent is nlu_fallback."""
        authenticator.check_request(request, body := await read_body(request))
        message, snapshot = parse_body(body, ParseRequest), service.live.current
        if parsed := rasa.parse_payload(message.text, snapshot.classifier.model):
            return send_json(orjson.dumps(parsed | get_provenance(snapshot)))
        return send_json((await service.run_request(message, request)).body)


def _add_monitoring_routes(app: FastAPI, service: InferenceService, authenticator: Authenticator) -> None:
    rasa_version = response_schemas.RasaVersion(
        version=rasa.API_VERSION, minimum_compatible_version=rasa.API_VERSION, kbgate_version=app.version
    )

    @app.get("/health", name="health")
    async def get_health(request: Request) -> response_schemas.Health | response_schemas.Status:
        """Return the model, the knowledge base and its sources. The HTTP status is 200 even when degraded."""
        health = service.get_health()
        return health if authenticator.is_authorized(request) else response_schemas.Status(status=health.status)

    @app.get("/metrics", name="metrics", response_class=Response)
    async def get_metrics(request: Request) -> Response:
        """Return Prometheus metrics."""
        authenticator.check_request(request)
        return Response(service.metrics.render_text(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/status", name="status")
    async def get_rasa_status(request: Request) -> response_schemas.RasaStatus:
        """Return the loaded model, in Rasa's format."""
        authenticator.check_request(request)
        path, model_id = service.live.model_path, service.live.current.classifier.id
        return response_schemas.RasaStatus(model_file=path.name if path else "", model_id=model_id)

    @app.get("/version", name="version")
    async def get_rasa_version() -> response_schemas.RasaVersion:
        """Return the version of Rasa's API that this server follows, in Rasa's format."""
        return rasa_version
