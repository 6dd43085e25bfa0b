"""Entities from models with and without span labels, through Python, the CLI and annotate."""

import csv
import json
import pickle

import pytest

from kbgate import Classifier, Fact, KbgateError, Linker, Mention, Settings
from kbgate.cli.app import app
from kbgate.files.corpus import Example, SpanLabel
from kbgate.kb.facts import Redirect
from kbgate.pipelines.annotation.job import annotate
from kbgate.pipelines.predict import predict
from kbgate.pipelines.train import train
from tests import tiny
from tests.serving.fixtures import build_joint_classifier

SINGERS = ["林小满", "周远航", "苏晚晴", "何以安", "陈墨", "白鹿溪"]
NEW_RECORDS = [
    Fact("雾港来信", "song", id="s1", popularity=90, related=("林小满",), attributes={"region": "CN"}),
    Fact("雾港来信", "song", id="s2", popularity=5, related=("周远航",), attributes={"region": "JP"}),
    Fact("雾港来信", "novel", id="n1"),
]
TEXTS = [
    "播放雾港来信",
    "看小说雾港来信",
    "播放周远航的雾港来信",
    "播放雾港莱信",
    "明天天气怎么样",
    "",
    "\ud83c放纸月亮",
]


def build_span_examples():
    slots = {name: f"{raw_type}_name" for raw_type, names in tiny.get_names().items() for name in names}
    slots |= dict.fromkeys(SINGERS, "singer_name")
    templates = ["播放{}的{}", "我要听{}的{}", "来首{}唱的{}"] * 4
    texts = [
        template.format(*pair) for template, *pair in zip(templates, SINGERS * 2, tiny.get_names()["song"], strict=True)
    ]
    for example in [*tiny.build_examples(), *(Example(text, "music") for text in texts)]:
        starts = {name: example.text.find(name) for name in slots if name in example.text}
        spans = sorted(SpanLabel(start, start + len(name), slots[name]) for name, start in starts.items())
        yield Example(example.text, example.label, entities=tuple(spans))


@pytest.fixture(scope="module")
def tagger_model(tmp_path_factory):
    """A model with span labels, whose KB gained ``NEW_RECORDS`` after training."""
    directory = tmp_path_factory.mktemp("entities")
    kb = tiny.build_kb(directory / "kb.sqlite", redirects=tiny.REDIRECTS | {"singer": "music"})
    tiny.add_names(kb, *((name, "singer") for name in SINGERS))
    train(list(build_span_examples()), directory / "model", kb=kb.path, settings=Settings(preset="fast"))
    with kb.change("new records") as change:
        change.add([*NEW_RECORDS, Fact("铜雀夜曲", "single", id="x1")])
        change.replace_redirects("new", [Redirect("single", "music")])
    return directory / "model"


@pytest.fixture(scope="module")
def classifiers(trained, tagger_model):
    return {
        "tagger": lambda: Classifier.load(tagger_model),
        "fast": lambda: add_facts(Classifier.load(trained.fast), *NEW_RECORDS),
        "paper": lambda: add_facts(Classifier.load(trained.paper, device="cpu"), *NEW_RECORDS),
    }


def add_facts(classifier, *facts):
    return classifier.with_linker(classifier.linker.with_names(facts))


def summarize(prediction):
    return [(entity.text, entity.slot, entity.id, entity.match) for entity in prediction.entities]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("播放雾港来信", [("雾港来信", "song_name", "s1", "exact")]),
        ("看小说雾港来信", [("雾港来信", "novel_name", "n1", "exact")]),
        ("播放周远航的雾港来信", [("周远航", "singer_name", None, "exact"), ("雾港来信", "song_name", "s2", "exact")]),
        ("播放雾港莱信", [("雾港莱信", "song_name", "s1", "phonetic")]),
        ("播放铜雀夜曲", [("铜雀夜曲", "song_name", "x1", "exact")]),
        ("播放松间小调这首歌", [("松间小调", "song_name", None, None)]),
        ("明天天气怎么样", []),
    ],
)
def test_tagger_spans_resolve_to_records_added_after_training(tagger_model, text, expected):
    assert summarize(Classifier.load(tagger_model).parse(text)) == expected


def test_entity_json_has_documented_fields(tagger_model):
    [result] = predict(Classifier.load(tagger_model), ["播放雾港来信"])
    [entity] = result["prediction"]["entities"]
    assert 0 < entity["candidates"][0].pop("score") < 0.1 < 0.7 < entity.pop("score") <= 1
    assert entity == {
        "start": 2,
        "end": 6,
        "text": "雾港来信",
        "slot": "song_name",
        "type": "song",
        "id": "s1",
        "name": "雾港来信",
        "source": "manual",
        "match": "exact",
        "attributes": {"region": "CN"},
        "candidates": [{"id": "s2", "name": "雾港来信", "type": "song", "source": "manual"}],
    }


def test_model_without_span_labels_chooses_mentions_and_types_by_label(classifiers):
    classifier = add_facts(classifiers["fast"](), Fact("明天天气", "song"))
    assert list(map(summarize, classifier.parse_many(["播放雾港来信", "看小说雾港来信", "明天天气怎么样"]))) == [
        [("雾港来信", "song", "s1", "exact")],
        [("雾港来信", "novel", "n1", "exact")],
        [],
    ]


def test_default_preset_without_span_labels_resolves_misheard_name(trained):
    classifier = add_facts(Classifier.load(trained.accurate, device="cpu"), *NEW_RECORDS, Fact("雾港", "song"))
    assert summarize(classifier.parse("播放雾港莱信这首歌")) == [("雾港莱信", "song", "s1", "phonetic")]


