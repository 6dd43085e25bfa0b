"""Progress reporting. The library emits events, and the reporter that the caller installs renders them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Advance = Callable[[int], object]
Reporter = Callable[[str, int | None], AbstractContextManager[Advance]]

_reporter: ContextVar[Reporter | None] = ContextVar("progress_reporter", default=None)


def track_task(description: str, total: int | None = None) -> AbstractContextManager[Advance]:
    """Open a task of ``total`` steps. The context yields a callback that takes the count of newly completed steps."""
    reporter = _reporter.get()
    return reporter(description, total) if reporter else nullcontext(lambda _step_count: None)


@contextmanager
def report_to(reporter: Reporter) -> Iterator[None]:
    """Send the progress of all tasks inside the block to ``reporter``."""
    with _reporter.set(reporter):
        yield
