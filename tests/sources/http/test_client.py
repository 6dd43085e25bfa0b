import gzip
import logging
import traceback

import pytest

from kbgate.errors import KbgateError
from tests.sources.mock_site import MockResponse, make_redirect, respond_in_order

SONGS = "纸月亮\n雾港来信\n"
FACTS = [("纸月亮", "song"), ("雾港来信", "song")]


@pytest.fixture
def fetch_songs(read_source, site):
    def fetch_facts(page, **keys):
        site.pages["/songs.txt"] = page
        return read_source("table", url=f"{site.url}/songs.txt", type="song", **keys)

    return fetch_facts


def test_user_agent_names_kbgate_and_contact(fetch_songs, site):
    assert fetch_songs(SONGS) == FACTS
    user_agent = site.requests[0].headers["User-Agent"]
    assert user_agent.startswith("kbgate/")
    assert user_agent.endswith("(ops@example.org)")


@pytest.mark.parametrize(
    "failed_response",
    [
        MockResponse(status=503),
        MockResponse(status=429),
        MockResponse(status=522),
        MockResponse(SONGS, truncate=True),
        MockResponse(stall=True),
    ],
)
def test_transient_failure_is_retried(fetch_songs, failed_response):
    assert fetch_songs(respond_in_order(failed_response, SONGS), timeout=0.5) == FACTS


@pytest.mark.parametrize(
    ("page", "cause", "request_count"),
    [
        (MockResponse(status=500), "HTTP 500", 2),
        (MockResponse(SONGS, truncate=True), "truncated response", 2),
        (MockResponse(stall=True), "timed out after", 2),
        (MockResponse(status=403), "denied access with HTTP 403", 1),
        (MockResponse(status=404), "HTTP 404", 1),
        (MockResponse(SONGS, status=206), "HTTP 206", 1),
        (MockResponse(status=304), "HTTP 304", 1),
        (MockResponse(status=429, headers={"Retry-After": 3600}), "Retry-After 3600 s", 1),
        ("<!DOCTYPE html>\n<title>安全验证</title>", "is an HTML page", 1),
        ({"error": "quota exceeded"}, "is an error response", 1),
        ({"code": 429, "msg": "slow down", "data": []}, "is an error response", 1),
        ("", "no rows", 1),
        (make_redirect("/songs.txt"), "redirects more than", 11),
    ],
)
def test_persistent_failure_names_url_and_cause(fetch_songs, site, page, cause, request_count):
    with pytest.raises(KbgateError, match=cause) as error_info:
        fetch_songs(page, retries=1, timeout=0.5)
    assert f"{site.url}/songs.txt" in str(error_info.value)
    assert len(site.requests) == request_count


def test_retry_after_pauses_host(fetch_songs, pauses):
    assert fetch_songs(respond_in_order(MockResponse(status=429, headers={"Retry-After": 7}), SONGS)) == FACTS
    assert pauses == [7]


@pytest.mark.parametrize(
    "page",
    ["歌\n" * 500_000, MockResponse(gzip.compress(b"a\n" * 2_000_000), headers={"Content-Encoding": "gzip"})],
    ids=["plain", "gzip"],
)
def test_size_limit_applies_to_decompressed_bytes(fetch_songs, page):
    with pytest.raises(KbgateError, match=r"more than 1 MB.*max_mb"):
        fetch_songs(page, max_mb=1)


def test_redirect_requires_allowed_host_and_omits_secrets(fetch_songs, site, other_site, monkeypatch):
    monkeypatch.setenv("FEED_KEY", "s3cret-key")
    other_site.pages["/moved.txt"] = SONGS
    keys = {"header_env": {"X-Key": "FEED_KEY"}, "query_env": {"key": "FEED_KEY"}}
    with pytest.raises(KbgateError, match=f"hosts = \\['{other_site.host}'\\]"):
        fetch_songs(make_redirect(f"{other_site.url}/moved.txt"), **keys)
    assert other_site.requests == []
    assert fetch_songs(make_redirect(f"{other_site.url}/moved.txt"), hosts=[other_site.host], **keys) == FACTS
    assert (site.requests[0].headers["X-Key"], site.requests[0].query) == ("s3cret-key", {"key": "s3cret-key"})
    assert (other_site.requests[0].headers["X-Key"], other_site.requests[0].query) == (None, {})


@pytest.mark.parametrize("page", [MockResponse(status=500), MockResponse(stall=True), {"error": "bad key s3cret/key"}])
def test_secret_is_redacted_from_errors_and_logs(fetch_songs, monkeypatch, caplog, page):
    monkeypatch.setenv("FEED_KEY", "s3cret/key")
    with caplog.at_level(logging.DEBUG), pytest.raises(KbgateError) as error_info:
        fetch_songs(page, query_env={"key": "FEED_KEY"}, retries=1, timeout=0.3)
    assert "s3cret" not in "".join(traceback.format_exception(error_info.value)) + caplog.text


def test_missing_secret_raises_before_any_request(fetch_songs, site):
    with pytest.raises(KbgateError, match="NO_SUCH_KEY"):
        fetch_songs(SONGS, header_env={"X-Key": "NO_SUCH_KEY"})
    assert site.requests == []


def test_sha256_mismatch_raises(fetch_songs):
    with pytest.raises(KbgateError, match="has SHA-256"):
        fetch_songs(SONGS, sha256="0" * 64)
