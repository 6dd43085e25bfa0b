"""The Rasa endpoints. `python -m benchmarks.rasa` checks the same bot against a real Rasa."""

import shutil
from pathlib import Path

import orjson
import pytest
import yaml

from kbgate.files.corpus import read_corpus
from kbgate.kb.facts import Fact
from kbgate.kb.store import KnowledgeBase
from kbgate.model.classifier import Classifier
from kbgate.model.results import Entity, LabelRanking, LabelScore, ParsedPrediction, Result, ResultFormat
from kbgate.pipelines.exporting import export_names
from kbgate.pipelines.importing import import_names
from kbgate.pipelines.rasa_project import read_entity_rules
from kbgate.pipelines.serving import rasa
from kbgate.pipelines.serving.app import create_app
from kbgate.pipelines.train import train
from kbgate.training.settings import Settings
from tests.serving.server_process import run_app

BOT = Path(__file__).with_name("rasa_bot")


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    directory = tmp_path_factory.mktemp("rasa")
    import_names(BOT, directory / "kb.sqlite")
    return create_app(train(BOT, directory / "bot", kb=directory / "kb.sqlite", settings=Settings(preset="fast")).model)


@pytest.fixture(scope="module")
def server(app):
    with run_app(app) as server:
        yield server


def parse_text(server, text):
    return server.post("/model/parse", {"text": text, "token": None, "message_id": "sender"}).json()


def list_entities(parsed):
    return [(entity["entity"], entity.get("role"), entity["value"]) for entity in parsed["entities"]]


@pytest.mark.parametrize(
    ("payload", "intent", "confidence", "entities"),
    [
        ("/greet", "greet", 1, []),
        (" /restart ", "restart", 1, []),
        ("/choose_seat@0.75", "choose_seat", 0.75, []),
        ('/book@7{"city": "Rome", "n": [1, 2]}', "book", 1, [("city", None, "Rome"), ("n", None, 1), ("n", None, 2)]),
        ("/book@1.2.3{city}", "book", 0, []),
        ('/book{"a": ' + "[" * 500 + "]" * 500 + "}", "book", 1, []),
        ("/faq/refund", "faq", 1, []),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_button_payload_returns_named_intent_and_entities(server, payload, intent, confidence, entities):
    parsed = parse_text(server, payload)
    assert parsed["intent_ranking"] == [parsed["intent"]] == [{"name": intent, "confidence": confidence}]
    assert (parsed["text"], list_entities(parsed)) == (payload.strip(), entities)


@pytest.mark.parametrize("text", ["/", "/ how do I get a refund", "/usr/bin"])
def test_other_text_with_leading_slash_is_classified(server, text):
    assert len(parse_text(server, text)["intent_ranking"]) > 1


def test_retrieval_intent_has_response_selector(server):
    parsed = parse_text(server, "how do I get a refund")
    selector = parsed["response_selector"]
    assert (parsed["intent"]["name"], selector["all_retrieval_intents"]) == ("faq", ["faq"])
    response = selector["faq"]["response"]
    assert (response["intent_response_key"], response["utter_action"]) == ("faq/refund", "utter_faq/refund")


def test_summed_sub_intents_decide_rank_and_abstention_and_untyped_synonym_is_dropped(app):
    labels = [LabelScore("greet", 0.3), LabelScore("faq/refund", 0.28), LabelScore("faq/baggage", 0.22)]
    synonym = Entity(0, 5, "coach", "synonym", "synonym", None, "economy", "bot", "exact", 0.9, {}, ())
    prediction = ParsedPrediction("greet", 0.3, True, False, (synonym,))
    result = Result(ResultFormat("row"), "coach", [], {"": prediction}, rankings={"": LabelRanking(labels, 0.4)})
    parsed = rasa.serialize_result(result, app.state.live.current.classifier.model)
    assert parsed["intent_ranking"] == [{"name": "faq", "confidence": 0.5}, {"name": "greet", "confidence": 0.3}]
    assert [item["confidence"] for item in parsed["response_selector"]["faq"]["ranking"]] == [0.56, 0.44]
    assert orjson.dumps(parsed["entities"]) == b"[]"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("fly to Paris", [("city", "destination", "Paris")]),
        ("fly to Madrid", [("city", "destination", "Madrid")]),
        ("fly from nyc to Rome", [("city", "origin", "New York"), ("city", "destination", "Rome")]),
        ("hello there mx-000123 good morning", [("member_number", None, "mx-000123")]),
    ],
)
def test_entities_have_roles_synonyms_and_regexes(server, text, expected):
    assert list_entities(parse_text(server, text)) == expected


def test_colon_in_kb_type_is_not_parsed_as_role(model):
    entity = Entity(0, 3, "纸月亮", "schema:Movie", "schema:Movie", None, "纸月亮", "films", "exact", 0.9, {}, ())
    predictions = {"": ParsedPrediction("video", 0.9, False, False, (entity,))}
    rankings = {"": LabelRanking([LabelScore("video", 0.9)], 0.4)}
    result = Result(ResultFormat("row"), "纸月亮", [], predictions, rankings=rankings)
    parsed = rasa.serialize_result(result, Classifier.load(model).model)
    assert list_entities(parsed) == [("schema:Movie", None, "纸月亮")]


def test_metrics_count_entities_without_record(server):
    name = 'kbgate_entities_total{resolved="false"}'
    count = server.get_metrics()[name]
    parse_text(server, "fly from Paris to Madrid")
    assert server.get_metrics()[name] == count + 1


def test_status_and_version_have_rasa_fields(server):
    model_id = parse_text(server, "hello")["model_id"]
    assert server.get("/status").json() == {"model_file": "bot", "model_id": model_id, "num_active_training_jobs": 0}
    assert server.get("/version").json().keys() >= {"version", "minimum_compatible_version"}


@pytest.mark.parametrize("part", [".", "data", "data/nlu.yml"])
def test_training_names_what_is_not_carried_over(tmp_path, caplog, part):
    project = Path(shutil.copytree(BOT, tmp_path / "bot"))
    components = ["DIETClassifier", "DucklingEntityExtractor", "addons.Sentiment"]
    (project / "config.yml").write_text(yaml.dump({"pipeline": [{"name": name} for name in components]}))
    rules = read_entity_rules([project / part], read_corpus(project / part))
    assert [item["slot"] for item in rules.to_json()["regexes"]] == ["member_number"]
    assert "no annotated entity (greeting)" in caplog.text
    assert "components (DucklingEntityExtractor, addons.Sentiment)" in caplog.text


def test_export_quotes_names_that_yaml_1_2_reads_as_numbers(tmp_path):
    kb = KnowledgeBase.open(tmp_path / "kb.sqlite", create=True)
    with kb.change("add") as change:
        change.add([Fact("000858", "0o17", ["五粮液"]), Fact("1e3", "0o17", ["thousand"])])
    export_names(kb, tmp_path / "lookups.yml")
    tokens = yaml.scan((tmp_path / "lookups.yml").read_text("utf-8"))
    is_plain = {token.value: token.plain for token in tokens if isinstance(token, yaml.ScalarToken)}
    assert [is_plain[name] for name in ("0o17", "000858", "1e3")] == [False] * 3
