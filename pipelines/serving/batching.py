"""Dynamic batching: a bounded queue in front of one inference thread.

There is no batching delay. A request to an idle server starts immediately, and later arrivals form the next batch.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from kbgate.pipelines.serving.schemas import InferenceRequest, RequestError

MAX_BATCH_SIZE = 4_096  # in the units of InferenceRequest.estimate_size: 256 short texts
MAX_QUEUE_DELAY_SECONDS = 5.0

# Takes the requests, and a function that returns whether all their clients have left.
type ProcessBatch[T] = Callable[[list[InferenceRequest], Callable[[], bool]], Sequence[T | RequestError]]


@dataclass(eq=False, slots=True)
class _QueueEntry[T]:
    request: InferenceRequest
    cost: int
    size: int
    enqueued_at: float
    future: asyncio.Future[T | RequestError]


class Batcher[T]:
    """Queues up to ``max_queue`` texts for ``process_batch``. Call it only from the event loop's thread.

    ``report_change`` receives each change in the number of queued texts.
    """

    def __init__(self, process_batch: ProcessBatch[T], max_queue: int, report_change: Callable[[int], None]) -> None:
        self._process_batch = process_batch
        self._max_queue = max_queue
        self._report_change = report_change
        self._queued_texts = 0
        self._queue: deque[_QueueEntry[T]] = deque()
        self._drain_task: asyncio.Task[None] | None = None

    async def submit_request(self, request: InferenceRequest, size: int) -> T:
        """Return the response to ``request``, or raise ``RequestError``: immediately with 503 under overload."""
        now, cost = time.monotonic(), request.cost
        # The length limit alone is insufficient: the fast preset drains in a second what takes another minutes.
        if self._queue and (
            self._queued_texts + cost > self._max_queue or now - self._queue[0].enqueued_at > MAX_QUEUE_DELAY_SECONDS
        ):
            raise RequestError(503, "The server is overloaded. Retry later.")
        entry: _QueueEntry[T] = _QueueEntry(request, cost, size, now, asyncio.get_running_loop().create_future())
        self._queue.append(entry)
        self._add_queued_texts(cost)
        if self._drain_task is None or self._drain_task.done():
            self._drain_task = asyncio.create_task(self._drain_queue())
        try:
            outcome = await entry.future
        except asyncio.CancelledError:
            if entry in self._queue:
                self._queue.remove(entry)
                self._add_queued_texts(-cost)
            raise
        if isinstance(outcome, RequestError):
            raise outcome
        return outcome

    async def _drain_queue(self) -> None:
        while self._queue:
            batch = self._dequeue_batch()
            requests = [entry.request for entry in batch]
            outcomes = await asyncio.to_thread(self._process_batch, requests, partial(_is_cancelled, batch))
            for entry, outcome in zip(batch, outcomes, strict=True):
                if not entry.future.cancelled():
                    entry.future.set_result(outcome)

    def _dequeue_batch(self) -> list[_QueueEntry[T]]:
        batch = [self._queue.popleft()]
        size = batch[0].size
        while self._queue and size + self._queue[0].size <= MAX_BATCH_SIZE:
            batch.append(self._queue.popleft())
            size += batch[-1].size
        self._add_queued_texts(-sum(entry.cost for entry in batch))
        return batch

    def _add_queued_texts(self, change: int) -> None:
        self._queued_texts += change
        self._report_change(change)


def _is_cancelled[T](batch: Sequence[_QueueEntry[T]]) -> bool:
    return all(entry.future.cancelled() for entry in batch)
