"""The fetch step: reading sources concurrently into temporary files, before the write lock is acquired."""

import marshal
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from itertools import batched, repeat
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from kbgate.atomic_io import open_staging_directory
from kbgate.errors import KbgateError
from kbgate.kb.facts import Fact
from kbgate.kb_sources.base import FetchContext, Source
from kbgate.kb_sources.http.cache import get_cache_path
from kbgate.kb_sources.http.rate_limit import INTERRUPTED_MESSAGE, HostPool
from kbgate.kb_sources.http.secrets import redact_secrets
from kbgate.pipelines.building.plan import FetchTask
from kbgate.progress import track_task

MAX_CONCURRENT_SOURCES = 8
_BATCH_SIZE = 10_000
_LENGTH_PREFIX_BYTES = 8

type FetchResult = FetchedFacts | KbgateError | None  # None if the source is unchanged


@dataclass(frozen=True)
class FetchedFacts:
    """A source's facts as length-prefixed marshal batches in ``path``, and the ``checksums`` to store with them."""

    path: Path
    checksums: dict[str, Any]

    def __iter__(self) -> Iterator[Fact]:
        with self.path.open("rb") as file:
            while length := int.from_bytes(file.read(_LENGTH_PREFIX_BYTES)):
                yield from map(tuple.__new__, repeat(Fact), marshal.loads(file.read(length)))


def fetch_source(source: Source, context: FetchContext) -> FetchedFacts | None:
    """Read ``source`` into a temporary file. Return None if it is unchanged, and raise if it has no names."""
    if (facts := source.read(context)) is None:
        return None
    if not context.record_fields:
        facts = source.drop_implicit_fields(facts)
    path = context.temporary_directory / "facts"
    rows: Iterator[Any] = map(tuple, source.apply_rules(facts))  # marshal rejects NamedTuple instances
    with path.open("wb") as file, track_task(f"Reading {source.name}") as advance:
        for batch in batched(rows, _BATCH_SIZE, strict=False):
            if context.hosts.cancelled.is_set():
                raise KbgateError(INTERRUPTED_MESSAGE)
            payload = marshal.dumps(batch)
            file.write(len(payload).to_bytes(_LENGTH_PREFIX_BYTES) + payload)
            advance(len(batch))
    context.crawl_cache_path.unlink(missing_ok=True)
    if not path.stat().st_size:
        raise KbgateError("The source returned no names. Check its settings and its input.")
    return FetchedFacts(path, context.checksums)


@contextmanager
def fetch_sources(tasks: Sequence[FetchTask], kb_path: Path) -> Iterator[dict[FetchTask, FetchResult]]:
    """Yield the result of each of ``tasks``, in order. The temporary files are deleted when the block exits."""
    hosts = HostPool()
    # Unlike ThreadPoolExecutor, ThreadPool uses daemon threads, which do not block the exit after Ctrl-C.
    with (
        open_staging_directory(Path(tempfile.gettempdir())) as directory,
        ThreadPool(MAX_CONCURRENT_SOURCES) as pool,
    ):
        try:
            contexts = {task: _create_context(task, kb_path, directory, hosts) for task in tasks}
            jobs = {
                task: pool.apply_async(copy_context().run, (_try_fetch_source, task.source, context))
                for task, context in contexts.items()
            }
            results = {}
            with track_task("Fetching sources", len(jobs)) as advance:
                for task, job in jobs.items():
                    results[task] = job.get()
                    advance(1)
            yield results
        finally:
            hosts.cancelled.set()


def _create_context(task: FetchTask, kb_path: Path, parent_directory: Path, hosts: HostPool) -> FetchContext:
    crawl_cache_path = get_cache_path("crawls", f"{kb_path}{task.settings_digest}")
    if task.options.force:
        crawl_cache_path.unlink(missing_ok=True)
    return FetchContext(
        base_directory=task.manifest.base_directory,
        temporary_directory=Path(tempfile.mkdtemp(dir=parent_directory)),
        crawl_cache_path=crawl_cache_path,
        hosts=hosts,
        mirror=task.manifest.mirror,
        contact=task.manifest.contact,
        previous_checksums=task.previous_checksums,
        wikidata_url=task.manifest.wikidata_url,
        record_fields=task.keeps_record_fields,
    )


def _try_fetch_source(source: Source, context: FetchContext) -> FetchResult:
    try:
        return fetch_source(source, context)
    except KbgateError as error:
        message = str(error)
    except OSError as error:
        message = f"{error}. Check the path, its permissions and the free disk space."
    except Exception as error:  # a bug in one connector, possibly a plugin, must not abort the other sources
        message = f"The {source.kind} connector raised {error!r}. Report this to its maintainers."
    return KbgateError(redact_secrets(message))
