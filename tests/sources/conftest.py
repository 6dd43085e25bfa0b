import tempfile
from pathlib import Path

import pytest

from kbgate.kb_sources.base import FetchContext
from kbgate.kb_sources.connectors import wikidata
from kbgate.kb_sources.http import client
from kbgate.kb_sources.http.rate_limit import RateLimiter
from kbgate.kb_sources.registry import get_source_class
from kbgate.kb_sources.web import WebSource
from kbgate.pipelines.building.fetch import fetch_source
from tests.sources.mock_site import MockSite


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("KBGATE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("KBGATE_CNPROBASE_RATE", "1000")
    for variable in ("KBGATE_MIRROR", "KBGATE_CONTACT", "KBGATE_WIKIDATA_URL", "KBGATE_CNPROBASE_KEY"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(client, "INITIAL_BACKOFF_SECONDS", 0.001)
    monkeypatch.setattr(wikidata, "DEFAULT_ENDPOINTS", ())  # no test may reach the public service


@pytest.fixture
def site():
    with MockSite() as server:
        yield server


@pytest.fixture
def other_site():
    with MockSite() as server:
        yield server


@pytest.fixture
def pauses(monkeypatch):
    """The requested retry delays in seconds, which are recorded instead of waited for."""
    delays = []
    monkeypatch.setattr(RateLimiter, "pause_requests", lambda _limiter, seconds: delays.append(seconds))
    return delays


@pytest.fixture
def read_facts(tmp_path):
    """Fetch a source of ``kind`` with the manifest ``keys``, and return its facts."""

    def fetch_facts(kind, contact="ops@example.org", **keys):
        source_class = get_source_class(kind)
        defaults = {"rate": 1000} if issubclass(source_class, WebSource) else {}
        source = source_class.model_validate({"name": "test", "kind": kind, **defaults, **keys})
        with tempfile.TemporaryDirectory() as directory:
            context = FetchContext(tmp_path, Path(directory), tmp_path / "cache" / "crawl.sqlite", contact=contact)
            return list(fetch_source(source, context))

    return fetch_facts


@pytest.fixture
def read_source(read_facts):
    """Like ``read_facts``, but return only each name, type and non-empty alias tuple."""

    def fetch_names(kind, **keys):
        return [fact[:3] if fact.aliases else fact[:2] for fact in read_facts(kind, **keys)]

    return fetch_names


@pytest.fixture
def read_file(read_source, tmp_path):
    """Write ``content``, text or bytes, to ``file_name`` and fetch it as a source of ``kind``."""

    def fetch_facts(kind, content, file_name="list.txt", **keys):
        (tmp_path / file_name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_source(kind, path=file_name, **keys)

    return fetch_facts
