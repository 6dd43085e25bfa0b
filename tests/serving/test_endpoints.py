import json
import signal
import socket
from types import SimpleNamespace

import pytest

from kbgate.errors import KbgateError
from kbgate.model.classifier import Classifier
from kbgate.pipelines.predict import predict
from kbgate.pipelines.serving import response_schemas, schemas, transport
from kbgate.pipelines.serving import server as server_module
from kbgate.pipelines.serving.app import create_app
from tests.serving.server_process import run_app, run_server
from tests.sources.mock_site import MockSite

NEW_SONG = [{"name": "雾港来信", "type": "song", "aliases": ["雾港"]}]
RECORDS = [
    {"name": "雾港来信", "type": "song", "id": "a", "popularity": 9, "attributes": {"region": "cn"}},
    {"name": "雾港来信", "type": "song", "id": "b", "popularity": 1, "attributes": {"region": "sg"}},
    {"name": "雾港来信", "type": "song", "id": "c", "popularity": 2, "related": ["纸月亮"]},
]


@pytest.fixture(scope="module")
def server(trained, tmp_path_factory):
    with run_server(tmp_path_factory.mktemp("server") / "log", trained / "model") as server:
        yield server


@pytest.mark.parametrize("explain", [False, True])
def test_results_match_python_api(server, model, explain):
    texts = ["播放纸月亮", "", "\u200b", "明天\n天气\u2028🎵", "啊" * 5_000]
    expected = predict(Classifier.load(model), texts, explain=explain)
    assert server.post("/predict", {"texts": texts, "explain": explain}).json() == {
        "results": expected,
        "kb_version": 1,
        "model_id": Classifier.load(model).id,
    }


def test_link_omits_predictions(server):
    [result] = server.post("/link", {"texts": ["🎵放紙月亮"]}).json()["results"]
    assert list(result) == ["text", "mentions", "domains"]
    assert [(mention["start"], mention["end"], mention["types"]) for mention in result["mentions"]] == [
        (2, 5, ["song"])
    ]
    assert server.post("/link", {"texts": []}).json()["results"] == []


def test_request_names_do_not_persist(server):
    for raw_type, label in [("song", "music"), ("novel", "novel"), ("dish", "cookbook")]:
        assert server.predict_label("搜索雾港来信", names=[{"name": "雾港来信", "type": raw_type}]) == label
    assert server.post("/predict", {"texts": ["搜索雾港来信"]}).json()["results"][0]["mentions"] == []


def test_request_records_resolve_by_popularity_attribute_and_relation(server):
    def get_entity(text, **fields):
        [result] = server.post("/predict", {"texts": [text], "names": RECORDS} | fields).json()["results"]
        return result["prediction"]["entities"][-1]

    entity = get_entity("播放雾港来信")
    assert (entity["id"], entity["attributes"], len(entity["candidates"])) == ("a", {"region": "cn"}, 2)
    assert get_entity("播放雾港来信", names=RECORDS[:2], attributes={"region": "sg"})["id"] == "b"
    assert get_entity("播放纸月亮的雾港来信")["id"] == "c"


def test_fuzzy_link_matches_kb_and_request_names_by_sound(server):
    names = [{"name": "月見里", "type": "song", "reading": "やまなし"}]
    body = {"texts": ["播放晚风油差", "やまなしをかけて"], "names": names}
    assert [result["mentions"] for result in server.post("/link", body).json()["results"]] == [[], []]
    mentions = [result["mentions"][0] for result in server.post("/link", body | {"fuzzy": True}).json()["results"]]
    assert [(item["match"], *item["entities"]) for item in mentions] == [
        ("phonetic", "晚风邮差"),
        ("phonetic", "月見里"),
    ]


def test_entities_can_be_skipped(server):
    [result] = server.post("/predict", {"texts": ["播放纸月亮"], "entities": False}).json()["results"]
    assert list(result["prediction"]) == ["label", "score", "abstain"]


def test_nbest_list_gets_one_result(server):
    body = {"texts": ["播放只有量", "播放纸月亮"], "nbest": True}
    [result] = server.post("/predict", body).json()["results"]
    assert (result["hypothesis"], result["text"], result["prediction"]["label"]) == (1, "播放纸月亮", "music")
    assert server.post("/predict", body | {"confidences": [1, 0]}).json()["results"][0]["hypothesis"] == 0


def test_responses_match_documented_schemas(server):
    body = {"texts": ["播放雾港来信", "播放雾-港 来信"], "names": RECORDS + NEW_SONG}
    for path, fields, schema in [
        ("/predict", body | {"explain": True, "nbest": True}, response_schemas.Results),
        ("/link", body, response_schemas.LinkResults),
        ("/model/parse", {"text": "播放雾港来信", "names": RECORDS}, response_schemas.RasaParse),
    ]:
        schema.model_validate_json(server.post(path, fields).content, strict=True, extra="forbid")
    document = server.get("/openapi.json").json()
    operations = [path["post"] for path in document["paths"].values() if "post" in path]
    described = [operation["requestBody"]["content"]["application/json"]["schema"] for operation in operations]
    described += [described[0]["properties"]["names"]["items"], *document["components"]["schemas"].values()]
    fields = [(name, field) for schema in described for name, field in schema.get("properties", {}).items()]
    assert [name for name, field in fields if not field.get("description")] == []
    assert {"label", "candidates", "label_without", "intent_ranking", "popularity"} <= dict(fields).keys()


