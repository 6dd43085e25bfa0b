import json
import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from kbgate.errors import KbgateError
from kbgate.kb.facts import Redirect
from kbgate.kb.store import KnowledgeBase
from kbgate.linking.linker import Linker
from kbgate.linking.mentions import Mention
from kbgate.pipelines.annotation.job import annotate
from kbgate.pipelines.opening import open_linker
from kbgate.pipelines.providers import mention_providers
from tests.sources.mock_site import MockResponse

SEGMENT_PATH, CONCEPT_PATH = "/api/entitylinking/cutsegment", "/api/cnprobase/concept"
ENTITIES = {"林小满": "林小满（歌手）", "雾港": "雾港"}
SINGER_MENTION = Mention(1, 4, "林小满", ("歌手",), ("music",), 0.79, ("林小满（歌手）",), ("cnprobase",))


def handle_segment_request(request):
    text = request.query["q"]
    matches = [(text.find(name), name) for name in ENTITIES if name in text]
    return {"cuts": [text], "entities": [[[start, start + len(name)], ENTITIES[name]] for start, name in matches]}


def handle_concept_request(request):
    return {"status": "ok", "ret": [["人物", 900], ["歌手", 40]] if request.query["q"] == "林小满（歌手）" else []}


@pytest.fixture
def service(site):
    site.pages = {SEGMENT_PATH: handle_segment_request, CONCEPT_PATH: handle_concept_request}
    return site


def link_texts(url, *texts):
    return open_linker(None, url).link_many(texts)


def test_no_url_creates_no_provider():
    assert mention_providers(None) == []


def test_entities_get_concepts_and_domains_and_url_is_logged(service, caplog):
    with caplog.at_level(logging.INFO):
        assert link_texts(f"{service.url}/", "放林小满", "", "雾港", "🎵林小满") == [
            [SINGER_MENTION],
            [],
            [],
            [SINGER_MENTION],
        ]
    assert f"Utterances are sent to {service.url}" in caplog.text
    assert service.paths == [SEGMENT_PATH, CONCEPT_PATH, SEGMENT_PATH, CONCEPT_PATH, SEGMENT_PATH]


def test_user_redirect_overrides_pack_and_annotation_names_source(service, tmp_path):
    with KnowledgeBase.open(tmp_path / "kb.sqlite", create=True).change("rules") as change:
        change.replace_redirects("mine", [Redirect("歌手", "artist")])
    (tmp_path / "input.txt").write_text("放林小满\n", "utf-8")
    annotate(tmp_path / "input.txt", tmp_path / "output.jsonl", kb=tmp_path / "kb.sqlite", cnprobase=service.url)
    row = json.loads((tmp_path / "output.jsonl").read_bytes())
    assert [(mention["domains"], mention["sources"]) for mention in row["mentions"]] == [(["artist"], ["cnprobase"])]


def test_long_text_is_sent_in_chunks(service):
    [[mention]] = link_texts(service.url, "啊" * 900 + "林小满")
    assert (mention.start, mention.end, mention.text) == (900, 903, "林小满")


def test_offline_mode_uses_only_cache_and_cache_stores_no_utterance(service, tmp_path):
    link_texts(service.url, "放林小满的秘密")
    service.requests.clear()
    assert link_texts(f"offline:{service.url}", "放林小满的秘密") == [[SINGER_MENTION]]
    with pytest.raises(KbgateError, match="no response for '别的'"):
        link_texts(f"offline:{service.url}", "别的")
    assert service.requests == []
    [cache] = tmp_path.glob("cache/cnprobase/*.sqlite")
    assert "秘密".encode() not in cache.read_bytes()


@pytest.mark.parametrize(
    ("path", "response"),
    [
        (SEGMENT_PATH, MockResponse(status=404)),
        (SEGMENT_PATH, {}),
        (SEGMENT_PATH, {"status": "fail", "entities": []}),
        (SEGMENT_PATH, {"entities": [[[3, 12], "林小满"]]}),
        (CONCEPT_PATH, {"status": "fail", "ret": []}),
        (CONCEPT_PATH, "<html>quota</html>"),
    ],
)
def test_service_error_raises_and_is_not_cached(service, path, response):
    service.pages[path] = response
    with pytest.raises(KbgateError, match=path):
        link_texts(service.url, "放林小满")
    service.pages = {SEGMENT_PATH: handle_segment_request, CONCEPT_PATH: handle_concept_request}
    assert link_texts(service.url, "放林小满") == [[SINGER_MENTION]]


def test_api_key_is_read_from_environment(service, monkeypatch):
    monkeypatch.setenv("KBGATE_CNPROBASE_KEY", "my-probase-key")
    link_texts(service.url, "你好")
    assert service.requests[0].query == {"q": "你好", "apikey": "my-probase-key"}
    with pytest.raises(KbgateError, match="not in the URL"):
        link_texts(f"{service.url}?apikey=x", "你好")


def test_threads_and_processes_share_cache(service):
    texts = [f"放林小满{index}" for index in range(12)]
    script = f"from kbgate.pipelines.providers import *; mention_providers({service.url!r})[0].link_many({texts!a})"
    [provider] = mention_providers(service.url)
    with subprocess.Popen([sys.executable, "-c", script]) as process, ThreadPoolExecutor(4) as pool:
        assert (
            list(pool.map(Linker(None, providers=[provider]).link_many, [texts] * 4)) == [[[SINGER_MENTION]] * 12] * 4
        )
    assert process.returncode == 0
    assert len(service.requests) == 13
