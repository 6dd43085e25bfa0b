"""Wikidata's endpoints, labels, records and error formats. Pagination is in test_wikimedia.py."""

import re

import pytest

from kbgate.errors import KbgateError
from kbgate.kb.facts import Fact
from kbgate.kb.store import KnowledgeBase
from kbgate.kb_sources.connectors import wikidata
from kbgate.pipelines.building import build, refresh
from tests.sources.mock_site import MockResponse

ENTITY = "http://www.wikidata.org/entity/"
JAVA_PREFIX = "SPARQL-QUERY: queryStr=SELECT 'timed out'\njava.util.concurrent."


def make_endpoint(labels, related_labels=()):
    """Return a handler that serves the item Q1, applying the query's language filter to both label mappings."""

    def respond(request):
        query = request.query["query"]
        languages = re.findall(r'"([a-z-]+)"', query)
        item = {"item": {"value": f"{ENTITY}Q1"}}
        if "?related" in query:
            variable, values, row = "related", dict(related_labels), item | {"other": {"value": f"{ENTITY}Q2"}}
        else:
            variable, values, row = "name", labels, item | {"popularity": {"value": "12"}}
        terms = [{"value": value, "xml:lang": language} for language, value in values.items() if language in languages]
        return {"results": {"bindings": [row | {variable: term} for term in terms] or [row]}}

    return respond


@pytest.fixture
def read_items(read_facts, site):
    def fetch_facts(page, **keys):
        site.pages["/sparql"] = page
        return read_facts("wikidata", **{"url": f"{site.url}/sparql", "type": "song", "classes": "Q7366", **keys})

    return fetch_facts


def test_item_keeps_id_sitelink_count_related_label_and_bare_title(read_items):
    endpoint = make_endpoint({"zh-hant": "山海 (林小滿歌曲)"}, {"zh": "林小滿", "zh-hans": "林小满"})
    assert read_items(endpoint) == [Fact("山海 (林小滿歌曲)", "song", ["山海"], "Q1", 12, ["林小满"])]


@pytest.mark.parametrize(
    ("language", "expected"),
    [("zh-cn", ["林小满", "林小滿", "Lin"]), ("zh-tw", ["林小滿", "林小满", "Lin"]), ("en-gb", ["Xiaoman", "Lin"])],
)
def test_label_follows_fallback_chain_and_other_variants_are_aliases(read_items, language, expected):
    labels = {"mul": "Lin", "zh-hans": "林小满", "zh-hk": "林小滿", "en": "Xiaoman"}
    [fact] = read_items(make_endpoint(labels), language=language)
    assert [fact.name, *fact.aliases] == expected


def test_unlabeled_items_are_counted(read_items, caplog):
    rows = [{"item": {"value": "Q1"}, "name": {"value": "山海"}}, {"item": {"value": "Q2"}}]
    assert len(read_items({"results": {"bindings": rows}})) == 1
    assert "no label in zh: 1" in caplog.text


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (500, f"{JAVA_PREFIX}TimeoutException\n\tat java", "query timeout"),
        (429, {"exception": "Operation timed out.", "status": "ERROR"}, "query timeout"),
        (504, "upstream request timeout", "query timeout"),
        (400, f"{JAVA_PREFIX}ExecutionException: org.openrdf.MalformedQueryException: line 7\n\tat java", "line 7'"),
        (400, {"errorType": "parse_error", "message": "Unexpected token"}, "Unexpected token"),
        (403, "<style>p { margin: 0 }</style><p>You are <b>banned</b></p>", r"403 \('You are banned'\)"),
    ],
)
def test_error_shows_server_message_and_is_not_retried(read_items, site, status, body, message):
    with pytest.raises(KbgateError, match=message):
        read_items(MockResponse(body, status))
    assert len(site.requests) == 1


@pytest.mark.parametrize(("status", "fails_over"), [(410, True), (503, True), (403, False), (429, False)])
def test_default_endpoint_fails_over_only_when_unavailable(
    read_items, site, other_site, monkeypatch, pauses, status, fails_over
):
    monkeypatch.setattr(wikidata, "DEFAULT_ENDPOINTS", (f"{site.url}/sparql", f"{other_site.url}/sparql"))
    other_site.pages["/sparql"] = make_endpoint({"zh": "山海"})
    if fails_over:
        assert [fact.name for fact in read_items(MockResponse(status=status), url=None)] == ["山海"]
    else:
        with pytest.raises(KbgateError, match=str(status)):
            read_items(MockResponse(status=status), url=None)
        assert other_site.requests == []


def test_pack_endpoint_is_set_by_environment_and_stored_for_refresh(site, tmp_path, monkeypatch):
    monkeypatch.setattr("kbgate.kb_sources.http.rate_limit.RateLimiter.wait_for_rate_limit", lambda *_: None)
    monkeypatch.setenv("KBGATE_CONTACT", "ops@example.org")
    monkeypatch.setenv("KBGATE_WIKIDATA_URL", "localhost/sparql")
    with pytest.raises(KbgateError, match="KBGATE_WIKIDATA_URL or wikidata_url must start with http"):
        build("zh-wikidata", tmp_path / "kb.sqlite")
    monkeypatch.setenv("KBGATE_WIKIDATA_URL", f"{site.url}/sparql")
    site.pages["/sparql"] = make_endpoint({"zh": "山海"})
    build("zh-wikidata", tmp_path / "kb.sqlite").raise_for_failures()
    assert KnowledgeBase.open(tmp_path / "kb.sqlite").lookup("山海")
    queries = " ".join(request.query["query"] for request in site.requests)
    assert {"Q202866", "Q488205", "Q215380"} <= set(re.findall(r"Q\d+", queries))  # animated film, songwriter, band
    monkeypatch.delenv("KBGATE_WIKIDATA_URL")
    site.requests.clear()
    refresh(tmp_path / "kb.sqlite").raise_for_failures()
    assert site.requests