def test_model_without_gate_returns_mention_of_predicted_domain(classifiers):
    classifier = classifiers["paper"]()
    label = classifier.predict("雾港来信").label
    raw_type = {domain: raw_type for raw_type, domain in tiny.REDIRECTS.items()}[label]
    [entity] = add_facts(classifier, Fact("雾港来信", "dish")).parse("雾港来信").entities
    assert (entity.name, entity.type, entity.slot) == ("雾港来信", raw_type, raw_type)


@pytest.mark.parametrize("name", ["tagger", "fast", "paper"])
def test_parse_has_labels_of_predict_and_is_independent_of_batch(classifiers, name):
    classifier = classifiers[name]()
    parsed = classifier.parse_many(TEXTS)
    assert [prediction[:4] for prediction in parsed] == classifier.predict_many(TEXTS)
    assert pickle.loads(pickle.dumps(parsed)) == parsed
    for prediction, alone in zip(parsed, map(classifier.parse, TEXTS), strict=True):
        assert summarize(prediction) == summarize(alone)
        assert [entity.score for entity in prediction.entities] == pytest.approx(
            [entity.score for entity in alone.entities], abs=1e-4
        )


def test_shared_name_has_five_candidates_and_twenty_mention_entities(trained):
    facts = [Fact(f"晨曦{index}号", "song", ("晨曦组曲",), id=str(index), popularity=index) for index in range(500)]
    [result] = predict(add_facts(Classifier.load(trained.fast), *facts), ["播放晨曦组曲"])
    [mention], [entity] = result["mentions"], result["prediction"]["entities"]
    assert (len(mention["entities"]), mention["entity_count"]) == (20, 500)
    assert [record["id"] for record in (entity, *entity["candidates"])] == list(map(str, range(499, 493, -1)))
    assert entity["score"] < 0.05


def test_provider_mention_becomes_entity(trained):
    class Provider:
        name = "remote"

        def link_many(self, texts):
            return [[Mention(2, 6, text[2:], ("song",), ("music",), entities=("雾港来信 (单曲)",))] for text in texts]

    classifier = Classifier.load(trained.fast)
    [entity] = (
        classifier.with_linker(Linker(classifier.linker.kb, providers=[Provider()])).parse("播放雾港来信").entities
    )
    assert (entity.type, entity.id, entity.name, entity.source) == ("song", None, "雾港来信 (单曲)", "remote")


@pytest.mark.parametrize("name", ["tagger", "fast"])
def test_nbest_prefers_hypothesis_that_names_record(classifiers, name):
    classifier, hypotheses = classifiers[name](), ["播放五个来新", "播放雾港来信", "播放雾港来信吧"]
    prediction = classifier.parse_nbest(hypotheses)
    assert (prediction.hypothesis, prediction.entities[0].id) == (1, "s1")
    assert classifier.parse_nbest(hypotheses, confidences=[0.999, 0.0001, 0]).hypothesis == 0
    assert classifier.parse_nbest(["明天天气怎么样", "明天天气怎样"]).hypothesis == 0


@pytest.mark.parametrize(
    ("hypotheses", "confidences", "message"),
    [
        ("播放", None, "got one string"),
        ([], None, "1 to 50 hypotheses, got 0"),
        (["a", None], None, "only strings"),
        (["a", "b"], [1], "must have 2 items"),
        (["a"], [-3.2], "non-negative"),
        (["a", "b"], [0.9, None], "finite numbers, got None"),
        (["a"], 0.9, "confidences must be a list, got float"),
        (iter(["a"]), None, "hypotheses must be a list"),
    ],
)
def test_invalid_nbest_list_is_rejected(trained, hypotheses, confidences, message):
    with pytest.raises(KbgateError, match=message):
        Classifier.load(trained.fast).parse_nbest(hypotheses, confidences=confidences)


def test_predict_command_options(tagger_model, capsys):
    def run_predict(*arguments):
        app(["predict", str(tagger_model), *arguments], standalone_mode=False)
        return capsys.readouterr().out

    result = json.loads(run_predict("播放五个来新", "播放雾港来信", "--nbest", "--attribute", "region=JP", "--json"))
    assert (result["text"], result["hypothesis"], result["prediction"]["entities"][0]["id"]) == (
        "播放雾港来信",
        1,
        "s2",
    )
    assert "entities" not in json.loads(run_predict("播放雾港来信", "--no-entities", "--json"))["prediction"]
    lines = [line.split()[:-1] for line in run_predict("播放雾港来信", "--explain").splitlines()]
    assert lines[1:3] == [
        ["song_name", "雾港来信", "=", "雾港来信", "(song", "s1)"],
        ["or", "雾港来信", "(song", "s2)"],
    ]
    with pytest.raises(KbgateError, match="NAME=VALUE"):
        run_predict("播放雾港来信", "--attribute", "JP")


def test_annotate_writes_entities_and_their_span_types(tagger_model, tmp_path):
    (path := tmp_path / "in.txt").write_text("播放雾港来信\n", "utf-8")
    for output in ("out.csv", "out.jsonl"):
        annotate(path, tmp_path / output, model=tagger_model, attributes={"region": "JP"}, spans=True)
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as stream:
        assert next(csv.DictReader(stream))["prediction.entities"] == "雾港来信 (song_name) = 雾港来信 [s2]"
    assert json.loads((tmp_path / "out.jsonl").read_bytes())["spans"] == [{"start": 2, "end": 6, "label": "song"}]


def test_joint_model_has_entities_for_each_task(classifiers):
    [result] = predict(build_joint_classifier(classifiers["fast"]()), ["播放雾港来信"])
    assert [prediction["entities"][0]["id"] for prediction in result["predictions"].values()] == ["s1", "s1"]
