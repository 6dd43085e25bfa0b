"""The state behind the endpoints: the live snapshot, the request queues and the metrics."""

import asyncio
from collections.abc import Callable, Sequence

from fastapi import Request

from kbgate.pipelines.serving import response_schemas
from kbgate.pipelines.serving.batching import Batcher
from kbgate.pipelines.serving.inference import BatchProcessor, Outcome
from kbgate.pipelines.serving.metrics import ServerMetrics
from kbgate.pipelines.serving.options import ServerOptions
from kbgate.pipelines.serving.responses import ResponseBuilder
from kbgate.pipelines.serving.schemas import InferenceRequest, LinkRequest, RequestError
from kbgate.pipelines.serving.snapshots import LiveSnapshot
from kbgate.pipelines.serving.transport import cancel_on_disconnect

MAX_SMALL_REQUEST_SIZE = 1_024  # in the units of InferenceRequest.estimate_size


class InferenceService:
    """Runs requests on ``live``. Small and large requests have separate queues and threads."""

    def __init__(self, live: LiveSnapshot, options: ServerOptions) -> None:
        self.live, self.options = live, options
        self.metrics = ServerMetrics()
        self._small_requests, self._large_requests = (
            Batcher[ResponseBuilder](self._process_batch, options.max_queue, self.metrics.queued_texts.inc)
            for _ in range(2)
        )
        live.on_reload = self._update_gauges
        self._update_gauges()

    async def run_request(self, request: InferenceRequest, connection: Request) -> ResponseBuilder:
        """Return the response to ``request``. A large one is dropped if its ``connection`` closes."""
        size = request.estimate_size()
        # The first fuzzy request after a reload may have to build an index.
        is_large = size > MAX_SMALL_REQUEST_SIZE or (isinstance(request, LinkRequest) and request.fuzzy)
        try:
            if is_large:
                return await cancel_on_disconnect(connection, self._large_requests.submit_request(request, size))
            return await self._small_requests.submit_request(request, size)
        except asyncio.CancelledError:  # by the shutdown timeout, for which uvicorn would log a traceback
            raise RequestError(503, "The server is shutting down. Retry later.") from None

    def get_health(self) -> response_schemas.Health:
        """Return the loaded model, the loaded knowledge base version and their reload errors."""
        snapshot, model_error, kb_error = self.live.current, self.live.model_error, self.live.kb_error
        model, linker, version = snapshot.classifier.model, snapshot.classifier.linker, snapshot.version
        model_health = response_schemas.ModelHealth(
            id=model.id,
            path=str(self.live.model_path or ""),
            preset=model.settings.get("preset"),
            languages=list(model.languages) if model.is_joint else None,
            tasks=list(model.tasks) if model.is_joint else None,
            error=model_error,
        )
        kb = None
        if linker.kb:
            sources = [
                response_schemas.SourceHealth(name=item.name, names=item.names, last_accepted_at=item.refreshed_at)
                for item in snapshot.sources
            ]
            kb = response_schemas.KbHealth(
                path=str(linker.kb.path), version=version, commit_id=linker.commit_id, error=kb_error, sources=sources
            )
        return response_schemas.Health(
            status="degraded" if model_error or kb_error else "ok", model=model_health, kb=kb, kb_version=version
        )

    def _process_batch(self, requests: Sequence[InferenceRequest], is_cancelled: Callable[[], bool]) -> list[Outcome]:
        self.metrics.batch_sizes.observe(len(requests))
        processor = BatchProcessor(self.live.current, self.options.language, self.options.task, is_cancelled)
        outcomes = processor.process_requests(requests)
        for outcome in outcomes:
            if isinstance(outcome, ResponseBuilder):
                self.metrics.record_predictions(outcome.counts)
        return outcomes

    def _update_gauges(self) -> None:
        self.metrics.kb_version.set(self.live.current.version)
        self.metrics.kb_failing.set(self.live.kb_error is not None)
        self.metrics.model_failing.set(self.live.model_error is not None)