def test_metrics_count_scores_and_entities(server):
    before = server.get_metrics()
    results = server.post("/predict", {"texts": ["播放纸月亮", "zzkq vv"]}).json()["results"]
    changes = {name: value - before.get(name, 0) for name, value in server.get_metrics().items()}
    scores = [result["prediction"]["score"] for result in results]
    assert changes["kbgate_prediction_score_sum"] == pytest.approx(sum(scores), abs=1e-3)
    assert changes['kbgate_prediction_score_bucket{le="0.8"}'] == sum(score <= 0.8 for score in scores)
    assert [changes[f'kbgate_entities_total{{resolved="{value}"}}'] for value in ("true", "false")] == [1, 0]


def test_api_key_protects_every_endpoint_that_has_data(model, monkeypatch):
    monkeypatch.setenv("KBGATE_API_KEY", "s3cret")
    app = create_app(model)
    routes = [
        (method, route.path) for route in app.routes for method in getattr(route, "methods", ()) if method != "HEAD"
    ]
    with run_app(app) as server:
        statuses = {route: getattr(server, route[0].lower())(route[1]).status_code for route in routes}
        open_paths = {path for (_, path), status in statuses.items() if status != 401 and not path.startswith("/docs")}
        assert (open_paths, server.get_health()) == ({"/health", "/version", "/openapi.json"}, {"status": "ok"})
        assert server.get("/openapi.json").json()["security"] == [{"apiKey": []}]
        for key, status in [("s3cret", 200), ("s3cre", 401), ("s3cret7", 401), ("", 401), ("é", 401)]:
            responses = [
                server.post("/predict", {"texts": []}, headers={"Authorization": f"Bearer {key}".strip()}),
                server.get("/metrics", headers={"X-API-Key": key}),
                server.get("/", auth=("anyone", key)),
                server.get("/status", params={"token": key}),
                server.post("/model/parse", {"text": "/greet", "token": key}),
            ]
            assert [response.status_code for response in responses] == [status] * 5
        assert "model" in server.get("/health", params={"token": "s3cret"}).json()


def test_empty_api_key_is_rejected(model, monkeypatch):
    monkeypatch.setenv("KBGATE_API_KEY", "")
    with pytest.raises(KbgateError, match="KBGATE_API_KEY is empty"):
        create_app(model)


@pytest.mark.parametrize(("platform", "is_set"), [("linux", True), ("win32", False)])
def test_reuse_address_option_is_skipped_on_windows(monkeypatch, platform, is_set):
    monkeypatch.setattr(server_module, "sys", SimpleNamespace(platform=platform))
    with server_module._bind_socket("127.0.0.1", 0) as listener:
        assert bool(listener.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR)) == is_set


def test_unmapped_type_is_listed_in_ignored_types(server):
    body = server.post("/predict", {"texts": ["呼叫老王"], "names": [{"name": "老王", "type": "contact"}]}).json()
    assert body["ignored_types"] == ["contact"]


def test_rasa_endpoint_accepts_request_without_content_type(server):
    body = json.dumps({"text": "播放雾港", "message_id": "7", "names": NEW_SONG})
    parsed = server.post("/model/parse", data=body).json()
    assert parsed["intent"] == parsed["intent_ranking"][0]
    assert (parsed["text"], parsed["intent"]["name"], parsed["kb_version"]) == ("播放雾港", "music", 1)
    [entity] = parsed["entities"]
    assert [entity[key] for key in ("entity", "start", "end", "value")] == ["song", 2, 4, "雾港来信"]


