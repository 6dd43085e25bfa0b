import pytest

from kbgate import Classifier, JointSettings, KbgateError, Settings
from kbgate.cli.app import app
from kbgate.files.corpus import Example
from kbgate.files.joint_corpus import Cell
from kbgate.pipelines.evaluate import evaluate
from kbgate.pipelines.opening import InferenceConfig, load_classifier, open_linker
from kbgate.pipelines.predict import predict
from kbgate.pipelines.train import train
from kbgate.training.trainer import Trainer, fit_model
from tests import tiny
from tests.sources.mock_site import MockResponse, MockSite

SEGMENT_PATH, CONCEPT_PATH = "/api/entitylinking/cutsegment", "/api/cnprobase/concept"
CONCEPT_BY_TYPE = {"song": "歌曲", "novel": "小说", "dish": "菜品"}
CONCEPTS = {name: CONCEPT_BY_TYPE[raw_type] for raw_type, names in tiny.get_names().items() for name in names}
CONCEPTS["雾港来信"] = "小说"
EXAMPLES = tiny.build_examples(per_label=8)
FAST = Settings(preset="fast")


def segment_text(request):
    text = request.query["q"]
    return {"entities": [[[text.find(name), text.find(name) + len(name)], name] for name in CONCEPTS if name in text]}


def get_sent_texts(service):
    return sorted(request.query["q"] for request in service.requests if request.path == SEGMENT_PATH)


@pytest.fixture
def service(tmp_path, monkeypatch):
    monkeypatch.setenv("KBGATE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("KBGATE_CNPROBASE_RATE", "1000")
    monkeypatch.delenv("KBGATE_CNPROBASE_KEY", raising=False)
    with MockSite() as site:
        site.pages = {
            SEGMENT_PATH: segment_text,
            CONCEPT_PATH: lambda request: {"status": "ok", "ret": [[CONCEPTS[request.query["q"]], 9]]},
        }
        yield site


def test_model_trained_with_cnprobase_uses_and_requires_it(service, tmp_path):
    model = tmp_path / "model"
    train(tiny.write_corpus(tmp_path / "train.csv", EXAMPLES), model, cnprobase=service.url, settings=FAST)
    [result] = predict(load_classifier(model, InferenceConfig(cnprobase=service.url)), ["搜索雾港来信"], explain=True)
    assert (result["prediction"]["label"], result["mentions"][0]["text"]) == ("novel", "雾港来信")
    test = tiny.write_corpus(tmp_path / "test.csv", [Example("雾港来信", "novel")])
    assert evaluate(model, test, cnprobase=service.url).with_mentions.accuracy == 1
    service.requests.clear()
    for call in (lambda: Classifier.load(model), lambda: evaluate(model, test)):
        with pytest.raises(KbgateError, match="Pass --cnprobase URL"):
            call()
    assert service.requests == []


@pytest.mark.parametrize(
    ("preset", "fusion", "with_kb"),
    [("fast", "mention", False), ("fast", "mention", True), ("accurate", "mention", True), ("accurate", "gtmu", False)],
)
def test_training_sends_each_real_text_once_and_no_synthetic_text(service, trained, preset, fusion, with_kb):
    network_settings = {} if preset == "fast" else {"backbone": trained.bert, "epochs": 1}
    linker = open_linker(trained.kb if with_kb else None, service.url)
    fit_model(EXAMPLES, [], linker, Settings(preset=preset, fusion=fusion, **network_settings))
    assert get_sent_texts(service) == sorted(example.text for example in EXAMPLES)


def test_service_error_aborts_training_without_output(service, trained, tmp_path):
    service.pages[SEGMENT_PATH] = MockResponse(status=404)
    with pytest.raises(KbgateError, match=SEGMENT_PATH):
        train(trained.corpus, tmp_path / "model", kb=trained.kb, cnprobase=service.url, settings=FAST)
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(("preset", "with_kb"), [("accurate", True), ("accurate", False), ("paper", False)])
def test_joint_training_sends_each_real_text_once_and_no_synthetic_text(service, trained, preset, with_kb):
    cells = [Cell(language, "topic", tiny.build_examples(language, per_label=8)) for language in ("en", "zh")]
    network_settings = {"word_width": 8, "lstm_width": 8} if preset == "paper" else {"backbone": trained.bert}
    linker = open_linker(trained.kb if with_kb else None, service.url)
    Trainer(cells, linker, JointSettings(preset=preset, epochs=1, **network_settings)).fit()
    assert get_sent_texts(service) == sorted(example.text for cell in cells for example in cell.train)


def test_joint_model_trained_with_cnprobase_uses_and_requires_it(service, trained, tmp_path):
    for language in ("en", "zh"):
        tiny.write_corpus(tmp_path / "grid" / language / "topic" / "train.csv", tiny.build_examples(language, 8))
    model, options = tmp_path / "model", ["--backbone", trained.bert, "--epochs", "1", "--cnprobase", service.url]
    app(["train-joint", str(tmp_path / "grid"), "-o", str(model), *options], standalone_mode=False)
    assert load_classifier(model, InferenceConfig(cnprobase=service.url)).predict("搜索雾港来信").label == "novel"
    with pytest.raises(KbgateError, match="Pass --cnprobase URL"):
        Classifier.load(model)
