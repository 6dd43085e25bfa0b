"""The server's Prometheus metrics. No label value contains client input."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kbgate.model.results import Result
from kbgate.pipelines.serving.options import METRICS_DIRECTORY_VARIABLE

_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_BATCH_SIZE_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_SCORE_BUCKETS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1)
_ENDPOINTS = frozenset({"/", "/predict", "/link", "/model/parse", "/health", "/metrics", "/status", "/version"})
_WORKER_GAUGE = "kbgate_worker_up"


class PredictionCounts:
    """One response's predictions. They are aggregated first, because each update of a metric takes a lock."""

    def __init__(self) -> None:
        self.scores: defaultdict[tuple[str, bool], list[float]] = defaultdict(list)  # by label and abstention
        self.entity_counts = [0, 0]  # by whether the entity has a record

    def add_results(self, results: Iterable[Result]) -> None:
        """Add the predictions and the entities of ``results``."""
        for result in results:
            for prediction in result.predictions.values():
                self.scores[prediction.label, prediction.abstain].append(prediction.score)
                for entity in prediction.entities or ():
                    self.entity_counts[entity.name is not None] += 1


class ServerMetrics:
    """One server's metrics, in a separate registry. With several workers, each reports the totals of all."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        is_multiprocess = METRICS_DIRECTORY_VARIABLE in os.environ
        self._registry.register(_WorkerCollector() if is_multiprocess else ProcessCollector(registry=None))
        registry = None if is_multiprocess else self._registry
        counter = partial(Counter, registry=registry)
        histogram = partial(Histogram, registry=registry)
        gauge = partial(Gauge, registry=registry)
        requests = counter("kbgate_requests", "Completed requests.", ["endpoint", "status"])
        latency = histogram("kbgate_request_seconds", "Request latency.", ["endpoint"], buckets=_LATENCY_BUCKETS)
        predictions = counter("kbgate_predictions", "Predictions made.", ["label", "abstain"])
        entities = counter("kbgate_entities", "Entities returned, by whether they have a record.", ["resolved"])
        self.get_request_counter = cache(requests.labels)
        self.get_latency_histogram = cache(latency.labels)
        self._get_prediction_counter = cache(predictions.labels)
        self._entity_counters = entities.labels("false"), entities.labels("true")
        self._scores = histogram("kbgate_prediction_score", "Scores of the top labels.", buckets=_SCORE_BUCKETS)
        self.batch_sizes = histogram("kbgate_batch_requests", "Requests per batch.", buckets=_BATCH_SIZE_BUCKETS)
        self.queued_texts = gauge("kbgate_queued_texts", "Texts in the inference queues.", multiprocess_mode="livesum")
        self.kb_version = gauge("kbgate_kb_version", "The loaded knowledge base version.", multiprocess_mode="livemin")
        failure_gauge = partial(gauge, multiprocess_mode="livemax")
        self.kb_failing = failure_gauge("kbgate_kb_failing", "1 while the knowledge base is unusable.")
        self.model_failing = failure_gauge("kbgate_model_failing", "1 while the new model cannot be loaded.")
        gauge(_WORKER_GAUGE, "1 for each running worker process.", multiprocess_mode="liveall").set(1)

    def record_predictions(self, counts: PredictionCounts) -> None:
        """Add one response's ``counts``."""
        for (label, abstain), scores in counts.scores.items():
            self._get_prediction_counter(label, "true" if abstain else "false").inc(len(scores))
            for score in scores:
                self._scores.observe(score)
        for counter, count in zip(self._entity_counters, counts.entity_counts, strict=True):
            if count:
                counter.inc(count)

    def render_text(self) -> bytes:
        """Return all metrics in Prometheus's text format."""
        return generate_latest(self._registry)


class _WorkerCollector(Collector):
    """Merges the metric files of all workers, and adds each live worker's process metrics with a ``pid`` label."""

    def collect(self) -> Iterator[Metric]:
        process_metrics: dict[str, Metric] = {}
        for family in MultiProcessCollector(None).collect():
            yield family
            for pid in (sample.labels["pid"] for sample in family.samples if family.name == _WORKER_GAUGE):
                for metric in ProcessCollector(pid=partial(int, pid), registry=None).collect():
                    merged = process_metrics.setdefault(
                        metric.name, Metric(metric.name, metric.documentation, metric.type)
                    )
                    merged.samples += [sample._replace(labels={"pid": pid}) for sample in metric.samples]
        yield from process_metrics.values()


class MetricsMiddleware:
    """Counts and times every request, including rejected ones."""

    def __init__(self, app: ASGIApp, metrics: ServerMetrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.perf_counter()

        async def measure_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                endpoint = scope["path"] if scope["path"] in _ENDPOINTS else "other"
                self._metrics.get_request_counter(endpoint, message["status"]).inc()
                self._metrics.get_latency_histogram(endpoint).observe(time.perf_counter() - start_time)
            await send(message)

        await self._app(scope, receive, measure_and_send)