def test_rasa_endpoint_returns_fallback_intent_on_abstention(server):
    prediction = server.post("/predict", {"texts": ["zzkq vv"]}).json()["results"][0]["prediction"]
    parsed = server.post("/model/parse", {"text": "zzkq vv"}).json()
    assert prediction["abstain"]
    assert parsed["intent"]["name"] == "nlu_fallback"
    assert [intent["name"] for intent in parsed["intent_ranking"][:2]] == ["nlu_fallback", prediction["label"]]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{", "Invalid JSON"),
        (b"[" * 100_000, "Invalid JSON"),
        (b'{"texts": ["\\ud800"]}', "Invalid JSON"),
        ('{"texts": ["你好"]}'.encode("gbk"), "Invalid JSON"),
        ({"text": "你好"}, "texts is missing"),
        ({"texts": "你好"}, "texts: "),
        ({"texts": ["你好", 7]}, "texts.1: "),
        ({"texts": ["a"] * (schemas.MAX_TEXTS + 1)}, "at most 1000"),
        ({"texts": ["a" * (schemas.MAX_TEXT_LENGTH + 1)]}, "at most 10000"),
        ({"texts": ["a"] * 11, "explain": True}, "at most 10 texts, got 11"),
        ({"texts": ["a"] * 51, "nbest": True}, "1 to 50 hypotheses"),
        ({"texts": ["a"], "nbest": True, "confidences": [1, 2]}, "confidences must have 1 items"),
        ({"texts": ["a"], "confidences": [1]}, "Set nbest"),
        ({"texts": ["a"], "entities": False, "attributes": {"region": "sg"}}, "attributes restricts entities"),
        ({"texts": ["a"], "names": [{"name": "b", "type": "song", "popularity": -1}]}, "names.0.popularity: "),
        ({"texts": ["a"]} | dict.fromkeys(map(str, range(6_000))), "6,000 fields are unknown"),
        ({"texts": ["a"], "task": "domain"}, "not a joint model"),
        ({"texts": ["a"], "names": [{"name": " ", "type": "song"}]}, "names.0.name: "),
        ({"texts": ["a" * 6_000] * 2, "names": NEW_SONG}, "10,000 characters in total"),
        ({"texts": ["a"], "names": NEW_SONG * 5_001}, "10,000 names and aliases"),
        (
            {"texts": ["哈" * 10_000], "names": [{"name": "哈" * length, "type": "song"} for length in range(2, 130)]},
            "1,000,000 overlapping matches",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_returns_422_with_cause(server, body, cause):
    response = server.post("/predict", data=body if isinstance(body, bytes) else json.dumps(body))
    assert response.status_code == 422
    assert cause in response.json()["detail"]


@pytest.mark.parametrize("path", ["/predict", "/"])
def test_oversized_body_returns_413_with_or_without_content_length(server, path):
    body = b" " * (transport.MAX_BODY_BYTES + 1)
    assert server.post(path, data=body).status_code == 413
    assert server.post(path, data=iter([body])).status_code == 413


def test_loopback_server_rejects_unknown_host_header(server):
    assert server.url.startswith("http://127.0.0.1:")
    statuses = [
        server.get("/health", headers={"Host": host}).status_code for host in ("localhost:1", "[::1]:1", "a.example")
    ]
    assert statuses == [200, 200, 400]


def test_health_reports_model_and_sources(server, trained):
    health, classifier = server.get_health(), Classifier.load(trained / "model")
    assert (health["status"], health["model"]["id"], health["model"]["preset"]) == ("ok", classifier.id, "fast")
    assert health["kb"]["path"] == str(trained / "kb.sqlite")
    [source] = classifier.linker.kb.sources()
    assert health["kb"]["sources"] == [{"name": "manual", "names": 60, "last_accepted_at": source.refreshed_at}]


def test_metrics_and_log_contain_no_utterances(server):
    server.predict_label("播放secret纸月亮")
    server.post("/predict", {"texts": "secret"})
    server.get("/secret?text=secret")
    metrics = server.get("/metrics").text
    assert 'kbgate_requests_total{endpoint="/predict",status="422"}' in metrics
    assert 'kbgate_predictions_total{abstain="false",label="music"}' in metrics
    assert "kbgate_kb_version 1.0" in metrics
    assert "secret" not in metrics + server.log_path.read_text("utf-8")


def test_log_utterances_and_allow_host_options_take_effect(model, tmp_path):
    with run_server(tmp_path / "log", model, "--log-utterances", "--allow-host", "nlu.example") as server:
        assert server.post("/predict", {"texts": ["播放纸月亮"]}, headers={"Host": "nlu.example"}).ok
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 0
    assert json.loads(server.log_path.read_text("utf-8").splitlines()[-1])["results"][0]["text"] == "播放纸月亮"


def test_cnprobase_adds_mentions_and_returns_502_on_failure(model, tmp_path, monkeypatch):
    monkeypatch.setenv("KBGATE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("KBGATE_CNPROBASE_RATE", "1000")
    with MockSite() as site, run_server(tmp_path / "log", model, "--cnprobase", site.url) as server:
        assert server.post("/predict", {"texts": ["secret"]}).status_code == 502
        site.pages = {
            "/api/entitylinking/cutsegment": lambda _: {"cuts": ["放林小满"], "entities": [[[1, 4], "林小满"]]},
            "/api/cnprobase/concept": lambda _: {"status": "ok", "ret": [["歌手", 40]]},
        }
        [result] = server.post("/predict", {"texts": ["放林小满"]}).json()["results"]
    assert (result["mentions"][0]["types"], result["prediction"]["label"]) == (["歌手"], "music")
    assert "secret" not in server.log_path.read_text("utf-8")


def test_startup_fails_on_port_in_use_or_unknown_task(server, model, kbgate):
    assert "--port" in kbgate("serve", model, "--port", server.url.rpartition(":")[2], fails=True).stderr
    assert "no task 'domain'" in kbgate("serve", model, "--port", 0, "--task", "domain", fails=True).stderr


def test_api_docs_work_offline(server, page):
    page.goto(f"{server.url}/docs")
    page.locator(".opblock-summary", has_text="/predict").click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    assert '"prediction"' in page.locator(".live-responses-table .highlight-code").inner_text()
    assert page.locator(".errors-wrapper").count() == 0
